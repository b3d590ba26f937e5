#include "log.h"

#include <limits.h>
#include <stdio.h>

#include "files.h"

void ev_log_blocks(const ev_log *log, const uint64_t *addresses, size_t count, ev_block **blocks)
{
    int64_t serials[EV_BLOCK_RUN];
    uint64_t found[EV_BLOCK_RUN];
    if (!count) return;
    for (size_t i = 0; i < count; i++) serials[i] = (int64_t)(addresses[i] >> 16);
    ev_index_find(&log->blocks, serials, count, found);
    for (size_t i = 0; i < count; i++)
        ev_prefetch_bytes(blocks[i] = (ev_block *)found[i], sizeof **blocks);
}

size_t ev_log_seek(const ev_log *log, uint64_t number)
{
    size_t low = 0, high = log->segments.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (log->segments.items[middle]->number < number) low = middle + 1;
        else high = middle;
    }
    return low;
}

ev_segment *ev_log_segment(const ev_log *log, uint64_t number)
{
    size_t at = ev_log_seek(log, number);
    bool found = at < log->segments.count && log->segments.items[at]->number == number;
    return found ? log->segments.items[at] : NULL;
}

ev_status ev_log_add_segment(ev_log *log, uint64_t number, ev_segment **segment)
{
    if (ev_log_seek(log, number) != log->segments.count)
        return ev_fail(EV_CORRUPT, "%s/HEAD went back in time", log->path);
    EV_TRY(EV_RESERVE(log->segments, 1));
    *segment = malloc(sizeof **segment);
    if (!*segment) return ev_out_of_memory();
    **segment = (ev_segment){.number = number, .epoch_limit = UINT64_MAX};
    EV_APPEND(log->segments) = *segment;
    return EV_OK;
}

ev_status ev_log_add_block(ev_log *log, ev_segment *segment, const ev_block *model,
                           uint32_t capacity, ev_block **added)
{
    EV_TRY(EV_RESERVE(segment->blocks, 1));
    ev_block *block = malloc(sizeof *block);
    if (!block) return ev_out_of_memory();
    *block = *model;
    block->segment = segment;
    ev_status status = ev_fates_init(&block->fates, capacity);
    if (status == EV_OK)
        status = ev_index_set(&log->blocks, (int64_t)block->serial, (uintptr_t)block);
    if (status != EV_OK) {
        ev_fates_free(&block->fates);
        free(block);
        return status;
    }
    *added = EV_APPEND(segment->blocks) = block;
    return EV_OK;
}

void ev_log_drop_last_block(ev_log *log, ev_segment *segment)
{
    ev_block *block = segment->blocks.items[--segment->blocks.count];
    ev_index_erase(&log->blocks, (int64_t)block->serial);
    ev_fates_free(&block->fates);
    free(block);
}

void ev_log_drop_segment(ev_log *log, ev_segment *segment)
{
    size_t at = ev_log_seek(log, segment->number);
    EV_REMOVE(log->segments, at);
    log->disk_bytes -= segment->bytes;
    log->needed_bytes -= segment->needed_bytes;
    while (segment->blocks.count) ev_log_drop_last_block(log, segment);
    free(segment->blocks.items);
    free(segment);
}

bool ev_log_is_staged(const ev_log *log, const ev_segment *segment)
{
    for (uint64_t i = log->writer.reaped; i < log->writer.submitted + !!log->chunk; i++)
        if (log->writer.chunks[i % EV_CHUNKS].segment == segment) return true;
    return false;
}

const char *ev_log_file(const ev_log *log, uint64_t segment)
{
    static _Thread_local ev_path path;
    const char *file = log->device->file;
    return file ? ev_join(path, log->path, file) : ev_segment_path(path, log->path, segment);
}

void ev_log_free(ev_log *log)
{
    ev_writer_stop(&log->writer);
    while (log->segments.count)
        ev_log_drop_segment(log, log->segments.items[log->segments.count - 1]);
    ev_index_clear(&log->blocks);
    ev_arena_free(&log->chunk_arena);
    EV_RELEASE(log->segments);
    EV_RELEASE(log->retirements);
    EV_RELEASE(log->pins);
    free(log->columns);
    log->columns = NULL;
}
