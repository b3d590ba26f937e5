/* How a call changes rows so that, if it fails, nothing has changed.
 *
 *   1. find     in parallel   group the ids, `prepare`, and look them up
 *   2. reserve  alone         write out frozen rows; take slots for rows that are not cached
 *   3. load     in parallel   fill those slots, from the log or as new rows; then `check`
 *   4. insert   alone         enter the new ids in the index
 *   5. apply    in parallel   `apply`, which cannot fail; then point the index at the loaded slots
 *
 * Up to step 4, a failure is undone by giving the slots back. */
#ifndef EV_CHANGE_H
#define EV_CHANGE_H

#include "cache.h"
#include "kernels.h"

/* The rows of some distinct ids, in the cache. */
typedef struct {
    ev_scratch scratch;
    ev_space *space;
    const int64_t *ids;
    size_t count;
    uint64_t *places;          /* In the cache; 0 for an id that is left out. */
    uint8_t **records;         /* NULL for the same. */
    uint64_t *addresses;       /* Of absent ids: where they are in the log, or 0 if they are new. */
    uint32_t *absent, *frozen; /* Positions in `ids`. */
    size_t absent_count, frozen_count;
    size_t reserved, inserted; /* How far along `absent` steps 2 and 4 came. */
} ev_working_set;

/* One thread's share of a call. */
typedef struct {
    ev_groups groups;
    ev_working_set rows;
    ev_working_set candidates; /* Of the new ids, in a table with admission. */
    ev_scratch candidate_scratch;
    uint32_t *candidate_groups;
    double largest;
} __attribute__((aligned(128))) ev_part;

typedef enum {
    EV_LOAD_ONLY,   /* Cache the rows that exist. */
    EV_UPDATE,      /* A push: new ids wait for admission, then start from the initializer. */
    EV_SET_WEIGHTS, /* New rows need no weights. */
    EV_SET_RECORDS  /* Old records are not even read. */
} ev_change_kind;

typedef struct ev_change ev_change;
struct ev_change {
    ev_table *table;
    const ev_batch *batch;
    ev_change_kind kind;
    bool check_only;
    /* Each may be NULL. `prepare` and `apply` may raise `part->largest`. */
    ev_status (*prepare)(const ev_change *change, ev_part *part);
    ev_status (*check)(const ev_change *change, ev_part *part);
    void (*apply)(const ev_change *change, ev_part *part);
    size_t part_count;
};

ev_status ev_change_run(ev_change *change);
void ev_part_free(ev_part *part);

EV_INLINE ev_counters *ev_counters_of(const ev_space *space, uint8_t *record)
{
    return (ev_counters *)(record + space->record_bytes - sizeof(ev_counters));
}

#endif
