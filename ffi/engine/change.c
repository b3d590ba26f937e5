#include "store.h"

#define RUN 256

static ev_status find(const ev_cache *cache, ev_working_set *set, ev_space *space,
                      const int64_t *ids, size_t count)
{
    ev_scratch *scratch = &set->scratch;
    EV_TRY(ev_scratch_reset(scratch, (count + 1) * 32));
    EV_CARVE(scratch, set->places, count);
    EV_CARVE(scratch, set->records, count);
    EV_CARVE(scratch, set->addresses, count);
    EV_CARVE(scratch, set->absent, count + 1);
    EV_CARVE(scratch, set->frozen, count + 1);
    set->space = space;
    set->ids = ids;
    set->count = count;
    ev_index_find(&space->index, ids, count, set->places);

    size_t absent = 0, frozen = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t place = set->places[i];
        if (place & EV_CACHED) {
            set->records[i] = ev_cache_record(cache, space, place);
            continue;
        }
        set->addresses[i] = place;
        set->places[i] = 0;
        set->records[i] = NULL;
        set->absent[absent++] = (uint32_t)i;
    }
    for (size_t i = 0; cache->is_checkpointing && i < count; i++) {
        set->frozen[frozen] = (uint32_t)i;
        frozen +=
            set->places[i] && ev_cache_is_frozen(cache, *ev_cache_state(cache, set->places[i]));
    }
    set->absent_count = absent;
    set->frozen_count = frozen;
    return EV_OK;
}

static ev_status reserve(ev_cache *cache, ev_working_set *set)
{
    for (size_t k = 0; k < set->frozen_count; k++) {
        uint32_t ahead = set->frozen[EV_MIN(k + 8, set->frozen_count - 1)];
        ev_prefetch_bytes(set->records[ahead], set->space->record_bytes);
        __builtin_prefetch(ev_cache_address(cache, set->places[ahead]));
        __builtin_prefetch(ev_cache_id(cache, set->places[ahead]));
        EV_TRY(ev_cache_write_out(cache, set->places[set->frozen[k]]));
    }
    for (; set->reserved < set->absent_count; set->reserved++) {
        uint32_t i = set->absent[set->reserved];
        EV_TRY(ev_cache_take(cache, set->space, &set->places[i]));
        set->records[i] = ev_cache_record(cache, set->space, set->places[i]);
    }
    return EV_OK;
}

static void create_record(const ev_change *change, const ev_space *space, int64_t id,
                          uint8_t *record)
{
    const ev_table *table = change->table;
    const ev_layout *layout = &table->layout;
    if (space == table->candidates) {
        memset(record, 0, sizeof(ev_counters));
    } else {
        memcpy(record, table->blank, layout->record_bytes);
        if (change->kind == EV_UPDATE) ev_kernels_of(layout)->initialize(layout, id, record);
    }
    if (layout->has_counters) {
        ev_counters_of(space, record)->last_step = table->store->step;
        ev_counters_of(space, record)->last_day = table->store->day;
    }
}

static ev_status load(const ev_change *change, ev_working_set *set)
{
    const ev_store *store = change->table->store;
    const void **sources = (const void **)set->records;
    for (size_t at = 0; at < set->absent_count; at += RUN) {
        uint32_t logged[RUN];
        size_t count = 0;
        for (size_t k = at; k < EV_MIN(at + RUN, set->absent_count); k++) {
            uint32_t i = set->absent[k];
            *ev_cache_id(&store->cache, set->places[i]) = set->ids[i];
            *ev_cache_address(&store->cache, set->places[i]) = set->addresses[i];
            if (change->kind == EV_SET_RECORDS) continue;
            if (set->addresses[i]) logged[count++] = i;
            else create_record(change, set->space, set->ids[i], set->records[i]);
        }
        EV_TRY(ev_fetch(store, set->ids, set->addresses, logged, count, sources));
        for (size_t k = 0; k < count; k++) {
            uint32_t i = logged[k];
            uint8_t *slot = ev_cache_record(&store->cache, set->space, set->places[i]);
            set->records[i] = memcpy(slot, sources[i], set->space->record_bytes);
        }
    }
    return EV_OK;
}

static ev_status insert(ev_working_set *set)
{
    ev_space *space = set->space;
    for (; set->inserted < set->absent_count; set->inserted++) {
        uint32_t i = set->absent[set->inserted];
        uint32_t ahead = set->absent[EV_MIN(set->inserted + 16, set->absent_count - 1)];
        if (!set->addresses[ahead]) ev_index_prefetch(&space->index, set->ids[ahead]);
        if (set->addresses[i]) continue;
        EV_TRY(ev_index_set(&space->index, set->ids[i], set->places[i]));
        space->rows++;
    }
    return EV_OK;
}

static void abandon(ev_cache *cache, ev_working_set *set)
{
    while (set->reserved) {
        uint32_t i = set->absent[--set->reserved];
        if (set->reserved < set->inserted && !set->addresses[i]) {
            ev_index_erase(&set->space->index, set->ids[i]);
            set->space->rows--;
        }
        ev_cache_give(cache, set->places[i]);
    }
}

static void publish(ev_cache *cache, ev_working_set *set, bool changed)
{
    const uint64_t *places = set->places;
    for (size_t i = 0, count = changed ? set->count : 0; i < count; i++) {
        uint64_t ahead = places[EV_MIN(i + 32, count - 1)];
        if (ahead) __builtin_prefetch(ev_cache_state(cache, ahead), 1);
        if (places[i])
            ev_cache_dirty(cache, places[i], ev_heated(*ev_cache_state(cache, places[i])));
    }
    for (size_t k = 0; k < set->absent_count; k++) /* They enter cold. */
        *ev_cache_state(cache, places[set->absent[k]]) &= (uint8_t)~EV_HEAT;
}

/* Point the index at the slots that were loaded from the log. */
static void redirect(ev_working_set *set)
{
    for (size_t k = 0; k < set->absent_count;) {
        int64_t ids[RUN];
        uint64_t places[RUN], *entries[RUN];
        size_t count = 0;
        for (; k < set->absent_count && count < RUN; k++) {
            uint32_t i = set->absent[k];
            ids[count] = set->ids[i];
            places[count] = set->places[i];
            count += set->addresses[i] != 0;
        }
        ev_index_entries(&set->space->index, ids, count, entries);
        for (size_t i = 0; i < count; i++) *entries[i] = places[i];
    }
}

/* Count the part's new ids in the table's candidates, and leave out those not yet admitted. */
static ev_status admit(const ev_change *change, ev_part *part)
{
    ev_table *table = change->table;
    ev_working_set *rows = &part->rows, *candidates = &part->candidates;
    int64_t *ids;
    size_t count = 0, kept = 0;
    EV_TRY(ev_scratch_reset(&part->candidate_scratch, rows->absent_count * 12));
    EV_CARVE(&part->candidate_scratch, ids, rows->absent_count);
    EV_CARVE(&part->candidate_scratch, part->candidate_groups, rows->absent_count);
    for (size_t k = 0; k < rows->absent_count; k++) {
        uint32_t i = rows->absent[k];
        if (rows->addresses[i]) continue;
        part->candidate_groups[count] = i;
        ids[count++] = rows->ids[i];
    }
    ev_read_ahead(table->store, table->candidates, ids, count);
    EV_TRY(find(&table->store->cache, candidates, table->candidates, ids, count));
    EV_TRY(reserve(&table->store->cache, candidates));
    EV_TRY(load(change, candidates));

    for (size_t k = 0, c = 0; k < rows->absent_count; k++) {
        uint32_t i = rows->absent[k];
        if (rows->addresses[i] || change->kind != EV_UPDATE ||
            ((ev_counters *)candidates->records[c++])->count >= table->layout.min_count - 1)
            rows->absent[kept++] = i;
    }
    rows->absent_count = kept;
    return EV_OK;
}

static ev_status find_part(void *context, size_t index)
{
    const ev_change *change = context;
    ev_store *store = change->table->store;
    ev_part *part = &store->parts[index];
    ev_working_set *rows = &part->rows;
    EV_TRY(ev_groups_find(&part->groups, change->batch, index, change->part_count));
    if (change->prepare) EV_TRY(change->prepare(change, part));
    EV_TRY(find(&store->cache, rows, change->table->space, part->groups.ids, part->groups.count));
    if (change->kind != EV_LOAD_ONLY) return EV_OK;

    size_t kept = rows->frozen_count = 0;
    for (size_t k = 0; k < rows->absent_count; k++)
        if (rows->addresses[rows->absent[k]]) rows->absent[kept++] = rows->absent[k];
    rows->absent_count = kept;
    return EV_OK;
}

static ev_status load_part(void *context, size_t index)
{
    const ev_change *change = context;
    ev_part *part = &change->table->store->parts[index];
    EV_TRY(load(change, &part->rows));
    for (size_t c = 0; change->kind != EV_SET_RECORDS && c < part->candidates.count; c++) {
        uint8_t *record = part->rows.records[part->candidate_groups[c]];
        if (!record) continue;
        *ev_counters_of(part->rows.space, record) = *(ev_counters *)part->candidates.records[c];
    }
    return change->check ? change->check(change, part) : EV_OK;
}

static ev_status apply_part(void *context, size_t index)
{
    const ev_change *change = context;
    ev_store *store = change->table->store;
    ev_part *part = &store->parts[index];
    publish(&store->cache, &part->rows, change->apply);
    publish(&store->cache, &part->candidates, true);
    if (change->apply) change->apply(change, part);
    return EV_OK;
}

/* Steps 1 to 4. */
static ev_status stage(ev_change *change)
{
    ev_table *table = change->table;
    ev_store *store = table->store;
    ev_part *parts = store->parts, *end = parts + change->part_count;
    EV_TRY(ev_parallel(store->options.threads, change->part_count, find_part, change));

    size_t absent = 0, candidates = 0;
    for (ev_part *part = parts; part < end; part++) {
        if (table->candidates && change->kind != EV_LOAD_ONLY) EV_TRY(admit(change, part));
        EV_TRY(reserve(&store->cache, &part->rows));
        absent += part->rows.absent_count;
        candidates += part->candidates.count;
    }
    EV_TRY(ev_parallel(absent || change->check ? store->options.threads : 1, change->part_count,
                       load_part, change));
    for (ev_part *part = parts; part < end && !change->check_only; part++) {
        EV_TRY(insert(&part->rows));
        EV_TRY(insert(&part->candidates));
    }
    return EV_RESERVE(store->log.retirements, candidates);
}

ev_status ev_change_run(ev_change *change)
{
    ev_table *table = change->table;
    ev_store *store = table->store;
    size_t count = (size_t)change->batch->count;
    change->part_count = ev_part_count(store->options.threads, count, table->layout.record_bytes);
    ev_part *parts = store->parts, *end = parts + change->part_count;
    for (ev_part *part = parts; part < end; part++) {
        part->rows = (ev_working_set){.scratch = part->rows.scratch};
        part->candidates = (ev_working_set){.scratch = part->candidates.scratch};
        part->largest = 0;
    }
    if (change->kind == EV_UPDATE || change->kind == EV_SET_WEIGHTS)
        ev_read_ahead(store, table->space, change->batch->ids, count);

    ev_status status = stage(change);
    if (status != EV_OK || change->check_only) {
        for (ev_part *part = parts; part < end; part++) {
            abandon(&store->cache, &part->rows);
            abandon(&store->cache, &part->candidates);
        }
        return status;
    }
    ev_parallel(store->options.threads, change->part_count, apply_part, change);
    for (ev_part *part = parts; part < end; part++) {
        redirect(&part->rows);
        redirect(&part->candidates);
        table->space->largest = EV_MAX(table->space->largest, part->largest);
        for (size_t c = 0; c < part->candidates.count; c++)
            if (part->rows.records[part->candidate_groups[c]])
                ev_cache_erase(&store->cache, table->candidates, part->candidates.ids[c]);
    }
    store->state.writes += change->kind != EV_LOAD_ONLY;
    /* The change is made. A device that fails here fails the next call; memory may be back by then.
     */
    if (ev_cache_trim(&store->cache) == EV_OK) ev_log_settle_if_due(&store->log);
    return EV_OK;
}

void ev_part_free(ev_part *part)
{
    ev_groups_free(&part->groups);
    ev_scratch_free(&part->rows.scratch);
    ev_scratch_free(&part->candidates.scratch);
    ev_scratch_free(&part->candidate_scratch);
}
