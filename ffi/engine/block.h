/* The unit of the log: records of one space, then their ids, checksums and epochs as columns.
 *
 *   | header, 64 bytes | records | ids | CRCs | epochs | padding |
 *
 * Space 0 holds retirements. They have no bytes and no CRC: the id is the address of a record, and
 * the epoch is the one in which it died. docs/format.md has the exact layout. */
#ifndef EV_BLOCK_H
#define EV_BLOCK_H

#include "crc.h"
#include "fates.h"

#define EV_RETIREMENTS 0
#define EV_BLOCK_HEADER_BYTES 64u
#define EV_BLOCK_ROWS_MAX 16384u
#define EV_RECORD_BYTES_MAX (EV_DIM_MAX * 8u * (1 + EV_SLOTS_MAX) + 24)

typedef struct ev_segment ev_segment;

typedef struct {
    uint64_t serial; /* Never reused, so that addresses outlive the block. */
    const uint8_t *records, *ids, *crcs, *epochs;
    uint32_t space, record_bytes, count;
    uint32_t epoch_width; /* 0, 1 or 2 bytes above `epoch_min`, or 8 for the epoch itself. */
    uint64_t epoch_min, epoch_max;
    ev_fates fates;
    uint32_t needed; /* Records that are not garbage. */
    uint32_t bytes;  /* With header and padding. */
    uint64_t offset;
    ev_segment *segment;
    bool is_new; /* Read from the device, but not yet part of what a reader sees. */
} ev_block;

/* An address is a block's serial number and a row in it. It is never 0. */
EV_INLINE uint64_t ev_address(const ev_block *block, uint32_t row)
{
    return block->serial << 16 | row;
}

EV_INLINE uint32_t ev_address_row(uint64_t address) { return address & 0xFFFF; }

EV_INLINE const uint8_t *ev_block_record(const ev_block *block, uint32_t row)
{
    return block->records + (size_t)row * block->record_bytes;
}

EV_INLINE int64_t ev_block_id(const ev_block *block, uint32_t row)
{
    int64_t id;
    return memcpy(&id, block->ids + (size_t)row * sizeof id, sizeof id), id;
}

EV_INLINE uint32_t ev_block_crc(const ev_block *block, uint32_t row)
{
    uint32_t crc;
    return memcpy(&crc, block->crcs + (size_t)row * sizeof crc, sizeof crc), crc;
}

EV_INLINE uint64_t ev_block_born(const ev_block *block, uint32_t row)
{
    const uint8_t *at = block->epochs + (size_t)row * block->epoch_width;
    uint64_t epoch;
    switch (block->epoch_width) {
    case 0: return block->epoch_min;
    case 1: return block->epoch_min + at[0];
    case 2: return block->epoch_min + at[0] + 256u * at[1];
    default: return memcpy(&epoch, at, sizeof epoch), epoch;
    }
}

EV_INLINE bool ev_block_holds(const ev_block *block, uint32_t row, uint64_t epoch)
{
    return epoch < ev_fates_died(&block->fates, row) && block->epoch_min <= epoch &&
           (block->epoch_max <= epoch || ev_block_born(block, row) <= epoch);
}

EV_INLINE bool ev_block_intact(const ev_block *block, uint32_t row, int64_t id)
{
    return ev_crc_record(id, ev_block_record(block, row), block->record_bytes) ==
           ev_block_crc(block, row);
}

/* False if no record is held by `epoch` and not by `unless`. It looks at no record. */
bool ev_block_may_differ(const ev_block *block, uint64_t epoch, uint64_t unless);
/* List those records' rows, and return how many they are. */
size_t ev_block_select(const ev_block *block, uint64_t epoch, uint64_t unless, uint16_t *rows);
/* If the records of these rising rows seem not to be in memory, start reading them. */
void ev_block_start_reading(const ev_block *block, const uint16_t *rows, size_t count);
/* The bytes that the block's contents take, rounded up to 64. */
uint64_t ev_block_size(const ev_block *block);
size_t ev_block_column_bytes(const ev_block *block);
/* Point the block at its bytes. */
void ev_block_place(ev_block *block, const uint8_t *start);
/* Move the columns from where they point now to their place after the records at `start`. */
void ev_block_pack(ev_block *block, uint8_t *start);
/* `stamp` ties the block to its store and segment. */
void ev_block_write_header(const ev_block *block, uint64_t stamp, uint8_t *start);
/* False if the `available` bytes do not start with a sound header and the rest of its block. */
bool ev_block_read_header(ev_block *block, uint64_t stamp, const uint8_t *start,
                          uint64_t available);
bool ev_block_columns_intact(const ev_block *block);

#endif
