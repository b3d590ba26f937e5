/* Cutting a checkpoint, and making a head durable. */
#include "store.h"

ev_status ev_cut_begin(ev_store *store, ev_cut *cut)
{
    cut->epoch = ev_cache_epoch(&store->cache);
    EV_TRY(ev_spaces_tally(store, &cut->tallies));
    return ev_log_pin(&store->log, cut->epoch);
}

void ev_cut_free(ev_cut *cut)
{
    free(cut->tallies.items);
    free(cut->name);
    free(cut->catalog);
}

static ev_status checkpoint(ev_store *store, const char *name, const char *catalog,
                            bool between_steps, uint64_t *version)
{
    ev_cache *cache = &store->cache;
    if (between_steps && store->state.pushed)
        return ev_fail(EV_REFUSED, "the store is in mid-step: call end_step() before a checkpoint");
    if (store->savepoints.count)
        return ev_fail(EV_REFUSED, "a checkpoint cannot fall inside an atomic block");
    if (store->checkpoints.count == EV_WINDOW_MAX)
        return ev_fail(EV_REFUSED, "too many checkpoints are in flight");
    EV_TRY(EV_RESERVE(store->checkpoints, 1));

    ev_cut cut = {
        .number = store->state.version + 1, .started = ev_nanoseconds(), .tag = cache->tag};
    cut.name = strdup(name);
    cut.catalog = strdup(catalog);
    ev_status status = cut.name && cut.catalog ? ev_cut_begin(store, &cut) : ev_out_of_memory();
    if (status != EV_OK) {
        ev_cut_free(&cut);
        return status;
    }
    EV_APPEND(store->checkpoints) = cut;
    cache->tag = cache->tag % EV_TAG + 1;
    cache->epochs[cache->tag] = cut.epoch + 1;
    cache->is_checkpointing = true;
    *version = store->state.version = cut.number;
    return EV_OK;
}

ev_status ev_checkpoint(ev_store *store, const char *name, const char *catalog, bool between_steps,
                        uint64_t *version)
{
    uint64_t float_mode;
    EV_TRY(ev_enter(store, EV_WRITE, &float_mode));
    ev_status status = checkpoint(store, name, catalog, between_steps, version);
    ev_leave(store, EV_LOOK, float_mode); /* It never waits for compaction. */
    ev_signal_raise(&store->keeper.work);
    return status;
}

ev_status ev_wait(ev_store *store, uint64_t version, bool block, bool *durable)
{
    if (store->forks != ev_forks) return ev_check_writable(store);
    ev_lock_take(&store->lock);
    /* Closing finishes what is in flight, so this needs no open store. */
    while (block && store->state.version_durable < version && store->log.failure.status == EV_OK)
        ev_await_keeper(store, 0);
    *durable = store->state.version_durable >= version;
    ev_status status = *durable ? EV_OK : store->log.failure.status;
    if (status != EV_OK) {
        store->failure_was_reported = true;
        status = ev_fail(EV_IO, "checkpoint %" PRIu64 " failed: %s", version,
                         store->log.failure.message);
    }
    ev_lock_give(&store->lock);
    return status;
}

ev_status ev_pin_versions(ev_log *log, const ev_head *head)
{
    EV_TRY(EV_RESERVE(log->pins, head->version_count));
    for (uint64_t i = 0; i < head->version_count; i++) ev_log_pin(log, head->versions[i].epoch);
    return EV_OK;
}

void ev_unpin_versions(ev_log *log, const ev_head *head)
{
    for (uint64_t i = head->version_count; i--;) ev_log_unpin(log, head->versions[i].epoch);
}

/* Fill `versions` with those that the next head keeps, and return how many they are. */
static size_t choose_versions(const ev_store *store, const ev_cut *cut, const ev_errand *errand,
                              bool moved, ev_version *versions)
{
    const ev_log *log = &store->log;
    const ev_segment *tail =
        log->segments.count ? log->segments.items[log->segments.count - 1] : NULL;
    size_t count = store->head.version_count, kept = 0;
    memcpy(versions, store->head.versions, count * sizeof *versions);
    if (cut)
        versions[count++] = (ev_version){cut->number,  cut->epoch,         .name = cut->name,
                                         cut->catalog, cut->tallies.items, cut->tallies.count};
    for (size_t i = 0; i < count; i++) {
        ev_version version = versions[i];
        if (errand && version.number == errand->version) version.name = errand->name;
        if (moved || i == store->head.version_count) {
            version.tail_segment = tail ? tail->number : 0;
            version.tail_bytes = tail ? tail->bytes : 0;
        }
        /* Only a new version or a release lets an old one go. */
        bool may_go = cut || (errand && version.number == errand->version);
        if (version.name[0] || count - i <= store->options.keep || !may_go)
            versions[kept++] = version;
    }
    return kept;
}

static ev_status draft_head(const ev_store *store, const ev_cut *cut, const ev_errand *errand,
                            bool moved, ev_head *head)
{
    const ev_log *log = &store->log;
    ev_head draft = store->head;
    ev_extent *extents = calloc(log->segments.count + 1, sizeof *extents);
    draft.versions = calloc(draft.version_count + 1, sizeof *draft.versions);
    ev_status status = extents && draft.versions ? EV_OK : ev_out_of_memory();
    if (status == EV_OK) {
        for (size_t i = 0; i < log->segments.count; i++) {
            const ev_segment *segment = log->segments.items[i];
            extents[i] = (ev_extent){segment->number, segment->bytes, segment->epoch_limit};
        }
        draft.extents = extents;
        draft.extent_count = log->segments.count;
        draft.version_count = choose_versions(store, cut, errand, moved, draft.versions);
        draft.next_segment = log->next_segment;
        draft.next_block = log->next_block;
        draft.next_space = store->next_space;
        draft.needed_bytes = log->needed_bytes;
        status = ev_head_encode(&draft, head);
    }
    free(extents);
    free(draft.versions);
    return status;
}

/* The log goes first: a head must never reach the media ahead of the bytes that it names. */
static ev_status make_durable(ev_store *store, uint64_t chunks, const ev_head *head)
{
    const ev_device *device = store->log.device;
    EV_TRY(ev_writer_wait(&store->log.writer, chunks));
    EV_TRY(device->sync(device->context));
    return ev_head_write(store->path, head);
}

ev_status ev_commit(ev_store *store, const ev_cut *cut, const ev_errand *errand, bool moved)
{
    ev_log *log = &store->log;
    ev_head head;
    EV_TRY(ev_failure_raise(&log->failure));
    EV_TRY(ev_log_settle(log));
    ev_log_submit(log);
    EV_TRY(draft_head(store, cut, errand, moved, &head));
    ev_status status = ev_pin_versions(log, &head);
    if (status == EV_OK) {
        uint64_t chunks = log->writer.submitted;
        ev_lock_give(&store->lock);
        status = make_durable(store, chunks, &head);
        ev_lock_take(&store->lock);
    }
    if (status == EV_OK) {
        /* An old version goes only now that its successor is durable. */
        ev_head old = store->head;
        store->head = head;
        head = old;
        ev_unpin_versions(log, &head);
        log->written_bytes += 2 * store->head.encoded_bytes;
    }
    ev_head_free(&head);
    return status;
}
