#include "block.h"

#include "allocation.h"

#define MAGIC 0x4B425645u /* "EVBK" */

typedef struct {
    uint32_t magic;
    uint32_t crc; /* Of the rest of the header. */
    uint64_t stamp, serial, epoch_min, epoch_max;
    uint32_t bytes, space, record_bytes, count, epoch_width, columns_crc;
} header;

_Static_assert(sizeof(header) == EV_BLOCK_HEADER_BYTES, "the header has no padding");

static uint32_t header_crc(const header *header)
{
    return ev_crc(&header->stamp, sizeof *header - 8);
}

static size_t crc_bytes(const ev_block *block)
{
    return block->space == EV_RETIREMENTS ? 0 : (size_t)block->count * 4;
}

static uint64_t records_end(const ev_block *block)
{
    return EV_BLOCK_HEADER_BYTES + (uint64_t)block->count * block->record_bytes;
}

bool ev_block_may_differ(const ev_block *block, uint64_t epoch, uint64_t unless)
{
    if (block->space == EV_RETIREMENTS || !block->needed || block->epoch_min > epoch) return false;
    if (unless < epoch) return block->epoch_max > unless;
    for (uint32_t i = 0; i < block->fates.grave_count; i++) {
        uint64_t died = block->fates.graves[i].died;
        if (epoch < died && died <= unless) return true;
    }
    return false;
}

size_t ev_block_select(const ev_block *block, uint64_t epoch, uint64_t unless, uint16_t *rows)
{
    if (!ev_block_may_differ(block, epoch, unless)) return 0;
    /* If both epochs lie outside the block's births, a record's code decides. */
    bool by_code =
        block->epoch_max <= epoch && (unless < block->epoch_min || block->epoch_max <= unless);
    const ev_fates *fates = &block->fates;
    bool wanted[fates->grave_count + 2];
    for (uint32_t code = 0; code < fates->grave_count + 2; code++) {
        uint64_t died = ev_fates_epoch(fates, code);
        wanted[code] = epoch < died && (unless < block->epoch_min || died <= unless);
    }
    size_t count = 0;
    for (uint32_t row = 0; row < block->count; row++) {
        rows[count] = (uint16_t)row;
        count += by_code ? wanted[ev_fates_code(fates, row)]
                         : ev_block_holds(block, row, epoch) && !ev_block_holds(block, row, unless);
    }
    return count;
}

void ev_block_start_reading(const ev_block *block, const uint16_t *rows, size_t count)
{
    if (count < 2 || (ev_is_resident(ev_block_record(block, rows[count / 3])) &&
                      ev_is_resident(ev_block_record(block, rows[count / 3 * 2 + 1]))))
        return;
    /* Rows that lie within a few pages of each other are one read. */
    uint32_t gap_max = 4 * EV_PAGE_BYTES / block->record_bytes + 1;
    for (size_t first = 0, last = 0; first < count; first = ++last) {
        while (last + 1 < count && (uint32_t)(rows[last + 1] - rows[last]) <= gap_max) last++;
        ev_start_reading(ev_block_record(block, rows[first]),
                         (size_t)(rows[last] - rows[first] + 1) * block->record_bytes);
    }
    ev_start_reading(block->ids, ev_block_column_bytes(block));
}

size_t ev_block_column_bytes(const ev_block *block)
{
    return (size_t)block->count * (8 + block->epoch_width) + crc_bytes(block);
}

uint64_t ev_block_size(const ev_block *block)
{
    return ev_round_up(ev_round_up(records_end(block), 8) + ev_block_column_bytes(block), 64);
}

void ev_block_place(ev_block *block, const uint8_t *start)
{
    block->records = start + EV_BLOCK_HEADER_BYTES;
    block->ids = start + ev_round_up(records_end(block), 8);
    block->crcs = block->ids + (size_t)block->count * 8;
    block->epochs = block->crcs + crc_bytes(block);
}

void ev_block_pack(ev_block *block, uint8_t *start)
{
    const ev_block loose = *block;
    uint64_t range = block->epoch_max - block->epoch_min;
    uint32_t width = range == 0 ? 0 : range <= UINT8_MAX ? 1 : range <= UINT16_MAX ? 2 : 8;
    block->epoch_width = width;
    block->bytes = (uint32_t)ev_block_size(block);
    ev_block_place(block, start);

    memset(start + records_end(block), 0, block->bytes - records_end(block));
    memcpy((uint8_t *)block->ids, loose.ids, (size_t)block->count * 8);
    memcpy((uint8_t *)block->crcs, loose.crcs, crc_bytes(block));
    for (uint32_t row = 0; width && row < block->count; row++) {
        uint64_t epoch = ev_block_born(&loose, row) - (width == 8 ? 0 : block->epoch_min);
        for (uint32_t byte = 0; byte < width; byte++)
            ((uint8_t *)block->epochs)[row * width + byte] = (uint8_t)(epoch >> 8 * byte);
    }
}

void ev_block_write_header(const ev_block *block, uint64_t stamp, uint8_t *start)
{
    header header = {
        .magic = MAGIC,
        .stamp = stamp,
        .serial = block->serial,
        .epoch_min = block->epoch_min,
        .epoch_max = block->epoch_max,
        .bytes = block->bytes,
        .space = block->space,
        .record_bytes = block->record_bytes,
        .count = block->count,
        .epoch_width = block->epoch_width,
        .columns_crc = ev_crc(block->ids, ev_block_column_bytes(block)),
    };
    header.crc = header_crc(&header);
    memcpy(start, &header, sizeof header);
}

bool ev_block_read_header(ev_block *block, uint64_t stamp, const uint8_t *start, uint64_t available)
{
    header header;
    if (available < sizeof header) return false;
    memcpy(&header, start, sizeof header);
    if (header.magic != MAGIC || header.crc != header_crc(&header) || header.stamp != stamp)
        return false;
    *block = (ev_block){
        .serial = header.serial,
        .epoch_min = header.epoch_min,
        .epoch_max = header.epoch_max,
        .bytes = header.bytes,
        .space = header.space,
        .record_bytes = header.record_bytes,
        .count = header.count,
        .epoch_width = header.epoch_width,
    };
    bool sound = header.serial > 0 && header.serial >> 47 == 0 && header.count > 0 &&
                 header.count <= EV_BLOCK_ROWS_MAX && header.record_bytes <= EV_RECORD_BYTES_MAX &&
                 (header.space == EV_RETIREMENTS) == (header.record_bytes == 0) &&
                 (header.epoch_width <= 2 || header.epoch_width == 8) && header.epoch_min > 0 &&
                 header.epoch_min <= header.epoch_max && header.bytes % 64 == 0 &&
                 header.bytes >= ev_block_size(block) && header.bytes <= available;
    if (sound) ev_block_place(block, start);
    return sound;
}

bool ev_block_columns_intact(const ev_block *block)
{
    header header;
    memcpy(&header, block->records - sizeof header, sizeof header);
    return header.columns_crc == ev_crc(block->ids, ev_block_column_bytes(block));
}
