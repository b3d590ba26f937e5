#include "cache.h"

static ev_status add_slab(ev_cache *cache, ev_space *space)
{
    EV_TRY(EV_RESERVE(space->open_slabs, space->slabs + 1));
    EV_TRY(EV_RESERVE(cache->fronts, 1));
    EV_TRY(EV_RESERVE(cache->slabs, 1));
    EV_TRY(EV_RESERVE(cache->spare_slabs, cache->slabs.count + 1));
    uint32_t capacity = (uint32_t)((EV_SLAB_BYTES - 8) / (space->stride + 16));
    uint8_t *states = calloc(capacity, 1);
    uint8_t *records = states ? ev_arena_take(&cache->arena) : NULL;
    if (!records) {
        free(states);
        return ev_out_of_memory();
    }
    if (!cache->spare_slabs.count) {
        EV_APPEND(cache->spare_slabs) = (uint32_t)cache->slabs.count++;
        cache->fronts.count++;
    }
    uint32_t number = cache->spare_slabs.items[--cache->spare_slabs.count];
    int64_t *ids = (int64_t *)(records + ev_round_up((size_t)capacity * space->stride, 8));
    cache->fronts.items[number] = (ev_slab_front){records, states, 0};
    cache->slabs.items[number] =
        (ev_slab){space, ids, (uint64_t *)ids + capacity, .capacity = capacity};
    EV_APPEND(space->open_slabs) = number;
    space->slabs++;
    space->free_slots += capacity;
    return EV_OK;
}

ev_status ev_cache_take(ev_cache *cache, ev_space *space, uint64_t *place)
{
    if (!space->open_slabs.count) EV_TRY(add_slab(cache, space));
    uint32_t number = space->open_slabs.items[space->open_slabs.count - 1], slot;
    ev_slab *slab = &cache->slabs.items[number];
    if (slab->used == slab->untouched) {
        slot = slab->untouched++;
    } else {
        slot = slab->first_free;
        slab->first_free = (uint32_t)slab->addresses[slot];
    }
    if (++slab->used == slab->capacity) space->open_slabs.count--;
    *place = ev_cache_place(number, slot);
    *ev_cache_state(cache, *place) = EV_USED;
    space->free_slots--;
    space->cached_rows++;
    cache->bytes += ev_slot_bytes(space);
    cache->taken_bytes += ev_slot_bytes(space);
    return EV_OK;
}

void ev_cache_give(ev_cache *cache, uint64_t place)
{
    ev_slab *slab = &cache->slabs.items[ev_place_slab(place)];
    ev_space *space = slab->space;
    *ev_cache_state(cache, place) = 0;
    slab->addresses[ev_place_slot(place)] = slab->first_free;
    slab->first_free = ev_place_slot(place);
    if (slab->used-- == slab->capacity) EV_APPEND(space->open_slabs) = ev_place_slab(place);
    space->free_slots++;
    space->cached_rows--;
    cache->bytes -= ev_slot_bytes(space);
}

ev_status ev_cache_write_out(ev_cache *cache, uint64_t place)
{
    const ev_slab *slab = &cache->slabs.items[ev_place_slab(place)];
    const ev_space *space = slab->space;
    ev_log *log = cache->log;
    EV_TRY(ev_log_reserve(log, space->number, space->record_bytes));

    uint8_t *state = ev_cache_state(cache, place);
    uint64_t epoch = cache->epochs[*state & EV_TAG], *address = ev_cache_address(cache, place);
    const uint8_t *record = ev_cache_record(cache, space, place);
    int64_t id = slab->ids[ev_place_slot(place)];
    if (*address) ev_log_retire(log, *address, epoch);
    /* A row that stays cached and keeps changing will be replaced before anyone reads it. */
    if (cache->page_caching == EV_CACHE_AS_FITS)
        log->chunk->rarely_read &= *address && !cache->has_evicted;
    else log->chunk->rarely_read &= cache->page_caching == EV_CACHE_NEVER;
    *address =
        ev_log_append(log, id, epoch, record, ev_crc_record(id, record, space->record_bytes));
    *state &= (uint8_t)~EV_TAG;
    return EV_OK;
}

ev_status ev_cache_flush_slab(ev_cache *cache, size_t number, uint32_t tags)
{
    ev_slab *slab = &cache->slabs.items[number];
    if (!(cache->fronts.items[number].tags & tags)) return EV_OK;
    const uint8_t *states = cache->fronts.items[number].states;
    uint16_t slots[slab->untouched + 1];
    size_t count = 0;
    for (uint32_t slot = 0; slot < slab->untouched; slot++) {
        slots[count] = (uint16_t)slot;
        count += tags >> (states[slot] & EV_TAG) & 1;
    }
    for (size_t i = 0; i < count; i++) {
        uint64_t ahead = ev_cache_place(number, slots[EV_MIN(i + 8, count - 1)]);
        ev_prefetch_bytes(ev_cache_record(cache, slab->space, ahead), slab->space->record_bytes);
        EV_TRY(ev_cache_write_out(cache, ev_cache_place(number, slots[i])));
    }
    cache->fronts.items[number].tags &= ~tags;
    return ev_log_settle_if_due(cache->log);
}

ev_status ev_cache_flush(ev_cache *cache, const ev_space *space)
{
    for (size_t slab = 0; slab < cache->slabs.count; slab++)
        if (!space || cache->slabs.items[slab].space == space)
            EV_TRY(ev_cache_flush_slab(cache, slab, ~1u));
    return ev_log_settle(cache->log);
}

void ev_cache_erase(ev_cache *cache, ev_space *space, int64_t id)
{
    uint64_t place = ev_index_erase(&space->index, id), address = place;
    if (!place) return;
    if (place & EV_CACHED) {
        assert(!ev_cache_is_frozen(cache, *ev_cache_state(cache, place)));
        address = *ev_cache_address(cache, place);
        ev_cache_give(cache, place);
    }
    if (address) ev_log_retire(cache->log, address, ev_cache_epoch(cache));
    space->rows--;
}

void ev_cache_drop_slab(ev_cache *cache, size_t number)
{
    ev_slab *slab = &cache->slabs.items[number];
    ev_space *space = slab->space;
    space->slabs--;
    space->free_slots -= slab->capacity - slab->used;
    space->cached_rows -= slab->used;
    cache->bytes -= slab->used * ev_slot_bytes(space);
    ev_arena_give(&cache->arena, cache->fronts.items[number].records);
    free(cache->fronts.items[number].states);
    cache->fronts.items[number] = (ev_slab_front){0};
    *slab = (ev_slab){0};
    EV_APPEND(cache->spare_slabs) = (uint32_t)number;
}

void ev_cache_drop_space(ev_cache *cache, ev_space *space)
{
    EV_RELEASE(space->open_slabs);
    for (size_t slab = 0; space->slabs; slab++)
        if (cache->slabs.items[slab].space == space) ev_cache_drop_slab(cache, slab);
    ev_index_clear(&space->index);
}

void ev_cache_free(ev_cache *cache)
{
    for (size_t slab = 0; slab < cache->fronts.count; slab++)
        free(cache->fronts.items[slab].states);
    EV_RELEASE(cache->fronts);
    EV_RELEASE(cache->slabs);
    EV_RELEASE(cache->spare_slabs);
    ev_arena_free(&cache->arena);
}
