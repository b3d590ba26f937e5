/* Eviction: a CLOCK whose hand moves a slab at a time.
 *
 * A row enters cold, and each later use heats it. The hand evicts cold rows, and cools the others
 * only while hot rows fill over three quarters of the cache. A scan brings in nothing but cold
 * rows, so it evicts only its own. */
#include "cache.h"

/* Evicting a little more than needed makes for full blocks. */
#define MARGIN_BYTES ((uint64_t)1 << 20)
#define RUN 512
#define IDLE_SLAB_BYTES ((uint64_t)8 << 20)

static ev_status evict_cold(ev_cache *cache, size_t number, uint64_t bytes_wanted)
{
    const ev_slab *slab = &cache->slabs.items[number];
    ev_space *space = slab->space;
    uint8_t *states = cache->fronts.items[number].states;
    uint16_t cold[slab->untouched + 1];
    size_t count = 0, hot = 0;
    uint8_t cooling = cache->hand.is_ageing ? EV_HEAT_STEP : 0;
    for (uint32_t slot = 0; slot < slab->untouched; slot++) {
        bool is_hot = states[slot] & EV_HEAT;
        cold[count] = (uint16_t)slot;
        count += !is_hot & !!states[slot];
        states[slot] -= is_hot ? cooling : 0;
        hot += !!(states[slot] & EV_HEAT);
    }
    cache->hand.seen += slab->used;
    cache->hand.hot += hot;

    count = EV_MIN(count, (cache->bytes - bytes_wanted) / ev_slot_bytes(space) + 1);
    for (size_t i = 0; i < count; i++) {
        uint64_t ahead = ev_cache_place(number, cold[EV_MIN(i + 8, count - 1)]);
        if (*ev_cache_state(cache, ahead) & EV_TAG)
            ev_prefetch_bytes(ev_cache_record(cache, space, ahead), space->record_bytes);
        if (states[cold[i]] & EV_TAG)
            EV_TRY(ev_cache_write_out(cache, ev_cache_place(number, cold[i])));
    }
    /* Backwards, so that the free slots are then taken in rising order. */
    while (count) {
        int64_t ids[RUN];
        uint64_t *entries[RUN];
        size_t run = EV_MIN(count, RUN);
        for (size_t i = 0; i < run; i++) ids[i] = slab->ids[cold[count - 1 - i]];
        ev_index_entries(&space->index, ids, run, entries);
        for (size_t i = 0; i < run; i++) {
            *entries[i] = slab->addresses[cold[--count]];
            ev_cache_give(cache, ev_cache_place(number, cold[count]));
        }
    }
    return EV_OK;
}

/* Move a slab's rows into the other free slots of its space, and let the slab go. */
static ev_status vacate(ev_cache *cache, size_t number)
{
    /* A frozen row must not move behind the checkpoint that is looking for it. */
    EV_TRY(ev_cache_flush_slab(cache, number, ev_cache_frozen_tags(cache)));
    const ev_slab *slab = &cache->slabs.items[number];
    ev_space *space = slab->space;
    for (size_t i = space->open_slabs.count; i--;)
        if (space->open_slabs.items[i] == number) EV_REMOVE(space->open_slabs, i);

    for (uint32_t slot = 0; slot < slab->untouched; slot++) {
        uint64_t from = ev_cache_place(number, slot), to;
        uint8_t state = *ev_cache_state(cache, from);
        if (!state) continue;
        assert(space->open_slabs.count);
        ev_cache_take(cache, space, &to);
        memcpy(ev_cache_record(cache, space, to), ev_cache_record(cache, space, from),
               space->stride);
        *ev_cache_id(cache, to) = slab->ids[slot];
        *ev_cache_address(cache, to) = slab->addresses[slot];
        *ev_cache_state(cache, to) = state;
        if (state & EV_TAG) ev_cache_dirty(cache, to, state);
        *ev_index_entry(&space->index, slab->ids[slot]) = to;
    }
    ev_cache_drop_slab(cache, number);
    return EV_OK;
}

static size_t advance_hand(ev_cache *cache)
{
    if (++cache->hand.slab >= cache->slabs.count) {
        cache->hand.is_ageing = cache->hand.hot * 4 > cache->hand.seen * 3;
        cache->hand.slab = cache->hand.seen = cache->hand.hot = 0;
    }
    return cache->hand.slab;
}

static uint64_t slab_bytes(const ev_cache *cache)
{
    return (cache->slabs.count - cache->spare_slabs.count) * EV_SLAB_BYTES;
}

ev_status ev_cache_trim(ev_cache *cache)
{
    /* The next call is likely to need as many free slots as this one did. */
    uint64_t slab_bytes_max = cache->bytes_max + cache->taken_bytes / 4 * 5 + IDLE_SLAB_BYTES;
    uint64_t bytes_wanted = cache->bytes;
    if (cache->bytes > cache->bytes_max) {
        bytes_wanted = cache->bytes_max - EV_MIN(cache->bytes_max / 64, MARGIN_BYTES);
        cache->has_evicted = true;
    }
    while (cache->bytes > bytes_wanted) {
        size_t slab = advance_hand(cache);
        if (cache->slabs.items[slab].space) EV_TRY(evict_cold(cache, slab, bytes_wanted));
        EV_TRY(ev_log_settle_if_due(cache->log));
    }
    /* Slabs just behind the hand are the emptiest. */
    size_t count = cache->slabs.count;
    for (size_t back = 0; back < count && slab_bytes(cache) > slab_bytes_max; back++) {
        size_t number = (cache->hand.slab + count - back) % count;
        const ev_slab *slab = &cache->slabs.items[number];
        if (slab->space && slab->space->free_slots >= slab->capacity) EV_TRY(vacate(cache, number));
    }
    cache->taken_bytes = 0;
    return EV_OK;
}
