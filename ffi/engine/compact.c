/* Compaction: copy what is still needed of a segment to the end of the log, commit a head without
 * the segment, and only then delete it. A copy keeps its epochs, so every version stays as it was.
 */
#include "store.h"

#define SLACK_BYTES ((uint64_t)1 << 20)
/* Compaction starts when the log is this many times what is needed of it. The need falls at once
 * whenever a version goes, so the last of those lows counts too. */
#define DUE_RATIO_MIN 1.2
#define DUE_RATIO_MAX 1.45
#define DUE_RATIO_TO_LOW 1.65
/* This much above that, callers wait; this much below, a pass stops. */
#define LATE_MARGIN 0.12
#define DONE_MARGIN -0.05
#define GARBAGE_SHARE_MIN 0.15
#define RUN 256

typedef EV_VECTOR(uint64_t) segment_numbers;

/* Each reopening starts a segment, so they can pile up without any garbage. */
static bool has_too_many_segments(const ev_log *log, size_t allowed)
{
    return log->segments.count > allowed + log->disk_bytes / (EV_SEGMENT_BYTES_MAX / 8);
}

static bool exceeds(const ev_store *store, uint64_t bytes, double margin, uint64_t slack_bytes)
{
    double needed = (double)store->log.needed_bytes, due = needed * DUE_RATIO_MAX;
    if (store->keeper.needed_low)
        due = EV_MAX(needed * DUE_RATIO_MIN,
                     EV_MIN(due, (double)store->keeper.needed_low * DUE_RATIO_TO_LOW));
    return (double)bytes > due + needed * margin + (double)slack_bytes;
}

static bool may_compact(const ev_store *store)
{
    return !store->scans && store->keeper.stalled_at != store->log.written_bytes + 1 &&
           store->log.failure.status == EV_OK;
}

bool ev_compaction_is_due(const ev_store *store)
{
    const ev_log *log = &store->log;
    return may_compact(store) &&
           (exceeds(store, log->disk_bytes, 0, SLACK_BYTES) || has_too_many_segments(log, 256));
}

bool ev_compaction_is_late(const ev_store *store)
{
    const ev_log *log = &store->log;
    return may_compact(store) && exceeds(store, log->disk_bytes + store->keeper.doomed_bytes,
                                         LATE_MARGIN, 16 * SLACK_BYTES);
}

/* Whether a retirement would still be needed once `segment`, which holds it, is gone. */
static bool still_retires(const ev_log *log, const ev_block *block, uint32_t i)
{
    const ev_block *target = ev_log_block(log, (uint64_t)ev_block_id(block, i));
    return target && target->segment != block->segment &&
           ev_block_born(block, i) <= block->segment->epoch_limit;
}

static ev_status count_retirements(ev_store *store, ev_segment *segment, uint64_t *turn)
{
    uint64_t count = 0;
    for (size_t b = 0; b < segment->blocks.count; b++) {
        const ev_block *block = segment->blocks.items[b];
        if (block->space != EV_RETIREMENTS) continue;
        for (uint32_t i = 0; i < block->count; i++) count += still_retires(&store->log, block, i);
        EV_TRY(ev_turn_yield_if_over(store, turn));
    }
    segment->retirement_bytes = count * 8;
    segment->counted_in_pass = store->keeper.pass;
    return EV_OK;
}

/* Until they are counted in this pass, a segment's retirements are taken to be garbage. */
static double garbage_share(const ev_store *store, const ev_segment *segment)
{
    bool counted = segment->counted_in_pass == store->keeper.pass;
    uint64_t kept = segment->needed_bytes + (counted ? segment->retirement_bytes : 0);
    return segment->bytes ? 1 - (double)kept / (double)segment->bytes : 1;
}

static bool has_garbage(const ev_segment *segment)
{
    for (size_t b = 0; b < segment->blocks.count; b++)
        if (segment->blocks.items[b]->needed < segment->blocks.items[b]->count) return true;
    return false;
}

/* The segment below `horizon` to rewrite next, or NULL. */
static ev_segment *best_victim(const ev_store *store, uint64_t horizon, bool all)
{
    const ev_log *log = &store->log;
    bool is_large = exceeds(store, log->disk_bytes, DONE_MARGIN, SLACK_BYTES / 2);
    ev_segment *wasteful = NULL, *smallest = NULL;
    double most = GARBAGE_SHARE_MIN;
    for (size_t i = 0; i < ev_log_seek(log, horizon); i++) {
        ev_segment *segment = log->segments.items[i];
        double share = garbage_share(store, segment);
        /* Oldest first, so that records go before the retirements that point to them. */
        if (all && (has_garbage(segment) || share >= GARBAGE_SHARE_MIN)) return segment;
        if (share > most) most = share, wasteful = segment;
        if (!smallest || segment->bytes < smallest->bytes) smallest = segment;
    }
    if (is_large && wasteful) return wasteful;
    return has_too_many_segments(log, 128) ? smallest : NULL;
}

static ev_status choose_victim(ev_store *store, uint64_t horizon, bool all, uint64_t *turn,
                               ev_segment **victim)
{
    while ((*victim = best_victim(store, horizon, all)) && !all &&
           (*victim)->counted_in_pass != store->keeper.pass)
        EV_TRY(count_retirements(store, *victim, turn));
    return EV_OK;
}

/* `entry` is the record's in its index. */
static ev_status move_live(ev_store *store, uint64_t *entry, const ev_block *block, uint32_t row)
{
    if (entry && *entry & EV_CACHED) entry = ev_cache_address(&store->cache, *entry);
    if (!entry || *entry != ev_address(block, row))
        return ev_fail(EV_CORRUPT, "%s holds a record that makes no sense",
                       ev_log_file(&store->log, block->segment->number));
    return ev_log_copy(&store->log, block, row, ev_block_born(block, row), entry);
}

/* The copy must never look live, not even until the next settling: an index may be built first. */
static ev_status move_dead(ev_log *log, const ev_block *block, uint32_t row, uint64_t died)
{
    uint64_t address;
    EV_TRY(ev_log_copy(log, block, row, ev_block_born(block, row), &address));
    ev_log_retire(log, address, died);
    ev_status status = ev_log_bury(log, log->open, ev_address_row(address), died);
    if (status != EV_OK) ev_log_discard(log, log->open, ev_address_row(address));
    return status;
}

static ev_status move_records(ev_store *store, ev_block *block, uint32_t start)
{
    ev_log *log = &store->log;
    ev_space *space = ev_space_find(store, block->space);
    bool is_indexed = space && space->is_indexed;
    uint32_t rows[RUN], count = 0;
    int64_t ids[RUN];
    uint64_t *entries[RUN];
    for (uint32_t row = start; row < EV_MIN(start + RUN, block->count); row++) {
        rows[count] = row;
        ids[count] = ev_block_id(block, row);
        count += ev_fates_died(&block->fates, row) != EV_GARBAGE;
    }
    if (is_indexed) ev_index_entries(&space->index, ids, count, entries);
    for (uint32_t i = 0; i < count; i++) {
        ev_prefetch_bytes(ev_block_record(block, rows[EV_MIN(i + 8, count - 1)]),
                          block->record_bytes);
        uint32_t row = rows[i];
        uint64_t died = ev_fates_died(&block->fates, row), unindexed = ev_address(block, row);
        EV_TRY(died == EV_LIVE ? move_live(store, is_indexed ? entries[i] : &unindexed, block, row)
                               : move_dead(log, block, row, died));
        ev_log_discard(log, block, row);
    }
    return EV_OK;
}

static ev_status move_retirements(ev_log *log, const ev_block *block, uint32_t start)
{
    for (uint32_t i = start; i < EV_MIN(start + RUN, block->count); i++) {
        if (!still_retires(log, block, i)) continue;
        EV_TRY(ev_log_reserve(log, EV_RETIREMENTS, 0));
        ev_log_append(log, ev_block_id(block, i), ev_block_born(block, i), NULL, 0);
    }
    return EV_OK;
}

/* Have a block that is not in memory read while callers go on. Only the keeper moves its bytes. */
static ev_status page_in(ev_store *store, const ev_block *block, uint64_t *turn)
{
    const uint8_t *start = block->records;
    size_t bytes = block->bytes - EV_BLOCK_HEADER_BYTES;
    if (ev_is_resident(start + bytes / 2) && ev_is_resident(start + bytes / 4)) return EV_OK;
    ev_lock_give(&store->lock);
    ev_start_reading(start, bytes);
    ev_finish_reading(start, bytes);
    return ev_turn_begin(store, turn);
}

static ev_status move_block(ev_store *store, ev_block *block, uint64_t *turn)
{
    ev_log *log = &store->log;
    bool retires = block->space == EV_RETIREMENTS;
    if (!retires && !block->needed) return EV_OK;
    EV_TRY(page_in(store, block, turn));
    /* A record's fate must be up to date when it moves, and callers retire records between turns.
     */
    for (uint64_t start = 0, settled_in = 0; start < block->count; start += RUN) {
        if (settled_in != *turn && !retires) EV_TRY(ev_log_settle(log));
        settled_in = *turn;
        EV_TRY(retires ? move_retirements(log, block, (uint32_t)start)
                       : move_records(store, block, (uint32_t)start));
        EV_TRY(ev_turn_yield_if_over(store, turn));
    }
    return EV_OK;
}

static int by_space(const void *a, const void *b)
{
    const ev_block *x = *(ev_block *const *)a, *y = *(ev_block *const *)b;
    return x->space != y->space ? (x->space > y->space) - (x->space < y->space)
                                : (x->serial > y->serial) - (x->serial < y->serial);
}

/* Make sure that all of a segment is on the device, and that no more is added to it. */
static ev_status seal(ev_store *store, const ev_segment *segment, uint64_t *turn)
{
    ev_log *log = &store->log;
    if (log->active == segment) {
        ev_log_submit(log);
        log->active = NULL;
    }
    uint64_t chunks = log->writer.submitted;
    if (!ev_log_is_staged(log, segment)) return EV_OK;
    ev_lock_give(&store->lock);
    ev_writer_wait(&log->writer, chunks);
    return ev_turn_begin(store, turn);
}

static ev_status empty_segment(ev_store *store, ev_segment *segment, uint64_t *turn)
{
    EV_TRY(seal(store, segment, turn));
    /* Small blocks of one space then merge. */
    if (segment->blocks.count)
        qsort(segment->blocks.items, segment->blocks.count, sizeof(ev_block *), by_space);
    for (size_t b = 0; b < segment->blocks.count; b++)
        EV_TRY(move_block(store, segment->blocks.items[b], turn));
    return ev_log_settle(&store->log);
}

static ev_status empty_victims(ev_store *store, bool all, uint64_t *turn, segment_numbers *doomed)
{
    ev_log *log = &store->log;
    EV_TRY(ev_log_settle(log));
    if (all) {
        ev_log_submit(log);
        log->active = NULL;
    }
    /* A pass is short enough that checkpoints do not wait long, nor dead files pile up. */
    uint64_t horizon = log->next_segment;
    uint64_t end =
        store->keeper.compacted_bytes + EV_MIN(log->disk_bytes / 32, EV_SEGMENT_BYTES_MAX);
    while (all || store->keeper.compacted_bytes <= end) {
        ev_segment *victim;
        EV_TRY(EV_RESERVE(*doomed, 1));
        EV_TRY(choose_victim(store, horizon, all, turn, &victim));
        if (!victim || store->scans) break;
        store->keeper.is_moving = true;
        store->keeper.compacted_bytes += victim->needed_bytes;
        EV_TRY(empty_segment(store, victim, turn));
        EV_APPEND(*doomed) = victim->number;
        store->keeper.doomed_bytes += victim->bytes;
        ev_log_drop_segment(log, victim);
        store->keeper.is_moving = false;
        ev_signal_raise(&store->keeper.progress);
        EV_TRY(ev_turn_yield_if_over(store, turn));
    }
    return EV_OK;
}

static ev_status delete_victims(ev_store *store, const segment_numbers *doomed, uint64_t *turn)
{
    const ev_device *device = store->log.device;
    EV_TRY(ev_commit(store, NULL, NULL, true));
    ev_lock_give(&store->lock);
    ev_status status = EV_OK;
    for (size_t i = 0; i < doomed->count && status == EV_OK; i++)
        status = device->remove(device->context, doomed->items[i]);
    ev_status resumed = ev_turn_begin(store, turn);
    store->keeper.doomed_bytes = 0;
    return status != EV_OK ? status : resumed;
}

ev_status ev_compaction_pass(ev_store *store, bool all, uint64_t *turn)
{
    ev_log *log = &store->log;
    segment_numbers doomed = {0};
    uint64_t bytes = log->disk_bytes;
    size_t segments = log->segments.count;
    store->keeper.pass++;
    ev_status status = empty_victims(store, all, turn, &doomed);
    /* A log that is still too large has no use for spare space. */
    if (status == EV_OK &&
        (all || exceeds(store, log->disk_bytes, LATE_MARGIN, 16 * SLACK_BYTES)) &&
        (status = EV_RESERVE(doomed, 1)) == EV_OK)
        EV_APPEND(doomed) = EV_SPARE_SPACE;
    if (status == EV_OK && doomed.count) status = delete_victims(store, &doomed, turn);
    free(doomed.items);
    /* If that gained nothing, neither will another try before more is written. */
    if (log->disk_bytes >= bytes && log->segments.count >= segments && !store->scans)
        store->keeper.stalled_at = log->written_bytes + 1;
    return status;
}
