/* Making memory show a version that is on the device. Opening a store and moving a reader are the
 * same work: read the blocks that are new, apply their retirements, and mend the indexes. */
#include <stdio.h>

#include "files.h"
#include "store.h"

/* A reader starts again when compaction removes a segment under it; each try keeps its progress. */
#define TRIES_MAX 1000

ev_status ev_list_versions(const ev_head *head, bool (*opens)(const ev_version *, const void *),
                           const void *context)
{
    char list[256] = "";
    size_t at = 0;
    for (uint64_t i = head->version_count; i-- && at < sizeof list - 32;)
        if (opens(&head->versions[i], context))
            at +=
                (size_t)sprintf(list + at, "%s%" PRIu64, at ? ", " : "", head->versions[i].number);
    return ev_fail(EV_CORRUPT, "%s; versions that still open: %s", ev_last_error(),
                   at ? list : "none");
}

static bool ends_before_damage(const ev_version *version, const void *context)
{
    const ev_store *store = context;
    return store->damage.status == EV_OK || version->tail_segment < store->damage_segment ||
           (version->tail_segment == store->damage_segment &&
            version->tail_bytes <= store->damage_offset);
}

static ev_status report_damage(const ev_store *store, const ev_head *head)
{
    ev_failure_raise(&store->damage);
    return ev_list_versions(head, ends_before_damage, store);
}

ev_status ev_whole_version(const ev_store *store, uint64_t number, const ev_version **version)
{
    *version = ev_head_find(&store->head, number);
    if (!*version) return ev_head_lacks(store->path, number);
    return ends_before_damage(*version, store) ? EV_OK : report_damage(store, &store->head);
}

static bool names_segment(const ev_head *head, uint64_t number)
{
    size_t low = 0, high = head->extent_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (head->extents[middle].number < number) low = middle + 1;
        else high = middle;
    }
    return low < head->extent_count && head->extents[low].number == number;
}

/* Read what `head` names, up to the first damage. */
static ev_status read_log(ev_store *store, const ev_head *head)
{
    ev_log *log = &store->log;
    if (store->head.encoded && memcmp(store->head.id, head->id, sizeof head->id) != 0)
        return ev_fail(EV_REFUSED, "%s now holds another store", store->path);
    log->stamp = head->id[0];
    log->next_segment = head->next_segment;
    log->next_block = head->next_block;
    store->damage.status = EV_OK;
    for (const ev_extent *extent = head->extents; extent < head->extents + head->extent_count;
         extent++) {
        ev_status status =
            ev_log_read(log, extent, store->options.salvage ? &store->findings : NULL);
        if (status == EV_OK) continue;
        if (status != EV_CORRUPT) return status;
        const ev_segment *segment = ev_log_segment(log, extent->number);
        ev_failure_keep(&store->damage, status);
        store->damage_segment = extent->number;
        store->damage_offset = segment ? segment->bytes : 0;
        break;
    }
    return EV_OK;
}

/* Forget damage in segments that `newer` no longer names. Returns whether there was any. */
static bool excuse_damage(ev_store *store, const ev_head *newer)
{
    size_t kept = 0, count = store->findings.count;
    for (size_t i = 0; i < count; i++)
        if (names_segment(newer, store->findings.items[i].segment))
            store->findings.items[kept++] = store->findings.items[i];
    store->findings.count = kept;
    return kept < count || (store->damage.status && !names_segment(newer, store->damage_segment));
}

static ev_status read_head_and_log(ev_store *store, ev_head *head)
{
    EV_TRY(ev_head_read(store->path, store->options.salvage, head));
    for (int tries = 0; tries < TRIES_MAX; tries++) {
        EV_TRY(read_log(store, head));
        if (store->damage.status == EV_OK && !store->findings.count) return EV_OK;
        ev_head newer;
        EV_TRY(ev_head_read(store->path, store->options.salvage, &newer));
        if (!excuse_damage(store, &newer)) {
            ev_head_free(&newer);
            return EV_OK;
        }
        ev_head_free(head);
        *head = newer;
    }
    return ev_fail(EV_IO, "%s changes faster than it can be read", store->path);
}

/* Take out of its index each record that the present version holds and `unless` does not. */
static void unindex_block(ev_store *store, const ev_block *block, uint64_t unless)
{
    uint16_t rows[EV_BLOCK_ROWS_MAX];
    size_t count = block->is_new ? 0 : ev_block_select(block, store->visible_epoch, unless, rows);
    ev_space *space = count ? ev_space_find(store, block->space) : NULL;
    for (size_t i = 0; space && i < count; i++) {
        ev_index_prefetch(&space->index, ev_block_id(block, rows[EV_MIN(i + 16, count - 1)]));
        ev_index_erase(&space->index, ev_block_id(block, rows[i]));
    }
}

static ev_status move_indexes(ev_store *store, const ev_head *head, uint64_t epoch)
{
    ev_log *log = &store->log;
    const ev_device *device = log->device;
    EV_EACH_BLOCK (log, block)
        unindex_block(store, block, names_segment(head, block->segment->number) ? epoch : 0);
    for (size_t i = log->segments.count; i--;) {
        uint64_t number = log->segments.items[i]->number;
        if (names_segment(head, number)) continue;
        ev_log_drop_segment(log, log->segments.items[i]);
        EV_TRY(device->remove(device->context, number));
    }
    EV_EACH_BLOCK (log, block) {
        EV_TRY(ev_space_index_block(store, block, epoch, block->is_new ? 0 : store->visible_epoch));
        block->is_new = false;
    }
    return EV_OK;
}

/* The head no longer says which entries of a compacted segment were lost in a crash. Those that
 * were not, and still matter, have been copied: so take nothing new from it. */
static void fence_compacted(ev_log *log, const ev_head *head, uint64_t applied)
{
    for (size_t i = 0; i < log->segments.count; i++) {
        ev_segment *segment = log->segments.items[i];
        if (!names_segment(head, segment->number))
            segment->epoch_limit = EV_MIN(segment->epoch_limit, applied);
    }
}

/* Show `version` (NULL: an empty store), and take over `head`. */
static ev_status adopt(ev_store *store, ev_head *head, const ev_version *version)
{
    ev_log *log = &store->log;
    uint64_t epoch = !store->options.readonly ? EV_NOW : version ? version->epoch : 0;
    /* The old head's pins hold what a reader shows until its indexes have moved. */
    EV_TRY(ev_pin_versions(log, head));
    fence_compacted(log, head, ev_head_epoch(&store->head));
    EV_TRY(ev_log_replay(log, ev_head_epoch(&store->head), ev_head_epoch(head)));
    EV_TRY(move_indexes(store, head, epoch));
    ev_unpin_versions(log, &store->head);
    ev_head_free(&store->head);
    store->head = *head;
    *head = (ev_head){0};

    store->visible_epoch = epoch;
    store->generation++;
    store->next_space = store->head.next_space;
    store->state.version = store->state.version_durable = version ? version->number : 0;
    EV_TRY(ev_spaces_restore(store, version ? version->tallies : NULL,
                             version ? version->tally_count : 0));
    EV_EACH_BLOCK (log, block) ev_log_review(log, block);
    return EV_OK;
}

/* Shut out for good whatever the last writer left uncommitted. */
static ev_status fence_past(ev_store *store, const ev_head *head)
{
    uint64_t epoch = ev_head_epoch(head);
    for (size_t i = 0; i < store->log.segments.count; i++) {
        ev_segment *segment = store->log.segments.items[i];
        segment->epoch_limit = EV_MIN(segment->epoch_limit, epoch);
    }
    store->cache.epochs[store->cache.tag] = epoch + 1;
    /* The last writer may have died between replacing the head and syncing the folder. Until that
     * is durable, the head before it may need what is deleted here. */
    EV_TRY(ev_sync_path(store->path));
    const ev_device *device = store->log.device;
    return device->keep_only(device->context, head->extents, head->extent_count);
}

static ev_status restore(ev_store *store, uint64_t number, ev_head *head)
{
    EV_TRY(read_head_and_log(store, head));
    const ev_version *version = ev_head_find(head, number);
    if (number && !version) return ev_head_lacks(store->path, number);
    bool is_spared = store->options.readonly && version && ends_before_damage(version, store);
    if (store->damage.status != EV_OK && !is_spared) return report_damage(store, head);
    if (!store->options.readonly) EV_TRY(fence_past(store, head));
    return ev_break(store, adopt(store, head, version));
}

ev_status ev_restore(ev_store *store, uint64_t version)
{
    ev_head head = {0};
    ev_status status = restore(store, version, &head);
    ev_head_free(&head);
    return status;
}

static ev_status refresh(ev_store *store, uint64_t version)
{
    if (!store->options.readonly || store->options.salvage)
        return ev_fail(EV_REFUSED, "only a store opened with readonly=True can be refreshed");
    return ev_restore(store, version);
}

ev_status ev_refresh(ev_store *store, uint64_t version)
{
    EV_RETURN_LOCKED(store, EV_READ, refresh(store, version));
}
