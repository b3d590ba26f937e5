/* Opening and closing a store, and the way in and out of every call. */
#include "store.h"

#include "files.h"

static ev_status admit(ev_store *store, ev_access access)
{
    if (store->is_closed) return ev_fail(EV_REFUSED, "%s is closed", store->path);
    if (access == EV_LOOK) return EV_OK;
    EV_TRY(ev_failure_raise(&store->broken));
    if (store->options.readonly)
        return access == EV_READ ? EV_OK : ev_fail(EV_REFUSED, "%s is open read-only", store->path);

    ev_log_reap(&store->log);
    /* Reads go on after a failure, but the first call of any kind reports it. */
    if (store->log.failure.status == EV_OK || (access == EV_READ && store->failure_was_reported))
        return EV_OK;
    store->failure_was_reported = true;
    return ev_fail(
        store->log.failure.status == EV_CORRUPT ? EV_CORRUPT : EV_IO,
        "%s; the store takes no more writes: reopen it to resume from its last checkpoint",
        store->log.failure.message);
}

ev_status ev_enter(ev_store *store, ev_access access, uint64_t *float_mode)
{
    if (store->forks != ev_forks)
        return ev_fail(EV_REFUSED,
                       "%s was opened before this process was forked: open it again "
                       "here, read-only if the parent still writes",
                       store->path);
    ev_lock_take(&store->lock);
    ev_status status = admit(store, access);
    if (status == EV_OK) *float_mode = ev_float_mode_standard();
    else ev_lock_give(&store->lock);
    return status;
}

void ev_leave(ev_store *store, ev_access access, uint64_t float_mode)
{
    ev_float_mode_restore(float_mode);
    if (access == EV_WRITE) ev_keeper_pace(store);
    ev_lock_give(&store->lock);
}

void ev_await_keeper(ev_store *store, uint64_t deadline)
{
    uint64_t seen = store->keeper.progress.count;
    ev_lock_give(&store->lock);
    ev_signal_wait(&store->keeper.progress, seen, deadline);
    ev_lock_take(&store->lock);
}

ev_status ev_break(ev_store *store, ev_status status)
{
    if (status == EV_OK) return EV_OK;
    ev_failure_keep(&store->log.failure, status);
    ev_fail(status, "%s; reopen the store", ev_last_error());
    return ev_failure_keep(&store->broken, status);
}

static ev_status open_store(ev_store *store)
{
    ev_options *options = &store->options;
    options->path = store->path;
    options->threads = EV_MAX(1, EV_MIN(options->threads, EV_THREADS_MAX));
    store->parts = aligned_alloc(_Alignof(ev_part), options->threads * sizeof *store->parts);
    if (!store->parts) return ev_out_of_memory();
    memset(store->parts, 0, options->threads * sizeof *store->parts);
    if (!options->device) {
        EV_TRY(
            ev_file_device_open(&store->files, store->path, options->backend, options->readonly));
        options->device = &store->files;
    }
    store->index_arena.block_bytes = EV_PIECE_BYTES;
    store->log.device = options->device;
    store->log.path = store->path;
    store->log.blocks.arena = &store->index_arena;
    store->log.chunk_arena.block_bytes = EV_CHUNK_BYTES;
    store->cache.log = &store->log;
    store->cache.arena.block_bytes = EV_SLAB_BYTES;
    store->cache.bytes_max = options->cache_bytes;
    store->cache.tag = 1;
    EV_TRY(ev_restore(store, options->version));
    if (options->readonly) return EV_OK;
    EV_TRY(ev_writer_start(&store->log.writer, options->device));
    return ev_keeper_start(store);
}

ev_status ev_open(const ev_options *options, ev_store **opened)
{
    ev_store *store = calloc(1, sizeof *store + strlen(options->path) + 1);
    if (!store) return ev_out_of_memory();
    store->path = strcpy((char *)(store + 1), options->path);
    store->options = *options;
    store->forks = ev_forks;
    ev_signal_init(&store->lock.served);
    ev_signal_init(&store->keeper.work);
    ev_signal_init(&store->keeper.progress);

    ev_failure failure = {0};
    if (ev_failure_keep(&failure, open_store(store)) == EV_OK) *opened = store;
    else ev_free(store);
    return ev_failure_raise(&failure);
}

static void release(ev_store *store)
{
    ev_log_free(&store->log);
    ev_file_device_close(&store->files);
    ev_spaces_prune(store, true);
    ev_cache_free(&store->cache);
    ev_arena_free(&store->index_arena);
    ev_head_free(&store->head);
    for (uint32_t i = 0; store->parts && i < store->options.threads; i++)
        ev_part_free(&store->parts[i]);
    free(store->parts);
    ev_scratch_free(&store->bag_scratch);
    for (size_t i = 0; i < store->checkpoints.count; i++) ev_cut_free(&store->checkpoints.items[i]);
    for (size_t i = 0; i < store->savepoints.count; i++) ev_cut_free(&store->savepoints.items[i]);
    EV_RELEASE(store->checkpoints);
    EV_RELEASE(store->savepoints);
    EV_RELEASE(store->spaces);
    EV_RELEASE(store->scan_pins);
    EV_RELEASE(store->findings);
}

static ev_status advise(ev_cache *cache, ev_page_caching caching)
{
    if (cache->page_caching == EV_CACHE_AS_FITS) cache->page_caching = caching;
    return EV_OK;
}

ev_status ev_advise(ev_store *store, ev_page_caching caching)
{
    EV_RETURN_LOCKED(store, EV_LOOK, advise(&store->cache, caching));
}

void ev_close(ev_store *store)
{
    uint64_t float_mode;
    if (ev_enter(store, EV_LOOK, &float_mode) != EV_OK) return;
    store->is_closed = store->keeper.is_stopping = true;
    ev_leave(store, EV_LOOK, float_mode);
    ev_keeper_stop(store);
    ev_lock_take(&store->lock);
    release(store);
    ev_lock_give(&store->lock);
}

void ev_free(ev_store *store)
{
    /* A forked child has the parent's locks in any state, and none of its threads. */
    if (store->forks != ev_forks) return;
    ev_close(store);
    free(store);
}

ev_status ev_check_writable(ev_store *store) { EV_RETURN_LOCKED(store, EV_WRITE, EV_OK); }

ev_status ev_get_state(ev_store *store, ev_state *state)
{
    EV_RETURN_LOCKED(store, EV_LOOK,
                     (*state = store->state, state->savepoints = store->savepoints.count, EV_OK));
}

ev_status ev_head_of(ev_store *store, ev_head *head)
{
    EV_RETURN_LOCKED(store, EV_LOOK, ev_head_encode(&store->head, head));
}

static ev_status set_clock(ev_store *store, int64_t step, int32_t day, bool ends_step)
{
    store->step = step;
    store->day = day;
    store->state.pushed &= !ends_step;
    return EV_OK;
}

ev_status ev_set_clock(ev_store *store, int64_t step, int32_t day, bool ends_step)
{
    EV_RETURN_LOCKED(store, EV_WRITE, set_clock(store, step, day, ends_step));
}

static ev_status get_stats(const ev_store *store, uint64_t number, ev_stats *stats)
{
    const ev_log *log = &store->log;
    *stats = (ev_stats){
        .disk_bytes = log->disk_bytes + store->keeper.doomed_bytes,
        .needed_bytes = store->options.readonly ? store->head.needed_bytes : log->needed_bytes,
        .written_bytes = log->written_bytes,
        .compacted_bytes = store->keeper.compacted_bytes,
        .checkpoints = store->keeper.checkpoints,
        .checkpoint_seconds = (double)store->keeper.checkpoint_nanoseconds / 1e9,
    };
    for (size_t i = 0; i < store->spaces.count; i++) {
        const ev_space *space = store->spaces.items[i];
        if (number && space->number != number) continue;
        stats->cached_rows += space->cached_rows;
        stats->cache_bytes += space->cached_rows * ev_slot_bytes(space);
        stats->index_bytes += space->index.pieces * EV_PIECE_BYTES;
        stats->hits += space->hits;
        stats->misses += space->misses;
    }
    EV_EACH_BLOCK (log, block)
        if (!number || block->space == number) stats->log_bytes += block->bytes;
    return EV_OK;
}

ev_status ev_get_stats(ev_store *store, uint64_t space, ev_stats *stats)
{
    EV_RETURN_LOCKED(store, EV_LOOK, get_stats(store, space, stats));
}
