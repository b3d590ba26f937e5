/* Reading records from the log: checked always, and in batches when they are not in memory. */
#include "store.h"

#define RUN 256
/* A lone fault costs as much as a hundred pieces of advice, so a rare cold row is worth it. */
#define COLD_CALLS 8
#define SAMPLES_MAX 32

typedef struct {
    const ev_block *block;
    uint32_t row;
} spot;

static bool lacks_record(const ev_version *version, const void *context)
{
    const spot *damaged = context;
    return !ev_block_holds(damaged->block, damaged->row, version->epoch);
}

ev_status ev_damaged_record(const ev_store *store, const ev_block *block, uint32_t row)
{
    ev_fail(EV_CORRUPT, "%s is damaged: the record of id %" PRId64 " fails its checksum",
            ev_log_file(&store->log, block->segment->number), ev_block_id(block, row));
    return ev_list_versions(&store->head, lacks_record, &(spot){block, row});
}

static spot spot_of(const ev_store *store, uint64_t address)
{
    return (spot){ev_log_block(&store->log, address), ev_address_row(address)};
}

ev_status ev_fetch(const ev_store *store, const int64_t *ids, const uint64_t *addresses,
                   const uint32_t *which, size_t count, const void **records)
{
    for (; count; which += EV_MIN(count, EV_BLOCK_RUN), count -= EV_MIN(count, EV_BLOCK_RUN)) {
        size_t run = EV_MIN(count, EV_BLOCK_RUN);
        uint64_t wanted[EV_BLOCK_RUN];
        ev_block *blocks[EV_BLOCK_RUN];
        for (size_t k = 0; k < run; k++) wanted[k] = addresses[which[k]];
        ev_log_blocks(&store->log, wanted, run, blocks);
        /* One line of each row first: their page walks overlap, where a row's own lines would
         * all queue behind its walk. */
        for (size_t k = 0; k < run; k++) {
            uint32_t row = ev_address_row(wanted[k]);
            __builtin_prefetch(records[which[k]] = ev_block_record(blocks[k], row));
            __builtin_prefetch(blocks[k]->crcs + row * 4);
        }
        size_t bytes = blocks[0]->record_bytes, ahead = ev_rows_ahead(bytes);
        for (size_t k = 0; k < EV_MIN(run, ahead); k++) ev_prefetch_bytes(records[which[k]], bytes);
        for (size_t k = 0; k < run; k++) {
            if (k + ahead < run) ev_prefetch_bytes(records[which[k + ahead]], bytes);
            if (!ev_block_intact(blocks[k], ev_address_row(wanted[k]), ids[which[k]]))
                return ev_damaged_record(store, blocks[k], ev_address_row(wanted[k]));
        }
    }
    return EV_OK;
}

/* Where the records of up to RUN ids lie that are not cached. Returns how many those are. */
static size_t find_spots(const ev_store *store, const ev_space *space, const int64_t *ids,
                         size_t count, spot *spots)
{
    uint64_t places[RUN];
    size_t found = 0;
    ev_index_find(&space->index, ids, EV_MIN(count, RUN), places);
    for (size_t i = 0; i < EV_MIN(count, RUN); i++)
        if (places[i] && !(places[i] & EV_CACHED)) spots[found++] = spot_of(store, places[i]);
    return found;
}

typedef struct {
    const ev_store *store;
    const ev_space *space;
    const int64_t *ids;
    size_t count;
    bool crcs_are_cold;
} reading;

/* Whether a sample of the ids needs the device. */
static bool sample_is_cold(reading *reading)
{
    size_t wanted = EV_MIN(reading->count / 256 + 1, SAMPLES_MAX), looked = 0;
    size_t runs = (reading->count + RUN - 1) / RUN, stride = (runs / 4 + 1) * RUN;
    bool is_cold = false;
    for (size_t at = 0; at < reading->count && looked < wanted; at += stride) {
        spot spots[RUN];
        size_t found = find_spots(reading->store, reading->space, reading->ids + at,
                                  EV_MIN(reading->count - at, wanted * 16), spots);
        for (size_t i = 0; i < found && looked < wanted; i++, looked++) {
            if (ev_is_resident(ev_block_record(spots[i].block, spots[i].row))) continue;
            is_cold = true;
            reading->crcs_are_cold |= !ev_is_resident(spots[i].block->crcs + spots[i].row * 4);
        }
    }
    return is_cold;
}

static ev_status start_run(void *context, size_t run)
{
    const reading *reading = context;
    spot spots[RUN];
    size_t found = find_spots(reading->store, reading->space, reading->ids + run * RUN,
                              reading->count - run * RUN, spots);
    for (const spot *spot = spots; spot < spots + found; spot++) {
        ev_start_reading(ev_block_record(spot->block, spot->row), spot->block->record_bytes);
        if (reading->crcs_are_cold) ev_start_reading(spot->block->crcs + spot->row * 4, 4);
    }
    return EV_OK;
}

void ev_read_ahead(ev_store *store, const ev_space *space, const int64_t *ids, size_t count)
{
    if (count < 8 || space->cached_rows == space->rows) return;
    reading reading = {store, space, ids, count, false};
    if (sample_is_cold(&reading)) store->cold_calls = COLD_CALLS;
    if (!store->cold_calls) return;
    store->cold_calls--;
    ev_parallel(store->options.threads, (count + RUN - 1) / RUN, start_run, &reading);
}

ev_status ev_load(ev_table *table, const int64_t *ids, size_t count)
{
    ev_batch batch = {.ids = ids, .count = (int64_t)count};
    return ev_change_run(&(ev_change){.table = table, .batch = &batch, .kind = EV_LOAD_ONLY});
}

/* What a prefetch must wait for, and the ids that it then loads. */
typedef struct {
    EV_VECTOR(int64_t) ids;
    EV_VECTOR(const uint8_t *) records;
    size_t record_bytes;
} errand;

static ev_status list_misses(ev_table *table, const ev_batch *batch, errand *errand)
{
    const ev_space *space = table->space;
    reading reading = {table->store, space, batch->ids, (size_t)batch->count, false};
    EV_TRY(ev_check_batch(batch, 0, false));
    if (space->cached_rows == space->rows) return EV_OK;
    bool is_cold = sample_is_cold(&reading) || table->store->cold_calls;
    errand->record_bytes = space->record_bytes;

    for (size_t at = 0; at < reading.count; at += RUN) {
        uint64_t places[RUN];
        size_t count = EV_MIN(RUN, reading.count - at);
        EV_TRY(EV_RESERVE(errand->ids, count));
        EV_TRY(EV_RESERVE(errand->records, count));
        ev_index_find(&space->index, batch->ids + at, count, places);
        for (size_t i = 0; i < count; i++) {
            if (!places[i] || places[i] & EV_CACHED) continue;
            spot spot = spot_of(table->store, places[i]);
            EV_APPEND(errand->ids) = batch->ids[at + i];
            if (is_cold) EV_APPEND(errand->records) = ev_block_record(spot.block, spot.row);
        }
    }
    return EV_OK;
}

static ev_status begin_prefetch(ev_table *table, const ev_batch *batch, errand *errand)
{
    EV_RETURN_FROM_TABLE(table, EV_LOOK, list_misses(table, batch, errand));
}

static ev_status finish_prefetch(ev_table *table, const errand *errand)
{
    EV_RETURN_FROM_TABLE(table, EV_LOOK, ev_load(table, errand->ids.items, errand->ids.count));
}

ev_status ev_prefetch(ev_table *table, const int64_t *ids, int64_t count)
{
    errand errand = {0};
    ev_status status = begin_prefetch(table, &(ev_batch){.ids = ids, .count = count}, &errand);
    for (size_t i = 0; i < errand.records.count; i++)
        ev_start_reading(errand.records.items[i], errand.record_bytes);
    for (size_t i = 0; i < errand.records.count; i++)
        ev_finish_reading(errand.records.items[i], errand.record_bytes);
    if (status == EV_OK && errand.ids.count && !table->store->options.readonly)
        status = finish_prefetch(table, &errand);
    free(errand.ids.items);
    free(errand.records.items);
    return status;
}
