/* Scans, in the order of the log, so that a table larger than memory is read from end to end. */
#include "store.h"

static ev_status pin_for_scan(ev_store *store, uint64_t epoch)
{
    if (store->options.readonly) return EV_OK;
    EV_TRY(EV_RESERVE(store->scan_pins, 1));
    EV_TRY(ev_log_pin(&store->log, epoch));
    EV_APPEND(store->scan_pins) = epoch;
    return EV_OK;
}

static ev_status pin_version(ev_store *store, uint64_t number, uint64_t *epoch)
{
    const ev_version *version;
    EV_TRY(ev_whole_version(store, number, &version));
    *epoch = version->epoch;
    return pin_for_scan(store, *epoch);
}

/* End the epoch with all of one space in the log. Other spaces' dirty rows slip into the next
 * epoch, which is harmless, as this one never becomes a version. */
static ev_status pin_now(ev_store *store, const ev_space *space, uint64_t *epoch)
{
    ev_cache *cache = &store->cache;
    *epoch = store->visible_epoch;
    if (store->options.readonly) return EV_OK;
    if (space) EV_TRY(ev_cache_flush(cache, space));
    EV_TRY(pin_for_scan(store, ev_cache_epoch(cache)));
    *epoch = cache->epochs[cache->tag]++;
    return EV_OK;
}

static ev_status begin(ev_store *store, uint64_t version, uint64_t unless, ev_scan *scan)
{
    /* A record that moved from behind the cursor to the end of the log would be seen twice. */
    while (store->keeper.is_moving) ev_await_keeper(store, 0);
    if (store->is_closed) return ev_fail(EV_REFUSED, "%s is closed", store->path);
    ev_space *space = ev_space_find(store, scan->space);
    if (store->options.salvage && space) EV_TRY(ev_space_index(store, space));
    if (unless) EV_TRY(pin_version(store, unless, &scan->unless_epoch));
    EV_TRY(version ? pin_version(store, version, &scan->epoch)
                   : pin_now(store, space, &scan->epoch));
    scan->generation = store->generation;
    return EV_OK;
}

static ev_status begin_counted(ev_store *store, uint64_t version, uint64_t unless, ev_scan *scan)
{
    store->scans++;
    ev_status status = begin(store, version, unless, scan);
    if (status != EV_OK) ev_scan_end(store);
    return status;
}

ev_status ev_scan_begin(ev_store *store, uint64_t space, uint64_t record_bytes, uint64_t version,
                        uint64_t unless, ev_scan *scan)
{
    *scan = (ev_scan){.space = space, .record_bytes = record_bytes};
    EV_RETURN_LOCKED(store, EV_READ, begin_counted(store, version, unless, scan));
}

void ev_scan_end(ev_store *store)
{
    if (store->forks == ev_forks && --store->scans == 0) ev_signal_raise(&store->keeper.work);
}

/* Whether a salvaging store passes a record over: another has its id. */
static bool is_shadowed(const ev_store *store, const ev_scan *scan, const ev_block *block,
                        uint32_t row)
{
    const ev_space *space = ev_space_find(store, block->space);
    if (!space || scan->epoch != store->visible_epoch) return false;
    const uint64_t *place = ev_index_entry(&space->index, ev_block_id(block, row));
    return !place || *place != ev_address(block, row);
}

/* Copy records of one block, from `scan->row` on, until `*count` reaches `room`. */
static ev_status read_block(const ev_store *store, ev_scan *scan, const ev_block *block,
                            int64_t *ids, uint8_t *records, uint64_t *count, uint64_t room)
{
    uint16_t selected[EV_BLOCK_ROWS_MAX], *rows = selected;
    uint16_t *end = rows + ev_block_select(block, scan->epoch, scan->unless_epoch, rows);
    while (rows < end && *rows < scan->row) rows++;
    if (!scan->row) ev_block_start_reading(block, rows, (size_t)(end - rows));
    for (; rows < end && *count < room; rows++) {
        int64_t id = ev_block_id(block, *rows);
        if (rows + 4 < end) ev_prefetch_bytes(ev_block_record(block, rows[4]), block->record_bytes);
        bool intact =
            block->record_bytes == scan->record_bytes && ev_block_intact(block, *rows, id);
        if (store->options.salvage && (!intact || is_shadowed(store, scan, block, *rows))) continue;
        if (!intact) return ev_damaged_record(store, block, *rows);
        memcpy(records + *count * scan->record_bytes, ev_block_record(block, *rows),
               scan->record_bytes);
        ids[(*count)++] = id;
    }
    scan->row = rows < end ? *rows : 0;
    scan->block += rows == end;
    return EV_OK;
}

static ev_status next(ev_store *store, ev_scan *scan, int64_t *ids, uint8_t *records,
                      uint64_t *count)
{
    const ev_log *log = &store->log;
    uint64_t room = *count;
    *count = 0;
    if (scan->generation != store->generation)
        return ev_fail(EV_REFUSED, "the store was refreshed in the middle of a scan");
    while (*count < room && scan->segment < log->segments.count) {
        const ev_segment *segment = log->segments.items[scan->segment];
        if (scan->block >= segment->blocks.count) {
            scan->segment++;
            scan->block = 0;
            continue;
        }
        const ev_block *block = segment->blocks.items[scan->block];
        if (block->space != scan->space || block->is_new) scan->block++;
        else EV_TRY(read_block(store, scan, block, ids, records, count, room));
    }
    return EV_OK;
}

ev_status ev_scan_next(ev_store *store, ev_scan *scan, int64_t *ids, uint8_t *records,
                       uint64_t *count)
{
    EV_RETURN_LOCKED(store, EV_READ, next(store, scan, ids, records, count));
}
