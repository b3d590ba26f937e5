/* Producing a pull's output from rows that lie anywhere: a copy for each id, or a sum for each bag.
 */
#ifndef EV_GATHER_H
#define EV_GATHER_H

#include "kernels.h"

#define EV_GATHER_RUN 512

typedef struct ev_gather ev_gather;
struct ev_gather {
    const ev_batch *batch;
    uint32_t dim;
    bool is_double;
    void *out;
    /* Point `rows` at the reals of `count` positions from `start`. `buffer` has room for them all,
     * for rows that have to be made. Threads call it at once. */
    ev_status (*resolve)(const ev_gather *gather, size_t start, size_t count, const void **rows,
                         uint8_t *buffer);
    size_t task_count;
};

ev_status ev_gather_run(ev_gather *gather, uint32_t threads);

#endif
