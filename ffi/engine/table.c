/* A table's layout and its port. */
#include "store.h"

static ev_status port_pull(void *table, const ev_batch *batch, void *rows)
{
    return ev_pull(table, batch, rows);
}

static ev_status port_push(void *table, const ev_batch *batch, const ev_update *update)
{
    return ev_push(table, batch, update);
}

ev_status ev_table_create(ev_store *store, ev_table **table)
{
    *table = malloc(sizeof **table);
    if (!*table) return ev_out_of_memory();
    **table = (ev_table){.store = store, .port = {*table, port_pull, port_push, ev_last_error}};
    return EV_OK;
}

void ev_table_free(ev_table *table)
{
    free(table->blank);
    free(table);
}

const ev_port *ev_table_port(ev_table *table) { return &table->port; }

static const ev_formula *formula_named(const char *name)
{
    for (const ev_formula *formula = ev_float_kernels.formulas; name && formula->name; formula++)
        if (strcmp(name, formula->name) == 0) return formula;
    return NULL;
}

/* Copy all that the layout points to into one allocation, after a blank record. */
static ev_status own_layout(ev_table *table)
{
    ev_layout *layout = &table->layout;
    size_t blank_bytes = ev_round_up(layout->record_bytes, 8);
    size_t knot_bytes = layout->knot_count * sizeof *layout->knots;
    table->blank = calloc(1, blank_bytes + knot_bytes + strlen(layout->name) + 1);
    if (!table->blank) return ev_out_of_memory();
    layout->name = strcpy((char *)table->blank + blank_bytes + knot_bytes, layout->name);
    layout->optimizer.formula = NULL;
    if (layout->dtype == EV_BYTES) return EV_OK;

    layout->knots = memcpy(table->blank + blank_bytes, layout->knots, knot_bytes);
    table->initial_largest = ev_double_kernels.largest(layout->knots, layout->knot_count);
    uint8_t *at = table->blank + ev_weight_bytes(layout);
    for (const ev_slot *slot = layout->slots; slot < layout->slots + layout->slot_count; slot++) {
        float single = (float)slot->initial;
        for (uint32_t i = 0; i < slot->values; i++)
            at = layout->dtype == EV_FLOAT64 ? mempcpy(at, &slot->initial, 8)
                                             : mempcpy(at, &single, 4);
        table->initial_largest = EV_MAX(table->initial_largest, slot->initial);
    }
    assert(at + layout->has_counters * sizeof(ev_counters) == table->blank + layout->record_bytes);
    return EV_OK;
}

static void count_table(const ev_table *table, int change)
{
    if (table->space) table->space->tables += (uint32_t)change;
    if (table->candidates) table->candidates->tables += (uint32_t)change;
}

static ev_status set_layout(ev_table *table, const ev_layout *layout)
{
    ev_store *store = table->store;
    ev_table next = {.store = store};
    if (layout) {
        next.layout = *layout;
        next.formula = formula_named(layout->optimizer.formula);
        EV_TRY(ev_space_open(store, layout->space, layout->record_bytes, &next.space));
        if (layout->candidate_space)
            EV_TRY(ev_space_open(store, layout->candidate_space, sizeof(ev_counters),
                                 &next.candidates));
        EV_TRY(own_layout(&next));
    }
    count_table(table, -1);
    count_table(&next, +1);
    free(table->blank);
    /* Native callers read `store` and `port` without the lock. */
    table->layout = next.layout;
    table->formula = next.formula;
    table->space = next.space;
    table->candidates = next.candidates;
    table->blank = next.blank;
    table->initial_largest = next.initial_largest;
    ev_spaces_prune(store, false);
    return EV_OK;
}

ev_status ev_table_set_layout(ev_table *table, const ev_layout *layout)
{
    EV_RETURN_LOCKED(table->store, EV_LOOK, set_layout(table, layout));
}

ev_status ev_table_ready(ev_table *table)
{
    if (!table->space) return ev_fail(EV_REFUSED, "the table is no longer in its store");
    EV_TRY(ev_failure_raise(&table->store->broken));
    EV_TRY(ev_space_index(table->store, table->space));
    return table->candidates ? ev_space_index(table->store, table->candidates) : EV_OK;
}

ev_status ev_table_blame(const ev_table *table, ev_status status)
{
    if (status != EV_INVALID) return status;
    return ev_fail(status, "table %s: %s", table->layout.name, ev_last_error());
}
