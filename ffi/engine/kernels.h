/* All arithmetic on rows. kernels.inc is compiled once for float and once for double, and each
 * function once for each vector width. None reorders a sum, so all give the same bits. */
#ifndef EV_KERNELS_H
#define EV_KERNELS_H

#include "group.h"

/* An optimizer's kernel in optimizers.inc. */
typedef struct {
    const char *name;
    int number;
    bool is_bounded; /* It cannot overflow within the limits that push.c checks. */
} ev_formula;

/* One push's optimizer. */
typedef struct {
    const ev_layout *layout;
    const ev_formula *formula;
    double learning_rate;
    uint64_t t;
    int64_t store_step;
    int32_t store_day;
} ev_step;

/* What a table with a life cycle keeps at the end of each record, at any alignment of 4. */
typedef struct __attribute__((packed, aligned(4), may_alias)) {
    int64_t last_step;
    int32_t last_day;
    uint32_t count;
    float show, click;
} ev_counters;

typedef struct {
    size_t real_bytes;
    const ev_formula *formulas; /* The last has no name. */
    /* The greatest magnitude; infinity if there is a NaN. */
    double (*largest)(const void *reals, size_t count);
    /* The factor by which each id's row enters its bag. */
    void (*scale_bags)(const ev_batch *batch, void *scales);
    /* Add `rows`, those of positions `start` on, to the bags from `*bag` on, and finish each bag
     * that ends by then and before `bag_end`. */
    void (*pool)(const ev_batch *batch, const void *const *rows, size_t start, size_t count,
                 size_t *bag, size_t bag_end, uint32_t dim, void *out);
    /* Point `groups->grads` at each group's sum, which uses the zeroed `sums` where it needs a
     * row. Returns the greatest magnitude. */
    double (*sum)(ev_groups *groups, const ev_gradients *gradients, bool all_need_rows, void *sums);
    /* The weights of an unseen id, as the table stores them. */
    void (*initialize)(const ev_layout *layout, int64_t id, void *weights);
    /* Update each record that is not NULL, or with `dry` only work out the result. Returns the
     * greatest magnitude; if that is infinity, `*failed` is the group that does not fit. */
    double (*update)(const ev_step *step, const ev_groups *groups, uint8_t *const *records,
                     bool dry, size_t *failed);
} ev_kernels;

extern const ev_kernels ev_float_kernels, ev_double_kernels;

EV_INLINE const ev_kernels *ev_kernels_for(bool is_double)
{
    return is_double ? &ev_double_kernels : &ev_float_kernels;
}

EV_INLINE const ev_kernels *ev_kernels_of(const ev_layout *layout)
{
    return ev_kernels_for(layout->dtype == EV_FLOAT64);
}

EV_INLINE bool ev_is_padding(const ev_batch *batch, int64_t id)
{
    return batch->offsets && batch->has_padding && id == batch->padding_id;
}

EV_INLINE bool ev_is_narrow(const ev_layout *layout)
{
    return layout->dtype == EV_FLOAT16 || layout->dtype == EV_BFLOAT16;
}

/* Where the slots begin. */
EV_INLINE size_t ev_weight_bytes(const ev_layout *layout)
{
    return ev_is_narrow(layout) ? ev_round_up(layout->dim * 2, 4)
                                : layout->dim * (layout->dtype == EV_FLOAT64 ? 8u : 4u);
}

EV_INLINE size_t ev_slot_values(const ev_layout *layout)
{
    size_t values = 0;
    for (uint32_t i = 0; i < layout->slot_count; i++) values += layout->slots[i].values;
    return values;
}

EV_INLINE void ev_count_push(const ev_step *step, const ev_groups *groups, size_t group,
                             ev_counters *counters)
{
    counters->last_step = step->store_step;
    counters->last_day = step->store_day;
    counters->count += counters->count != UINT32_MAX;
    counters->show += ev_group_shows(groups, group);
    counters->click += ev_group_clicks(groups, group);
}

/* The key of the random numbers of one id; number `n` of it is `ev_random(key, n)`. */
EV_INLINE uint64_t ev_random_key(uint64_t seed, int64_t id)
{
    return ev_mix((uint64_t)id ^ ev_mix(seed + EV_GOLDEN));
}

EV_INLINE uint64_t ev_random(uint64_t key, uint64_t n) { return ev_mix(key + (n + 1) * EV_GOLDEN); }

/* narrow.c: the two-byte row types, and what depends on a record's type. */

double ev_weight_max(ev_dtype dtype);
void ev_widen(ev_dtype dtype, const void *stored, float *weights, size_t count);
/* To the nearest value, ties to even. */
void ev_narrow(ev_dtype dtype, const float *weights, void *stored, size_t count);
/* Up or down at random, so that the expected result is exact. */
void ev_narrow_randomly(ev_dtype dtype, const float *weights, void *stored, size_t count,
                        uint64_t key);
/* The greatest magnitude in a record; infinity if it holds a NaN or a weight past `weight_max`. */
double ev_record_largest(const ev_layout *layout, const uint8_t *record, double weight_max);

#endif
