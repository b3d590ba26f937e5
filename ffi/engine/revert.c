/* Going back to an earlier epoch by going forward: retire what it lacks, and copy what it holds
 * that has died since. History stays linear, and the cost follows the records that changed. */
#include "store.h"

/* Retire the live records of a block that `epoch` does not hold. */
static ev_status retire_newer(ev_store *store, const ev_block *block, uint64_t epoch)
{
    uint16_t rows[EV_BLOCK_ROWS_MAX];
    size_t count = ev_block_select(block, EV_NOW, epoch, rows);
    if (!count) return EV_OK;
    ev_space *space = ev_space_find(store, block->space);
    EV_TRY(EV_RESERVE(store->log.retirements, count));
    for (size_t i = 0; i < count; i++) {
        if (space && space->is_indexed) {
            ev_index_prefetch(&space->index, ev_block_id(block, rows[EV_MIN(i + 16, count - 1)]));
            ev_cache_erase(&store->cache, space, ev_block_id(block, rows[i]));
        } else {
            ev_log_retire(&store->log, ev_address(block, rows[i]), ev_cache_epoch(&store->cache));
        }
    }
    return ev_log_settle_if_due(&store->log);
}

/* Copy the dead records of a block that `epoch` holds. */
static ev_status revive_older(ev_store *store, const ev_block *block, uint64_t epoch)
{
    uint16_t rows[EV_BLOCK_ROWS_MAX];
    size_t count = ev_block_select(block, epoch, EV_NOW, rows);
    ev_space *space = count ? ev_space_find(store, block->space) : NULL;
    ev_block_start_reading(block, rows, count);
    for (size_t i = 0; i < count; i++) {
        uint64_t address;
        EV_TRY(ev_log_copy(&store->log, block, rows[i], ev_cache_epoch(&store->cache), &address));
        if (space && space->is_indexed)
            EV_TRY(ev_index_set(&space->index, ev_block_id(block, rows[i]), address));
    }
    return EV_OK;
}

/* The log holds all that the cache does. A failure leaves memory half-way. */
static ev_status return_to(ev_store *store, uint64_t epoch, const ev_tally *tallies, size_t count)
{
    EV_EACH_BLOCK (&store->log, block) EV_TRY(retire_newer(store, block, epoch));
    EV_TRY(ev_log_settle(&store->log));
    EV_EACH_BLOCK (&store->log, block) EV_TRY(revive_older(store, block, epoch));
    store->state.writes++;
    return ev_spaces_restore(store, tallies, count);
}

static ev_status revert(ev_store *store, uint64_t number)
{
    const ev_version empty = {0}, *version = &empty;
    if (store->savepoints.count)
        return ev_fail(EV_REFUSED, "a revert cannot fall inside an atomic block");
    if (number) EV_TRY(ev_whole_version(store, number, &version));
    EV_TRY(ev_cache_flush(&store->cache, NULL));
    store->state.pushed = false;
    return ev_break(store,
                    return_to(store, version->epoch, version->tallies, version->tally_count));
}

ev_status ev_revert(ev_store *store, uint64_t version)
{
    EV_RETURN_LOCKED(store, EV_WRITE, revert(store, version));
}

static ev_status begin_savepoint(ev_store *store)
{
    ev_cache *cache = &store->cache;
    ev_cut cut = {.was_mid_step = store->state.pushed};
    EV_TRY(EV_RESERVE(store->savepoints, 1));
    EV_TRY(ev_cache_flush(cache, NULL));
    ev_status status = ev_cut_begin(store, &cut);
    if (status != EV_OK) {
        ev_cut_free(&cut);
        return status;
    }
    EV_APPEND(store->savepoints) = cut;
    cache->epochs[cache->tag]++;
    return EV_OK;
}

ev_status ev_savepoint_begin(ev_store *store)
{
    EV_RETURN_LOCKED(store, EV_WRITE, begin_savepoint(store));
}

static ev_status undo_to(ev_store *store, const ev_cut *cut)
{
    EV_TRY(ev_failure_raise(&store->broken));
    EV_TRY(ev_cache_flush(&store->cache, NULL));
    store->state.pushed = cut->was_mid_step;
    return return_to(store, cut->epoch, cut->tallies.items, cut->tallies.count);
}

static ev_status end_savepoint(ev_store *store, bool undo)
{
    assert(store->savepoints.count);
    ev_cut cut = store->savepoints.items[--store->savepoints.count];
    ev_status status = undo ? ev_break(store, undo_to(store, &cut)) : EV_OK;
    ev_log_unpin(&store->log, cut.epoch);
    ev_cut_free(&cut);
    return status;
}

ev_status ev_savepoint_end(ev_store *store, bool undo)
{
    EV_RETURN_LOCKED(store, EV_LOOK, end_savepoint(store, undo));
}

static ev_status retire_space(ev_store *store, ev_space *space)
{
    ev_cache_drop_space(&store->cache, space);
    space->is_indexed = false;
    EV_EACH_BLOCK (&store->log, block)
        if (block->space == space->number) EV_TRY(retire_newer(store, block, 0));
    space->rows = space->pushes = 0;
    space->largest = 0;
    store->state.writes++;
    return ev_log_settle(&store->log);
}

static ev_status clear(ev_store *store, uint64_t number)
{
    ev_cache *cache = &store->cache;
    ev_space *space = ev_space_find(store, number);
    if (!space) return EV_OK;
    for (size_t slab = 0; slab < cache->slabs.count; slab++)
        if (cache->slabs.items[slab].space == space)
            EV_TRY(ev_cache_flush_slab(cache, slab, ev_cache_frozen_tags(cache)));
    EV_TRY(ev_log_settle(&store->log));
    EV_TRY(ev_break(store, retire_space(store, space)));
    ev_spaces_prune(store, false);
    return EV_OK;
}

ev_status ev_space_clear(ev_store *store, uint64_t space)
{
    EV_RETURN_LOCKED(store, EV_WRITE, clear(store, space));
}
