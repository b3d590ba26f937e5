/* Reading rows. A row that is not cached is read where it lies in the log, so a pull never evicts.
 */
#include "gather.h"
#include "store.h"

typedef struct {
    ev_gather gather;
    const ev_table *table;
} pull;

/* Point at the record of each id, or at NULL. Returns through `misses` how many were in the log. */
static ev_status locate(const ev_table *table, const int64_t *ids, size_t count,
                        const void **records, size_t *misses)
{
    const ev_cache *cache = &table->store->cache;
    const ev_space *space = table->space;
    uint64_t places[EV_GATHER_RUN];
    uint32_t logged[EV_GATHER_RUN];
    size_t logged_count = 0;
    ev_index_find(&space->index, ids, count, places);
    for (size_t i = 0; i < count; i++) {
        if (__builtin_expect(places[i] & EV_CACHED, 1)) {
            records[i] = ev_cache_record(cache, space, places[i]);
            if (cache->has_evicted) ev_cache_warm(ev_cache_state(cache, places[i]));
        } else {
            records[i] = NULL;
            if (places[i]) logged[logged_count++] = (uint32_t)i;
        }
    }
    *misses = logged_count;
    return ev_fetch(table->store, ids, places, logged, logged_count, records);
}

static ev_status resolve(const ev_gather *gather, size_t start, size_t count, const void **rows,
                         uint8_t *buffer)
{
    const ev_table *table = ((const pull *)gather)->table;
    const ev_layout *layout = &table->layout;
    const ev_kernels *kernels = ev_kernels_of(layout);
    const int64_t *ids = gather->batch->ids + start;
    const bool is_narrow = ev_is_narrow(layout);
    const size_t row_bytes = layout->dim * kernels->real_bytes;
    size_t misses, unseen = 0;
    EV_TRY(locate(table, ids, count, rows, &misses));
    for (size_t i = 0; i < count; i++) {
        uint8_t *made = buffer + i * row_bytes;
        uint16_t narrow[EV_DIM_MAX];
        if (!rows[i]) {
            void *weights = is_narrow ? (void *)narrow : made;
            kernels->initialize(layout, ids[i], weights);
            rows[i] = weights;
            unseen++;
        }
        if (!is_narrow) continue;
        if (i + 16 < count && rows[i + 16]) ev_prefetch_bytes(rows[i + 16], row_bytes / 2);
        ev_widen(layout->dtype, rows[i], (float *)made, layout->dim);
        rows[i] = made;
    }
    table->space->hits += count - misses - unseen;
    if (misses) table->space->misses += misses;
    return EV_OK;
}

static ev_status pull_batch(ev_table *table, const ev_batch *batch, void *rows)
{
    ev_store *store = table->store;
    const ev_layout *layout = &table->layout;
    bool is_double = layout->dtype == EV_FLOAT64;
    assert(layout->dtype != EV_BYTES);
    EV_TRY(ev_check_batch(batch, layout->vocabulary_size, is_double));
    ev_read_ahead(store, table->space, batch->ids, (size_t)batch->count);

    uint64_t misses = table->space->misses;
    pull pull = {{batch, layout->dim, is_double, rows, .resolve = resolve}, table};
    EV_TRY(ev_gather_run(&pull.gather, store->options.threads));

    /* While the cache has room, it may as well keep what was read. The pull is good either way. */
    misses = table->space->misses - misses;
    ev_cache *cache = &store->cache;
    if (misses && !store->options.readonly && !cache->has_evicted &&
        cache->bytes + misses * ev_slot_bytes(table->space) <= cache->bytes_max)
        ev_load(table, batch->ids, (size_t)batch->count);
    return EV_OK;
}

ev_status ev_pull(ev_table *table, const ev_batch *batch, void *rows)
{
    EV_RETURN_FROM_TABLE(table, EV_READ, pull_batch(table, batch, rows));
}

ev_status ev_pull_ids(ev_table *table, const int64_t *ids, int64_t count, void *rows)
{
    return ev_pull(table, &(ev_batch){.ids = ids, .count = count}, rows);
}

static ev_status find(ev_table *table, const ev_batch *batch, bool *found, uint8_t *packed)
{
    const ev_space *space = table->space;
    size_t total = (size_t)batch->count;
    EV_TRY(ev_check_batch(batch, table->layout.vocabulary_size, false));
    if (packed) ev_read_ahead(table->store, space, batch->ids, total);

    for (size_t at = 0; at < total; at += EV_GATHER_RUN) {
        size_t count = EV_MIN(EV_GATHER_RUN, total - at), misses;
        const void *records[EV_GATHER_RUN];
        uint64_t places[EV_GATHER_RUN];
        if (packed) EV_TRY(locate(table, batch->ids + at, count, records, &misses));
        else ev_index_find(&space->index, batch->ids + at, count, places);
        for (size_t i = 0; i < count; i++) {
            found[at + i] = packed ? records[i] != NULL : places[i] != 0;
            if (packed && records[i]) packed = mempcpy(packed, records[i], space->record_bytes);
        }
    }
    return EV_OK;
}

ev_status ev_find(ev_table *table, const int64_t *ids, int64_t count, bool *found, uint8_t *records)
{
    ev_batch batch = {.ids = ids, .count = count};
    EV_RETURN_FROM_TABLE(table, EV_READ, find(table, &batch, found, records));
}
