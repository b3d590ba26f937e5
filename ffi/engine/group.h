/* Grouping a batch by id. Threads split the ids by hash, so each id's entries stay with one thread
 * and in input order: sums do not depend on the number of threads. */
#ifndef EV_GROUP_H
#define EV_GROUP_H

#include "allocation.h"

/* A push's gradients, as each position of the batch sees them. */
typedef struct {
    const ev_batch *batch;
    const ev_update *update;
    uint32_t dim;
    bool is_double, average;
    uint32_t *bag_of; /* NULL without bags. */
    void *scales;     /* NULL if all are 1. */
} ev_gradients;

typedef struct {
    ev_scratch position_scratch, group_scratch, sum_scratch;
    /* For each position that falls in this part. */
    size_t position_count;
    uint32_t *positions, *group_of;
    /* For each distinct id among them, in order of first appearance. */
    size_t count;
    int64_t *ids;
    uint32_t *sizes, *last_positions;
    /* The same, after `ev_groups_sum`. `shows` and `clicks` are NULL if the update's are. */
    const void **grads;
    uint32_t *counts;
    float *shows, *clicks;
    double largest; /* Of the summed gradients' magnitudes. */
} ev_groups;

/* Into how many parts to split a batch; 1 if it is not worth waking a thread. */
size_t ev_part_count(uint32_t threads, size_t ids, size_t row_bytes);
/* Group those ids of `batch`, other than padding, that fall in `part`. */
ev_status ev_groups_find(ev_groups *groups, const ev_batch *batch, size_t part, size_t parts);
/* Check the update, and fill in `bag_of` and `scales` from `scratch`. */
ev_status ev_gradients_prepare(ev_gradients *gradients, ev_scratch *scratch);
/* Refuses a sum that is not finite. */
ev_status ev_groups_sum(ev_groups *groups, const ev_gradients *gradients);
void ev_groups_free(ev_groups *groups);

EV_INLINE float ev_group_shows(const ev_groups *groups, size_t group)
{
    return groups->shows ? groups->shows[group] : (float)groups->counts[group];
}

EV_INLINE float ev_group_clicks(const ev_groups *groups, size_t group)
{
    return groups->clicks ? groups->clicks[group] : 0;
}

#endif
