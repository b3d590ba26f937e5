/* The keeper: the one thread that writes checkpoints, commits and compacts. Whatever fails here
 * leaves the log in doubt, so the store then takes no more writes. */
#include "store.h"

/* Of compaction between two checkpoints, however late it is. */
#define PASSES_MAX 8
#define TURN_NANOSECONDS 400000
/* The longest that one call waits for compaction to catch up. */
#define PACE_NANOSECONDS 15000000

/* Wait until a turn can append without blocking on the device while it holds the lock. */
static void await_room(ev_writer *writer)
{
    uint64_t submitted = writer->submitted;
    if (submitted > EV_CHUNKS - 3) ev_writer_wait(writer, submitted - (EV_CHUNKS - 3));
}

ev_status ev_turn_begin(ev_store *store, uint64_t *ends)
{
    await_room(&store->log.writer);
    ev_lock_take(&store->lock);
    *ends = ev_nanoseconds() + TURN_NANOSECONDS;
    ev_log_reap(&store->log);
    return ev_failure_raise(&store->log.failure);
}

ev_status ev_turn_yield_if_over(ev_store *store, uint64_t *ends)
{
    const ev_writer *writer = &store->log.writer;
    if (ev_nanoseconds() < *ends && writer->submitted - writer->written < EV_CHUNKS - 1)
        return EV_OK;
    ev_lock_give(&store->lock);
    return ev_turn_begin(store, ends);
}

static ev_status write_checkpoint(ev_store *store, uint64_t *turn)
{
    ev_cache *cache = &store->cache;
    ev_cut cut = store->checkpoints.items[0];
    for (size_t slab = 0; slab < cache->slabs.count; slab++) {
        if (!(cache->fronts.items[slab].tags >> cut.tag & 1)) continue;
        EV_TRY(ev_cache_flush_slab(cache, slab, 1u << cut.tag));
        EV_TRY(ev_turn_yield_if_over(store, turn));
    }
    cache->is_checkpointing = store->checkpoints.count > 1;
    EV_TRY(ev_commit(store, &cut, NULL, false));

    store->state.version_durable = cut.number;
    store->keeper.checkpoints++;
    store->keeper.checkpoint_nanoseconds += ev_nanoseconds() - cut.started;
    ev_log_unpin(&store->log, cut.epoch);
    EV_REMOVE(store->checkpoints, 0);
    ev_cut_free(&cut);
    ev_signal_raise(&store->keeper.progress);
    return EV_OK;
}

/* Find the records that lost their last pin. */
static ev_status review(ev_store *store, uint64_t *turn)
{
    ev_log *log = &store->log;
    while (!store->scans && store->scan_pins.count)
        ev_log_unpin(log, store->scan_pins.items[--store->scan_pins.count]);
    if (!log->unpinned) return EV_OK;
    log->unpinned = false;
    store->keeper.stalled_at = 0;
    size_t looked_at = 0;
    bool freed = false;
    EV_EACH_BLOCK (log, block) {
        uint32_t needed = block->needed;
        looked_at += ev_log_review(log, block);
        freed |= block->needed < needed;
        if (looked_at < 4096) continue;
        looked_at = 0;
        EV_TRY(ev_turn_yield_if_over(store, turn));
    }
    if (freed) store->keeper.needed_low = log->needed_bytes;
    return EV_OK;
}

static ev_status run_errand(ev_store *store, ev_errand *errand, uint64_t *turn)
{
    if (errand->version && !ev_head_find(&store->head, errand->version))
        ev_failure_keep(&errand->failure, ev_head_lacks(store->path, errand->version));
    else if (errand->version) EV_TRY(ev_commit(store, NULL, errand, false));
    else if (store->scans)
        ev_failure_keep(&errand->failure,
                        ev_fail(EV_REFUSED, "a scan is open: finish or close it first"));
    else EV_TRY(ev_compaction_pass(store, true, turn));
    store->keeper.errand = NULL;
    return EV_OK;
}

static bool has_work(const ev_store *store)
{
    return store->log.failure.status == EV_OK &&
           (store->checkpoints.count || store->keeper.errand || store->log.unpinned ||
            (store->scan_pins.count && !store->scans) || ev_compaction_is_due(store));
}

/* One of each kind of work, so that none starves another. */
static ev_status work(ev_store *store, uint64_t *turn)
{
    if (store->checkpoints.count) EV_TRY(write_checkpoint(store, turn));
    EV_TRY(review(store, turn));
    /* A caller's errand comes after the checkpoints that it started. */
    if (store->keeper.errand && !store->checkpoints.count)
        EV_TRY(run_errand(store, store->keeper.errand, turn));
    for (int pass = 0; pass < PASSES_MAX && ev_compaction_is_due(store); pass++) {
        if (store->checkpoints.count && pass && !ev_compaction_is_late(store)) break;
        EV_TRY(ev_compaction_pass(store, false, turn));
    }
    return EV_OK;
}

static void *keep(void *context)
{
    ev_store *store = context;
    for (bool stop = false; !stop;) {
        uint64_t seen = store->keeper.work.count, turn;
        ev_turn_begin(store, &turn);
        bool busy = has_work(store);
        if (busy) ev_failure_keep(&store->log.failure, work(store, &turn));
        store->keeper.is_moving = false;
        stop = !busy && store->keeper.is_stopping;
        if (store->log.failure.status != EV_OK) store->keeper.errand = NULL;
        ev_signal_raise(&store->keeper.progress);
        ev_lock_give(&store->lock);
        if (!busy && !stop) ev_signal_wait(&store->keeper.work, seen, 0);
    }
    return NULL;
}

ev_status ev_keeper_start(ev_store *store)
{
    EV_TRY(ev_thread_start(&store->keeper.thread, "ev-keeper", keep, store));
    store->keeper.started = true;
    return EV_OK;
}

void ev_keeper_stop(ev_store *store)
{
    if (!store->keeper.started) return;
    ev_signal_raise(&store->keeper.work);
    pthread_join(store->keeper.thread, NULL);
}

void ev_keeper_pace(ev_store *store)
{
    if (store->is_closed || !has_work(store)) return;
    ev_signal_raise(&store->keeper.work);
    if (!ev_compaction_is_late(store)) return;
    uint64_t deadline = ev_nanoseconds() + PACE_NANOSECONDS;
    while (!store->is_closed && ev_compaction_is_late(store) && ev_nanoseconds() < deadline)
        ev_await_keeper(store, deadline);
}

static ev_status send_errand(ev_store *store, ev_errand *errand)
{
    assert(!store->keeper.errand);
    store->keeper.errand = errand;
    ev_signal_raise(&store->keeper.work);
    while (store->keeper.errand) ev_await_keeper(store, 0);
    EV_TRY(ev_failure_raise(&errand->failure));
    return store->log.failure.status == EV_OK ? EV_OK
                                              : ev_fail(EV_IO, "%s", store->log.failure.message);
}

ev_status ev_name_version(ev_store *store, uint64_t version, const char *name)
{
    ev_errand errand = {.version = version, .name = name};
    EV_RETURN_LOCKED(store, EV_WRITE, send_errand(store, &errand));
}

ev_status ev_compact(ev_store *store)
{
    ev_errand errand = {0};
    EV_RETURN_LOCKED(store, EV_WRITE, send_errand(store, &errand));
}
