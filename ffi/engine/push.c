/* A push: sum the gradients of each id, and apply the optimizer in the cache. */
#include <math.h>

#include "store.h"

typedef struct {
    ev_change change;
    ev_gradients gradients;
    ev_step step;
    bool is_tame; /* The settings and the stored values are; the gradients may yet not be. */
} push;

/* Within these bounds no formula's result, nor any value on the way to it, can pass 1e33, so a push
 * needs no dry run. The worst is Adam's: 1e15 of momentum * 1e7 of corrected rate / 1e-10. */
#define TAME_GRADIENT 1e7
#define TAME_STATE 1e15
#define TAME_RATE 1e3
#define TAME_EPSILON 1e-10
#define TAME_DECAY 0.9999

static bool is_tame(const ev_table *table, double rate)
{
    const ev_optimizer *o = &table->layout.optimizer;
    return table->layout.dtype != EV_FLOAT16 && table->formula->is_bounded &&
           EV_MAX(table->space->largest, table->initial_largest) <= TAME_STATE &&
           rate <= TAME_RATE && o->weight_decay <= TAME_RATE && o->epsilon <= 1 &&
           (o->epsilon >= TAME_EPSILON || strcmp(table->formula->name, "sgd") == 0) &&
           EV_MAX(o->rho, EV_MAX(o->beta_1, o->beta_2)) <= TAME_DECAY;
}

static ev_status sum_part(const ev_change *change, ev_part *part)
{
    return ev_groups_sum(&part->groups, &((const push *)change)->gradients);
}

static ev_status dry_run(const ev_change *change, ev_part *part)
{
    const push *self = (const push *)change;
    size_t failed;
    if (self->is_tame && part->groups.largest <= TAME_GRADIENT) return EV_OK;
    if (!isinf(ev_kernels_of(self->step.layout)
                   ->update(&self->step, &part->groups, part->rows.records, true, &failed)))
        return EV_OK;
    return ev_fail(EV_INVALID,
                   "the push would leave id %" PRId64 " with NaN, infinity or a value "
                   "too large for its dtype",
                   part->groups.ids[failed]);
}

static void apply(const ev_change *change, ev_part *part)
{
    const push *self = (const push *)change;
    const ev_table *table = change->table;
    const ev_groups *groups = &part->groups;
    part->largest =
        ev_kernels_of(&table->layout)->update(&self->step, groups, part->rows.records, false, NULL);
    for (size_t c = 0; c < part->candidates.count; c++)
        ev_count_push(&self->step, groups, part->candidate_groups[c],
                      (ev_counters *)part->candidates.records[c]);
}

static ev_status push_batch(ev_table *table, const ev_batch *batch, const ev_update *update)
{
    const ev_layout *layout = &table->layout;
    bool is_double = layout->dtype == EV_FLOAT64;
    double rate =
        update->has_learning_rate ? update->learning_rate : layout->optimizer.learning_rate;
    if (!table->formula)
        return ev_fail(EV_INVALID, "it has no optimizer: pass optimizer=, or call set_optimizer");
    if (!(rate >= 0 && isfinite(rate)))
        return ev_fail(EV_INVALID, "learning_rate must be finite and not negative, not %g", rate);
    if ((update->shows || update->clicks) && !layout->has_counters)
        return ev_fail(EV_INVALID, "shows and clicks need a table with a lifecycle");
    EV_TRY(ev_check_batch(batch, layout->vocabulary_size, is_double));

    ev_store *store = table->store;
    push push = {
        .change = {table, batch, EV_UPDATE, update->check_only, sum_part, dry_run, apply},
        .gradients = {batch, update, layout->dim, is_double, layout->average_duplicates},
        .step = {layout, table->formula, rate, table->space->pushes + 1, store->step, store->day},
        .is_tame = is_tame(table, rate),
    };
    EV_TRY(ev_gradients_prepare(&push.gradients, &store->bag_scratch));
    EV_TRY(ev_change_run(&push.change));
    table->space->pushes += !update->check_only;
    store->state.pushed |= !update->check_only;
    return EV_OK;
}

ev_status ev_push(ev_table *table, const ev_batch *batch, const ev_update *update)
{
    EV_RETURN_FROM_TABLE(table, EV_WRITE, push_batch(table, batch, update));
}
