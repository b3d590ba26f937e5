/* Setting and deleting rows. */
#include <math.h>

#include "store.h"

typedef struct {
    ev_change change;
    const uint8_t *values;
    size_t value_bytes;
} assignment;

static const uint8_t *value_of(const assignment *self, const ev_part *part, size_t group)
{
    return self->values + part->groups.last_positions[group] * self->value_bytes;
}

/* Whether the slots that get a square root, and the counts, are free of negative numbers. */
static bool has_sound_signs(const ev_layout *layout, const uint8_t *record)
{
    const uint8_t *slot = record + ev_weight_bytes(layout);
    bool is_double = layout->dtype == EV_FLOAT64, sound = true;
    for (const ev_slot *s = layout->slots; s < layout->slots + layout->slot_count; s++) {
        size_t count = s->is_signed ? 0 : s->values;
        if (is_double)
            for (size_t i = 0; i < count; i++) sound &= ((const double *)slot)[i] >= 0;
        else
            for (size_t i = 0; i < count; i++) sound &= ((const float *)slot)[i] >= 0;
        slot += s->values * (is_double ? 8u : 4u);
    }
    const ev_counters *counters = (const ev_counters *)slot;
    return sound && (!layout->has_counters || (counters->show >= 0 && counters->click >= 0 &&
                                               isfinite(counters->show + counters->click)));
}

static ev_status check_values(const ev_change *change, ev_part *part)
{
    const assignment *self = (const assignment *)change;
    const ev_layout *layout = &change->table->layout;
    bool whole = change->kind == EV_SET_RECORDS;
    for (size_t group = 0; layout->dtype != EV_BYTES && group < part->groups.count; group++) {
        size_t ahead = EV_MIN(group + 8, part->groups.count - 1);
        ev_prefetch_bytes(value_of(self, part, ahead), self->value_bytes);
        const uint8_t *value = value_of(self, part, group);
        double largest = whole ? ev_record_largest(layout, value, INFINITY)
                               : ev_kernels_of(layout)->largest(value, layout->dim);
        if (whole ? isinf(largest) : largest > ev_weight_max(layout->dtype))
            return ev_fail(EV_INVALID,
                           "the row of id %" PRId64 " holds NaN, infinity or a value "
                           "too large for its dtype",
                           part->groups.ids[group]);
        if (whole && !has_sound_signs(layout, value))
            return ev_fail(EV_INVALID,
                           "the record of id %" PRId64 " holds a negative accumulator, "
                           "or a bad show or click",
                           part->groups.ids[group]);
        part->largest = EV_MAX(part->largest, largest);
    }
    return EV_OK;
}

static void store_values(const ev_change *change, ev_part *part)
{
    const assignment *self = (const assignment *)change;
    const ev_layout *layout = &change->table->layout;
    bool narrows = change->kind == EV_SET_WEIGHTS && ev_is_narrow(layout);
    for (size_t group = 0; group < part->groups.count; group++) {
        size_t ahead = EV_MIN(group + 8, part->groups.count - 1);
        ev_prefetch_bytes(part->rows.records[ahead], self->value_bytes);
        const void *value = value_of(self, part, group);
        if (narrows) ev_narrow(layout->dtype, value, part->rows.records[group], layout->dim);
        else memcpy(part->rows.records[group], value, self->value_bytes);
    }
}

static ev_status assign(ev_table *table, const ev_batch *batch, const void *values, bool whole,
                        bool check_only)
{
    const ev_layout *layout = &table->layout;
    assert(whole || layout->dtype != EV_BYTES);
    EV_TRY(ev_check_batch(batch, layout->vocabulary_size, false));
    assignment assignment = {
        .change = {table, batch, whole ? EV_SET_RECORDS : EV_SET_WEIGHTS, check_only, check_values,
                   .apply = store_values},
        .values = values,
        .value_bytes =
            whole ? layout->record_bytes : layout->dim * ev_kernels_of(layout)->real_bytes,
    };
    return ev_change_run(&assignment.change);
}

ev_status ev_assign(ev_table *table, const int64_t *ids, int64_t count, const void *values,
                    bool whole, bool check_only)
{
    ev_batch batch = {.ids = ids, .count = count};
    EV_RETURN_FROM_TABLE(table, EV_WRITE, assign(table, &batch, values, whole, check_only));
}

/* A checkpoint in flight must still get the rows that are about to go. */
static ev_status write_out_frozen(ev_cache *cache, const ev_space *space, const ev_batch *batch)
{
    for (int64_t i = 0; space && cache->is_checkpointing && i < batch->count; i++) {
        const uint64_t *place = ev_index_entry(&space->index, batch->ids[i]);
        if (place && *place & EV_CACHED &&
            ev_cache_is_frozen(cache, *ev_cache_state(cache, *place)))
            EV_TRY(ev_cache_write_out(cache, *place));
    }
    return EV_OK;
}

static void erase(ev_cache *cache, ev_space *space, const ev_batch *batch)
{
    for (int64_t i = 0; space && i < batch->count; i++) {
        ev_index_prefetch(&space->index, batch->ids[EV_MIN(i + 16, batch->count - 1)]);
        ev_cache_erase(cache, space, batch->ids[i]);
    }
}

static ev_status delete(ev_table *table, const ev_batch *batch)
{
    ev_store *store = table->store;
    EV_TRY(ev_check_batch(batch, table->layout.vocabulary_size, false));
    EV_TRY(write_out_frozen(&store->cache, table->space, batch));
    EV_TRY(write_out_frozen(&store->cache, table->candidates, batch));
    EV_TRY(EV_RESERVE(store->log.retirements, (size_t)batch->count * (table->candidates ? 2 : 1)));
    erase(&store->cache, table->space, batch);
    erase(&store->cache, table->candidates, batch);
    store->state.writes++;
    ev_log_settle_if_due(&store->log); /* As after any change, a failure is the next call's. */
    return EV_OK;
}

ev_status ev_delete(ev_table *table, const int64_t *ids, int64_t count)
{
    ev_batch batch = {.ids = ids, .count = count};
    EV_RETURN_FROM_TABLE(table, EV_WRITE, delete(table, &batch));
}
