/* The append-only log that all spaces share. Unless noted, callers hold the store's lock.
 *
 *   segment 4            segment 9                         segment 12
 *   | block | block |    | block | block | block |    | block | block : open block
 *   `----------- on the device ---------------------------'`-- in chunks --'
 *
 * A record is born in an epoch, and a later retirement says in which it died. A version holds the
 * records that were born by its epoch and had not died, so order in the log means nothing, and
 * compaction may move any record. A dead record is garbage once no pinned epoch holds it.
 *
 * log.c keeps the directory, append.c adds to it, liveness.c judges records, and replay.c reads. */
#ifndef EV_LOG_H
#define EV_LOG_H

#include "index.h"
#include "writer.h"

#define EV_SEGMENT_BYTES_MAX ((uint64_t)128 << 20)
#define EV_NOW (UINT64_MAX - 1) /* As an epoch: it holds exactly the live records. */

struct ev_segment {
    uint64_t number, bytes, epoch_limit;
    uint64_t needed_bytes; /* Of records. */
    /* Of retirements whose records are still on the device, as counted in that compaction pass. */
    uint64_t retirement_bytes, counted_in_pass;
    EV_VECTOR(ev_block *) blocks;
};

typedef struct {
    uint64_t address, epoch;
} ev_retirement;

typedef struct {
    const ev_device *device;
    const char *path;
    uint64_t stamp;
    EV_VECTOR(ev_segment *) segments; /* By rising number. */
    ev_index blocks;                  /* From serial number to block. */
    uint64_t next_segment, next_block;
    uint64_t disk_bytes, needed_bytes, written_bytes;
    ev_failure failure; /* Once set, nothing more is written. */

    ev_writer writer;
    ev_arena chunk_arena;
    ev_segment *active;
    ev_chunk *chunk;
    ev_block *open;
    struct {
        int64_t ids[EV_BLOCK_ROWS_MAX];
        uint64_t epochs[EV_BLOCK_ROWS_MAX];
        uint32_t crcs[EV_BLOCK_ROWS_MAX];
    } *columns; /* Of the open block. */

    EV_VECTOR(ev_retirement) retirements; /* Not yet in the fates or in a block. */
    EV_VECTOR(uint64_t) pins;             /* Rising; an epoch may be there twice. */
    bool unpinned;                        /* Some held records may have become garbage. */
} ev_log;

/* log.c */

/* The block of an address, or NULL if it was compacted away. */
EV_INLINE ev_block *ev_log_block(const ev_log *log, uint64_t address)
{
    uint64_t *entry = ev_index_entry(&log->blocks, (int64_t)(address >> 16));
    return entry ? (ev_block *)*entry : NULL;
}

/* The same for up to EV_BLOCK_RUN addresses, with the blocks on their way from memory. */
#define EV_BLOCK_RUN 256u
void ev_log_blocks(const ev_log *log, const uint64_t *addresses, size_t count, ev_block **blocks);

/* The position in `segments` of the first whose number is at least `number`. */
size_t ev_log_seek(const ev_log *log, uint64_t number);
ev_segment *ev_log_segment(const ev_log *log, uint64_t number);
ev_status ev_log_add_segment(ev_log *log, uint64_t number, ev_segment **segment);
/* Copy `model` to the end of `segment`, with fates for `capacity` records. */
ev_status ev_log_add_block(ev_log *log, ev_segment *segment, const ev_block *model,
                           uint32_t capacity, ev_block **block);
void ev_log_drop_last_block(ev_log *log, ev_segment *segment);
/* Forget a segment. Its bytes stay on the device. */
void ev_log_drop_segment(ev_log *log, ev_segment *segment);
/* Whether some of a segment is still in chunks. */
bool ev_log_is_staged(const ev_log *log, const ev_segment *segment);
/* The path of the file that holds a segment, in a buffer of this thread's. */
const char *ev_log_file(const ev_log *log, uint64_t segment);
void ev_log_free(ev_log *log);

/* Visit every block. The body may append to the log, and `continue`, but not `break`. */
#define EV_EACH_BLOCK(log, block)                                               \
    for (size_t s_ = 0; s_ < (log)->segments.count; s_++)                       \
        for (size_t b_ = 0; b_ < (log)->segments.items[s_]->blocks.count; b_++) \
            for (ev_block *block = (log)->segments.items[s_]->blocks.items[b_]; block; block = NULL)

/* append.c */

/* Make room for one record, and for one retirement. It may move the bytes of any block. */
ev_status ev_log_reserve(ev_log *log, uint32_t space, uint32_t record_bytes);
/* Returns the new record's address. */
uint64_t ev_log_append(ev_log *log, int64_t id, uint64_t born, const void *record, uint32_t crc);
/* Append a copy of a record. Its checksum is carried, so that damage stays visible. */
ev_status ev_log_copy(ev_log *log, const ev_block *block, uint32_t row, uint64_t born,
                      uint64_t *address);
/* Hand all that was appended to the writer. */
void ev_log_submit(ev_log *log);
/* Point blocks at the device for each chunk that is written, and learn of the writer's failure. */
void ev_log_reap(ev_log *log);

/* liveness.c */

/* The caller has reserved room in `retirements`. */
EV_INLINE void ev_log_retire(ev_log *log, uint64_t address, uint64_t epoch)
{
    EV_APPEND(log->retirements) = (ev_retirement){address, epoch};
}

/* Bring the fates up to date with the retirements, and append those. */
ev_status ev_log_settle(ev_log *log);
/* The same, once there are enough to be worth a block. */
ev_status ev_log_settle_if_due(ev_log *log);
/* Note in the fates that a live record died. */
ev_status ev_log_bury(ev_log *log, ev_block *block, uint32_t row, uint64_t died);
/* Make a record garbage, whatever is pinned. */
void ev_log_discard(ev_log *log, ev_block *block, uint32_t row);
/* Count `rows` new records of a block as needed. */
void ev_log_need(ev_log *log, ev_block *block, uint32_t rows);
ev_status ev_log_pin(ev_log *log, uint64_t epoch);
void ev_log_unpin(ev_log *log, uint64_t epoch);
/* Discard the records that lost their last pin. Returns how many it looked at. */
size_t ev_log_review(ev_log *log, ev_block *block);

/* replay.c */

typedef EV_VECTOR(ev_finding) ev_finding_list;

/* Read the blocks of `extent` that the log does not have yet, and mark them new. Damage fails it,
 * and leaves the segment's `bytes` there; or with `findings`, is noted and passed over. */
ev_status ev_log_read(ev_log *log, const ev_extent *extent, ev_finding_list *findings);
/* Apply the retirements up to `epoch`: those after `applied`, and all that are in new blocks. */
ev_status ev_log_replay(ev_log *log, uint64_t applied, uint64_t epoch);

#endif
