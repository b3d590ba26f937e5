/* The DRAM cache, and the spaces that share it. Callers hold the store's lock.
 *
 *   index of a space:  id --> place:  slab and slot, or else an address in the log
 *   slab, 256 KiB:     | records | ids | addresses |   and a byte of state for each slot
 *
 * A slot's address is that of its last record in the log, which is retired when the next is
 * written. A dirty slot carries the tag of its epoch. A checkpoint moves on to the next tag, which
 * freezes the old ones: such a row is written out before it changes again.
 *
 * A call takes all the slots that it needs, and the cache is trimmed afterwards. */
#ifndef EV_CACHE_H
#define EV_CACHE_H

#include "log.h"

#define EV_SLAB_BYTES ((size_t)256 << 10)
#define EV_CACHED ((uint64_t)1 << 63)

/* The bits of a slot's state. Tag 0 is clean. */
#define EV_TAG 0x0Fu
#define EV_HEAT 0x30u
#define EV_HEAT_STEP 0x10u
#define EV_USED 0x80u

typedef struct {
    uint32_t number, record_bytes, stride;
    uint64_t rows, pushes;
    double largest;
    ev_index index;
    bool is_indexed;                /* The index is built at first use. */
    uint32_t tables;                /* That point here. */
    EV_VECTOR(uint32_t) open_slabs; /* Those with free slots. Has room for all the space's slabs. */
    uint64_t slabs, free_slots, cached_rows;
    _Atomic uint64_t hits, misses;
} ev_space;

/* What a lookup needs of a slab, packed tight so that all of it stays in the CPU's cache. */
typedef struct {
    uint8_t *records, *states;
    _Atomic uint32_t tags; /* A bit for each tag that a slot may carry. */
} ev_slab_front;

typedef struct {
    ev_space *space; /* NULL if this number is spare. */
    int64_t *ids;
    uint64_t *addresses; /* Of a free slot: the next free slot. */
    uint32_t capacity, used;
    uint32_t untouched, first_free; /* Slots from `untouched` on have never been used. */
} ev_slab;

typedef struct {
    ev_log *log;
    ev_arena arena;
    EV_VECTOR(ev_slab_front) fronts;
    EV_VECTOR(ev_slab) slabs;
    EV_VECTOR(uint32_t) spare_slabs;
    uint64_t bytes_max, bytes, taken_bytes; /* The last, since the cache was last trimmed. */
    uint32_t tag;
    uint64_t epochs[EV_TAG + 1]; /* Of each tag. */
    bool is_checkpointing;       /* If not, no row is frozen. */
    bool has_evicted;
    ev_page_caching page_caching;
    struct {
        size_t slab;
        uint64_t seen, hot; /* In this lap. */
        bool is_ageing;
    } hand;
} ev_cache;

EV_INLINE uint64_t ev_cache_place(size_t slab, uint32_t slot)
{
    return EV_CACHED | slab << 16 | slot;
}

EV_INLINE uint32_t ev_place_slab(uint64_t place) { return (uint32_t)(place >> 16); }
EV_INLINE uint32_t ev_place_slot(uint64_t place) { return place & 0xFFFF; }
EV_INLINE uint64_t ev_cache_epoch(const ev_cache *cache) { return cache->epochs[cache->tag]; }
/* What one row counts against `bytes_max`. */
EV_INLINE uint64_t ev_slot_bytes(const ev_space *space) { return space->stride + 17u; }

EV_INLINE uint8_t *ev_cache_record(const ev_cache *cache, const ev_space *space, uint64_t place)
{
    return cache->fronts.items[ev_place_slab(place)].records +
           (size_t)ev_place_slot(place) * space->stride;
}

EV_INLINE uint8_t *ev_cache_state(const ev_cache *cache, uint64_t place)
{
    return cache->fronts.items[ev_place_slab(place)].states + ev_place_slot(place);
}

EV_INLINE int64_t *ev_cache_id(const ev_cache *cache, uint64_t place)
{
    return cache->slabs.items[ev_place_slab(place)].ids + ev_place_slot(place);
}

EV_INLINE uint64_t *ev_cache_address(const ev_cache *cache, uint64_t place)
{
    return cache->slabs.items[ev_place_slab(place)].addresses + ev_place_slot(place);
}

EV_INLINE bool ev_cache_is_frozen(const ev_cache *cache, uint8_t state)
{
    return (state & EV_TAG) && (state & EV_TAG) != cache->tag;
}

EV_INLINE uint32_t ev_cache_frozen_tags(const ev_cache *cache) { return ~(1u | 1u << cache->tag); }

EV_INLINE uint8_t ev_heated(uint8_t state)
{
    return (uint8_t)(state + ((state & EV_HEAT) != EV_HEAT) * EV_HEAT_STEP);
}

/* Note a use. Threads may race here; a lost update only costs a little heat. */
EV_INLINE void ev_cache_warm(uint8_t *state)
{
    uint8_t now = __atomic_load_n(state, __ATOMIC_RELAXED);
    if ((now & EV_HEAT) != EV_HEAT) __atomic_store_n(state, ev_heated(now), __ATOMIC_RELAXED);
}

/* Give a slot that is not frozen this state, and mark it as changed in this epoch. */
EV_INLINE void ev_cache_dirty(ev_cache *cache, uint64_t place, uint8_t state)
{
    _Atomic uint32_t *tags = &cache->fronts.items[ev_place_slab(place)].tags;
    if (!(atomic_load_explicit(tags, memory_order_relaxed) >> cache->tag & 1))
        *tags |= 1u << cache->tag;
    *ev_cache_state(cache, place) = (uint8_t)(state | cache->tag);
}

/* cache.c */

/* Take a clean slot. The caller fills in its record, id and address. */
ev_status ev_cache_take(ev_cache *cache, ev_space *space, uint64_t *place);
void ev_cache_give(ev_cache *cache, uint64_t place);
/* Append a dirty slot to the log, which makes it clean. */
ev_status ev_cache_write_out(ev_cache *cache, uint64_t place);
/* Write out the slots of one slab that carry any of `tags`, a bit for each. */
ev_status ev_cache_flush_slab(ev_cache *cache, size_t slab, uint32_t tags);
/* Make the log hold all that the cache does: of one space, or with NULL of all. */
ev_status ev_cache_flush(ev_cache *cache, const ev_space *space);
/* Remove an id whose row is not frozen. The caller has reserved room for a retirement. */
void ev_cache_erase(ev_cache *cache, ev_space *space, int64_t id);
/* Give up a slab that is not among its space's open ones, whatever it holds. */
void ev_cache_drop_slab(ev_cache *cache, size_t slab);
/* Forget all of a space's slots and its index. */
void ev_cache_drop_space(ev_cache *cache, ev_space *space);
void ev_cache_free(ev_cache *cache);

/* evict.c */

ev_status ev_cache_trim(ev_cache *cache);

#endif
