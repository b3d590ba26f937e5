/* The kernels of kernels.h for one type: REAL, with BITS as the unsigned integer of its size. */
#include <math.h>

#include "kernels.h"

#define EACH(i, count) _Pragma("GCC ivdep") for (size_t i = 0; i < (count); i++)

#include "optimizers.inc"

/* Magnitudes order as their bits do, with NaN above infinity, and integers compare faster. */
EV_INLINE BITS largest_bits(const REAL *values, size_t count, BITS largest)
{
    EACH (i, count) {
        BITS bits;
        memcpy(&bits, &values[i], sizeof bits);
        bits &= (BITS)-1 >> 1;
        largest = EV_MAX(largest, bits);
    }
    return largest;
}

EV_INLINE double magnitude(BITS bits)
{
    REAL value;
    memcpy(&value, &bits, sizeof value);
    return isfinite(value) ? value : INFINITY;
}

EV_VECTORIZED static double largest(const void *reals, size_t count)
{
    return magnitude(largest_bits(reals, count, 0));
}

EV_INLINE REAL weight_at(const ev_batch *batch, int64_t position)
{
    return batch->weights ? ((const REAL *)batch->weights)[position] : 1;
}

/* What a bag's sum is divided by. */
EV_INLINE REAL divisor_of(const ev_batch *batch, size_t bag)
{
    if (batch->combiner == EV_SUM) return 1;
    REAL total = 0;
    for (int64_t i = batch->offsets[bag]; i < batch->offsets[bag + 1]; i++) {
        REAL weight = ev_is_padding(batch, batch->ids[i]) ? 0 : weight_at(batch, i);
        total += batch->combiner == EV_MEAN ? weight : weight * weight;
    }
    return batch->combiner == EV_MEAN ? total : SQRT(total);
}

static void scale_bags(const ev_batch *batch, void *scales)
{
    for (size_t bag = 0; bag < (size_t)batch->bags; bag++) {
        REAL divisor = divisor_of(batch, bag);
        for (int64_t i = batch->offsets[bag]; i < batch->offsets[bag + 1]; i++)
            ((REAL *)scales)[i] = divisor != 0 ? weight_at(batch, i) / divisor : 0;
    }
}

EV_VECTORIZED static void pool(const ev_batch *batch, const void *const *rows, size_t start,
                               size_t count, size_t *bag, size_t bag_end, uint32_t dim, void *out)
{
    const size_t ahead = ev_rows_ahead(dim * sizeof(REAL));
    for (size_t at = start, end = start + count; *bag < bag_end; ++*bag) {
        REAL *restrict sum = (REAL *)out + *bag * dim;
        size_t bag_start = (size_t)batch->offsets[*bag],
               bag_stop = (size_t)batch->offsets[*bag + 1];
        if (at == bag_start)
            EACH (i, dim) sum[i] = 0;
        for (; at < EV_MIN(end, bag_stop); at++) {
            if (at + ahead < end) ev_prefetch_bytes(rows[at + ahead - start], dim * sizeof(REAL));
            if (ev_is_padding(batch, batch->ids[at])) continue;
            const REAL *row = rows[at - start], weight = weight_at(batch, (int64_t)at);
            EACH (i, dim) sum[i] += weight * row[i];
        }
        if (at < bag_stop) return;
        REAL divisor = divisor_of(batch, *bag);
        if (divisor == 0)
            EACH (i, dim) sum[i] = 0;
        else if (divisor != 1)
            EACH (i, dim) sum[i] /= divisor;
    }
}

EV_INLINE double sum_rows(ev_groups *groups, const ev_gradients *gradients, bool all_need_rows,
                          REAL *sums, size_t dim)
{
    const REAL *grads = gradients->update->grads, *scales = gradients->scales;
    const uint32_t *bag_of = gradients->bag_of, *positions = groups->positions;
    const uint32_t *sizes = groups->sizes, *group_of = groups->group_of;
    const void **targets = groups->grads;
#define GRADIENT(position) (grads + (bag_of ? bag_of[position] : (position)) * dim)

    REAL *next = sums;
    for (size_t group = 0; group < groups->count; group++) {
        bool needs_row = all_need_rows | (sizes[group] > 1);
        const REAL *lone = GRADIENT(groups->last_positions[group]);
        targets[group] = needs_row ? next : lone;
        next += needs_row ? dim : 0;
    }
    const size_t ahead = ev_rows_ahead(dim * sizeof(REAL));
    BITS largest = 0;
    for (size_t k = 0, count = groups->position_count; k < count; k++) {
        ev_prefetch_bytes(GRADIENT(positions[EV_MIN(k + ahead, count - 1)]), dim * sizeof(REAL));
        const REAL *gradient = GRADIENT(positions[k]);
        REAL *sum = (REAL *)targets[group_of[k]];
        if (sum == gradient) largest = largest_bits(gradient, dim, largest);
        else if (scales)
            EACH (i, dim) sum[i] += scales[positions[k]] * gradient[i];
        else
            EACH (i, dim) sum[i] += gradient[i];
    }
    for (size_t group = 0; gradients->average && group < groups->count; group++) {
        REAL *sum = (REAL *)targets[group], count = (REAL)groups->counts[group];
        if (count > 1)
            EACH (i, dim) sum[i] /= count;
    }
    return magnitude(largest_bits(sums, (size_t)(next - sums), largest));
}

/* Give the compiler the commonest widths as constants. */
#define WITH_DIM(dim, function, ...)           \
    ((dim) == 16   ? function(__VA_ARGS__, 16) \
     : (dim) == 64 ? function(__VA_ARGS__, 64) \
                   : function(__VA_ARGS__, (dim)))

EV_VECTORIZED static double sum(ev_groups *groups, const ev_gradients *gradients,
                                bool all_need_rows, void *sums)
{
    return WITH_DIM(gradients->dim, sum_rows, groups, gradients, all_need_rows, sums);
}

EV_VECTORIZED static void initialize(const ev_layout *layout, int64_t id, void *stored)
{
    REAL wide[EV_DIM_MAX], *restrict weights = ev_is_narrow(layout) ? wide : stored;
    const double *restrict knots = layout->knots;
    const double intervals = (double)(layout->knot_count - 1) / (1 << 24);
    const double low = knots[0], range = knots[1] - knots[0];
    const size_t dim = layout->dim;
    uint64_t key = ev_random_key(layout->seed, id);
    if (layout->knot_count == 2)
        EACH (i, dim) {
            weights[i] = (REAL)(low + (int32_t)(ev_random(key, i) >> 40) * intervals * range);
        }
    else
        EACH (i, dim) {
            double x = (int32_t)(ev_random(key, i) >> 40) * intervals;
            int32_t k = (int32_t)x;
            weights[i] = (REAL)(knots[k] + (x - k) * (knots[k + 1] - knots[k]));
        }
    if (ev_is_narrow(layout)) ev_narrow(layout->dtype, (const float *)weights, stored, dim);
}

EV_INLINE double update_rows(const ev_step *step, const ev_groups *groups, uint8_t *const *records,
                             bool dry, size_t *failed, size_t dim)
{
    const ev_layout *layout = step->layout;
    const rule r = rule_of(step);
    const int formula = step->formula->number;
    const bool is_narrow = sizeof(REAL) == 4 && ev_is_narrow(layout);
    const size_t slots_at = ev_weight_bytes(layout), slot_values = ev_slot_values(layout);
    const size_t count = groups->count, record_bytes = layout->record_bytes;
    REAL copy[EV_DIM_MAX * (1 + EV_SLOTS_MAX)] __attribute__((aligned(64)));
    const size_t lead = ev_rows_ahead(record_bytes);
    BITS largest = 0;
    for (size_t group = 0; group < count; group++) {
        size_t ahead = EV_MIN(group + lead, count - 1);
        if (records[ahead]) ev_prefetch_bytes(records[ahead], record_bytes);
        ev_prefetch_bytes(groups->grads[ahead], dim * sizeof(REAL));
        uint8_t *record = records[group];
        if (!record) continue;

        REAL *w = (REAL *)record, *s = (REAL *)(record + slots_at);
        if (is_narrow) ev_widen(layout->dtype, record, (float *)(w = copy), dim);
        else if (dry) w = memcpy(copy, w, dim * sizeof *w);
        if (dry) s = memcpy(copy + dim, s, slot_values * sizeof *s);
        if (r.weight_decay != 0)
            EACH (i, dim) w[i] -= w[i] * r.weight_decay * r.rate;
        switch (formula) {
#define APPLY(name, is_bounded) \
    case NUMBER_##name: name(r, w, s, groups->grads[group], dim); break;
            FORMULAS(APPLY)
        }
        BITS heaviest = largest_bits(w, dim, 0);
        largest = largest_bits(s, slot_values, EV_MAX(largest, heaviest));
        if (dry &&
            (isinf(magnitude(largest)) || magnitude(heaviest) > ev_weight_max(layout->dtype))) {
            *failed = group;
            return INFINITY;
        }
        if (layout->has_counters && !dry)
            ev_count_push(step, groups, group, (ev_counters *)(record + record_bytes) - 1);
        if (is_narrow && !dry) {
            uint64_t key = ev_random_key(ev_random(layout->seed, step->t), groups->ids[group]);
            ev_narrow_randomly(layout->dtype, (const float *)w, record, dim, key);
        }
    }
    return magnitude(largest);
}

EV_VECTORIZED static double update(const ev_step *step, const ev_groups *groups,
                                   uint8_t *const *records, bool dry, size_t *failed)
{
    return WITH_DIM(step->layout->dim, update_rows, step, groups, records, dry, failed);
}

const ev_kernels KERNELS = {sizeof(REAL), formulas, largest,    scale_bags,
                            pool,         sum,      initialize, update};
