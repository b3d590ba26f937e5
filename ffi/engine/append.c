/* Appending: records go into the open block, blocks into the open chunk, chunks to the writer. */
#include "log.h"

#define SEGMENT_BYTES_MIN ((uint64_t)256 << 10)
/* An id, a CRC and the widest epoch. */
#define COLUMN_BYTES_MAX 20u
/* The header, and the most padding that a block can need. */
#define BLOCK_OVERHEAD_BYTES (EV_BLOCK_HEADER_BYTES + 8 + 64)

void ev_log_reap(ev_log *log)
{
    ev_writer *writer = &log->writer;
    for (; writer->reaped < writer->written; writer->reaped++) {
        ev_chunk *chunk = &writer->chunks[writer->reaped % EV_CHUNKS];
        for (size_t i = chunk->first_block; i < chunk->end_block; i++) {
            ev_block *block = chunk->segment->blocks.items[i];
            ev_block_place(block, chunk->view + (block->offset - chunk->offset));
        }
        ev_arena_give(&log->chunk_arena, chunk->data);
    }
    if (writer->failed) ev_failure_keep(&log->failure, ev_failure_raise(&writer->failure));
}

static void close_block(ev_log *log)
{
    ev_block *block = log->open;
    log->open = NULL;
    if (!block) return;
    if (!block->count) {
        ev_log_drop_last_block(log, block->segment);
        return;
    }
    ev_block_pack(block, log->chunk->data + log->chunk->bytes);
    ev_fates_shrink(&block->fates, block->count);
    log->chunk->bytes += block->bytes;
}

/* Small enough that compaction frees space in fine steps, yet few files for a large store. */
static uint64_t segment_bytes_wanted(const ev_log *log)
{
    return EV_MIN(EV_MAX(log->needed_bytes / 8, SEGMENT_BYTES_MIN),
                  EV_SEGMENT_BYTES_MAX - EV_CHUNK_BYTES);
}

void ev_log_submit(ev_log *log)
{
    close_block(log);
    ev_chunk *chunk = log->chunk;
    log->chunk = NULL;
    if (!chunk) return;
    if (!chunk->bytes) {
        ev_arena_give(&log->chunk_arena, chunk->data);
        return;
    }
    /* No later append shares a sector with this one, so none can tear it. */
    ev_segment *segment = chunk->segment;
    uint64_t padding = ev_round_up(chunk->bytes, EV_PAGE_BYTES) - chunk->bytes;
    memset(chunk->data + chunk->bytes, 0, padding);
    chunk->bytes += padding;
    chunk->end_block = segment->blocks.count;
    segment->blocks.items[chunk->end_block - 1]->bytes += (uint32_t)padding;
    for (size_t i = chunk->first_block; i < chunk->end_block; i++) {
        ev_block *block = segment->blocks.items[i];
        ev_block_write_header(block, log->stamp + segment->number,
                              chunk->data + (block->offset - chunk->offset));
    }
    segment->bytes += chunk->bytes;
    log->disk_bytes += chunk->bytes;
    log->written_bytes += chunk->bytes;
    if (segment->bytes >= segment_bytes_wanted(log)) log->active = NULL;
    ev_writer_submit(&log->writer);
}

static ev_status open_chunk(ev_log *log)
{
    ev_writer *writer = &log->writer;
    if (writer->submitted - writer->reaped == EV_CHUNKS) ev_writer_wait(writer, writer->reaped + 1);
    ev_log_reap(log);
    EV_TRY(ev_failure_raise(&log->failure));

    uint8_t *data = ev_arena_take(&log->chunk_arena);
    if (!data) return ev_out_of_memory();
    if (!log->active) {
        ev_status status = ev_log_add_segment(log, log->next_segment, &log->active);
        if (status != EV_OK) {
            ev_arena_give(&log->chunk_arena, data);
            return status;
        }
        log->next_segment++;
    }
    log->chunk = &writer->chunks[writer->submitted % EV_CHUNKS];
    *log->chunk = (ev_chunk){
        .data = data,
        .segment = log->active,
        .segment_number = log->active->number,
        .offset = log->active->bytes,
        .first_block = log->active->blocks.count,
        .rarely_read = true,
    };
    return EV_OK;
}

/* A chunk ends where a huge page of its file does. Written whole, it is cached and mapped as one,
 * which makes reading a row there about twice as fast. */
static uint32_t rows_that_fit(const ev_chunk *chunk, uint32_t record_bytes)
{
    if (!chunk) return 0;
    uint64_t capacity = EV_CHUNK_BYTES - chunk->offset % EV_CHUNK_BYTES;
    uint64_t row_bytes = record_bytes + COLUMN_BYTES_MAX;
    if (chunk->bytes + EV_PAGE_BYTES > capacity) return 0;
    if (!chunk->bytes && capacity < BLOCK_OVERHEAD_BYTES + row_bytes) return 1;
    return (uint32_t)EV_MIN((capacity - chunk->bytes - BLOCK_OVERHEAD_BYTES) / row_bytes,
                            EV_BLOCK_ROWS_MAX);
}

static ev_status open_block(ev_log *log, uint32_t space, uint32_t record_bytes)
{
    close_block(log);
    if (!rows_that_fit(log->chunk, record_bytes)) {
        ev_log_submit(log);
        EV_TRY(open_chunk(log));
    }
    if (!log->columns && !(log->columns = malloc(sizeof *log->columns))) return ev_out_of_memory();

    ev_chunk *chunk = log->chunk;
    ev_block model = {
        .serial = log->next_block++,
        .records = chunk->data + chunk->bytes + EV_BLOCK_HEADER_BYTES,
        .ids = (uint8_t *)log->columns->ids,
        .crcs = (uint8_t *)log->columns->crcs,
        .epochs = (uint8_t *)log->columns->epochs,
        .space = space,
        .record_bytes = record_bytes,
        .epoch_width = 8,
        .epoch_min = UINT64_MAX,
        .offset = chunk->offset + chunk->bytes,
    };
    return ev_log_add_block(log, chunk->segment, &model, rows_that_fit(chunk, record_bytes),
                            &log->open);
}

ev_status ev_log_reserve(ev_log *log, uint32_t space, uint32_t record_bytes)
{
    const ev_block *open = log->open;
    if (!open || open->space != space || open->record_bytes != record_bytes ||
        open->count == open->fates.capacity)
        EV_TRY(open_block(log, space, record_bytes));
    return EV_RESERVE(log->retirements, 1);
}

uint64_t ev_log_append(ev_log *log, int64_t id, uint64_t born, const void *record, uint32_t crc)
{
    ev_block *block = log->open;
    uint32_t row = block->count++;
    log->columns->ids[row] = id;
    log->columns->epochs[row] = born;
    log->columns->crcs[row] = crc;
    block->epoch_min = EV_MIN(block->epoch_min, born);
    block->epoch_max = EV_MAX(block->epoch_max, born);
    if (record) {
        memcpy((uint8_t *)ev_block_record(block, row), record, block->record_bytes);
        ev_log_need(log, block, 1);
    }
    return ev_address(block, row);
}

ev_status ev_log_copy(ev_log *log, const ev_block *block, uint32_t row, uint64_t born,
                      uint64_t *address)
{
    EV_TRY(ev_log_reserve(log, block->space, block->record_bytes));
    *address = ev_log_append(log, ev_block_id(block, row), born, ev_block_record(block, row),
                             ev_block_crc(block, row));
    log->chunk->rarely_read = false;
    return EV_OK;
}
