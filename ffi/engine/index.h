/* A hash table from any int64 id to a nonzero 64-bit place.
 *
 *   top bits of the skewed hash --> directory --> piece of 64 KiB --> bucket of one cache line
 *
 * A piece that fills splits in two, so growth never stalls. The skew gives some pieces twice the
 * ids of others: splits are spread over time, and an id costs a steady 27 bytes.
 * Within a piece, entries probe linearly from the start of their bucket. */
#ifndef EV_INDEX_H
#define EV_INDEX_H

#include "allocation.h"

#define EV_PIECE_BYTES 65536u

typedef struct {
    ev_arena *arena;      /* Of EV_PIECE_BYTES. */
    uintptr_t *directory; /* A piece's address, plus the number of hash bits that its ids share. */
    uint16_t *fills;      /* A piece's number of ids, at its first place in the directory. */
    uint32_t depth;
    uint64_t count, pieces;
} ev_index;

/* Where the place of `id` is kept, or NULL. Valid until the next insertion or erasure. */
uint64_t *ev_index_entry(const ev_index *index, int64_t id);
/* The same for each id. No two ids of the index may have the same place. */
void ev_index_entries(const ev_index *index, const int64_t *ids, size_t count, uint64_t **entries);
/* The place of each id, or 0. */
void ev_index_find(const ev_index *index, const int64_t *ids, size_t count, uint64_t *places);
void ev_index_prefetch(const ev_index *index, int64_t id);
/* Insert or overwrite. */
ev_status ev_index_set(ev_index *index, int64_t id, uint64_t place);
/* Returns the place that it had, or 0. */
uint64_t ev_index_erase(ev_index *index, int64_t id);
void ev_index_clear(ev_index *index);

#endif
