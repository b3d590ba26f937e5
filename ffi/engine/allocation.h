/* Large allocations: blocks on huge pages, scratch for a batch, and advice on mapped files. */
#ifndef EV_ALLOCATION_H
#define EV_ALLOCATION_H

#include "base.h"

/* Equal blocks, aligned to their size, from regions of transparent huge pages. */
typedef struct {
    size_t block_bytes;
    EV_VECTOR(uint8_t *) regions;
    EV_VECTOR(uint8_t *) spare; /* Has room for every block, so giving one back cannot fail. */
    size_t spare_resident;      /* How many at the end of `spare` still have their pages. */
} ev_arena;

/* NULL if memory has run out. The contents are undefined. */
void *ev_arena_take(ev_arena *arena);
void ev_arena_give(ev_arena *arena, void *block);
void ev_arena_free(ev_arena *arena);

/* One buffer that is carved up anew for each batch. */
typedef struct {
    uint8_t *memory;
    size_t capacity, used;
} ev_scratch;

/* Forget what was carved, and make room for `bytes` in up to 16 pieces. */
ev_status ev_scratch_reset(ev_scratch *scratch, size_t bytes);
void *ev_scratch_carve(ev_scratch *scratch, size_t bytes);
#define EV_CARVE(scratch, pointer, count) \
    ((pointer) = ev_scratch_carve(scratch, (count) * sizeof *(pointer)))
void ev_scratch_free(ev_scratch *scratch);

/* These only advise the kernel, so they are harmless on memory that has been unmapped since. */
bool ev_is_resident(const void *address);
void ev_start_reading(const void *start, size_t bytes);
void ev_finish_reading(const void *start, size_t bytes);

#endif
