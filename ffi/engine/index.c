#include "index.h"

#define WAYS 4
#define BUCKETS (EV_PIECE_BYTES / sizeof(bucket))
#define ENTRIES (BUCKETS * WAYS)
#define FILL_MAX (ENTRIES / 8 * 7)
#define DEPTH_MASK 63u
#define RUN 512
#define AHEAD 96

typedef struct {
    int64_t ids[WAYS];
    uint64_t places[WAYS];
} bucket;

#define ID(piece, entry) (piece)[(entry) / WAYS].ids[(entry) % WAYS]
#define PLACE(piece, entry) (piece)[(entry) / WAYS].places[(entry) % WAYS]

EV_INLINE uint64_t hash_of(int64_t id) { return ev_mix((uint64_t)id ^ ev_hash_key); }

/* The top `depth` bits of (2x + x * x) / 3, for the hash as a fraction x. */
EV_INLINE size_t prefix_of(uint64_t hash, uint32_t depth)
{
    uint64_t x = hash >> 32;
    return (x * 0xAAAAAAAAu + (x * x >> 32) * 0x55555555u) >> 32 >> (32 - depth);
}

EV_INLINE bucket *piece_at(const ev_index *index, size_t prefix)
{
    return (bucket *)(index->directory[prefix] & ~(uintptr_t)DEPTH_MASK);
}

EV_INLINE bucket *home_of(const ev_index *index, uint64_t hash)
{
    return piece_at(index, prefix_of(hash, index->depth)) + hash % BUCKETS;
}

/* How many places of the directory point to this piece. */
static size_t span_at(const ev_index *index, size_t prefix)
{
    return (size_t)1 << (index->depth - (index->directory[prefix] & DEPTH_MASK));
}

static uint16_t *fill_at(const ev_index *index, size_t prefix)
{
    return &index->fills[prefix & -span_at(index, prefix)];
}

/* The entry that holds `id`, or else the empty one where it belongs. */
EV_INLINE size_t probe(const bucket *piece, uint64_t hash, int64_t id)
{
    for (size_t at = hash % BUCKETS;; at = (at + 1) % BUCKETS) {
        unsigned stops = 0;
        for (unsigned way = 0; way < WAYS; way++)
            stops |= (unsigned)((piece[at].ids[way] == id) | !piece[at].places[way]) << way;
        if (stops) return at * WAYS + (size_t)__builtin_ctz(stops);
    }
}

uint64_t *ev_index_entry(const ev_index *index, int64_t id)
{
    if (!index->count) return NULL;
    uint64_t hash = hash_of(id);
    bucket *piece = piece_at(index, prefix_of(hash, index->depth));
    size_t entry = probe(piece, hash, id);
    return PLACE(piece, entry) ? &PLACE(piece, entry) : NULL;
}

void ev_index_prefetch(const ev_index *index, int64_t id)
{
    if (index->directory) __builtin_prefetch(home_of(index, hash_of(id)));
}

/* The place of `id` in this one bucket, or 0. */
EV_INLINE uint64_t place_in(const bucket *bucket, int64_t id)
{
    typedef int64_t ways __attribute__((vector_size(WAYS * 8), may_alias));
    ways hits = (*(const ways *)bucket->ids == id) & *(const ways *)bucket->places;
    return (uint64_t)((hits[0] | hits[2]) | (hits[1] | hits[3]));
}

/* Look in one bucket for each id, without branching. Ids whose bucket overflowed wait for another
 * round, by which time the next bucket has been fetched. */
EV_VECTORIZED static void find_run(const ev_index *index, const int64_t *restrict ids, size_t count,
                                   uint64_t *restrict places, bucket **restrict buckets)
{
    uint64_t prefixes[RUN], offsets[RUN];
    uint16_t waiting[RUN];
    for (size_t i = 0; i < count; i++) {
        uint64_t hash = hash_of(ids[i]);
        prefixes[i] = prefix_of(hash, index->depth);
        offsets[i] = hash % BUCKETS;
    }
    for (size_t i = 0; i < count; i++) buckets[i] = piece_at(index, prefixes[i]) + offsets[i];
    for (size_t i = 0; i < EV_MIN(count, AHEAD); i++) __builtin_prefetch(buckets[i]);
    for (size_t i = 0; i < count; i++) {
        __builtin_prefetch(buckets[EV_MIN(i + AHEAD, count - 1)]);
        places[i] = place_in(buckets[i], ids[i]);
    }
    size_t left = 0;
    for (size_t i = 0; i < count; i++) {
        waiting[left] = (uint16_t)i;
        left += !places[i];
    }
    while (left) {
        size_t overflowed = 0;
        for (size_t k = 0; k < left; k++) {
            size_t i = waiting[overflowed] = waiting[k];
            overflowed += !places[i] & !!buckets[i]->places[WAYS - 1];
        }
        left = overflowed;
        for (size_t k = 0; k < left; k++) {
            bucket **next = &buckets[waiting[k]];
            if ((uintptr_t)++*next % EV_PIECE_BYTES == 0) *next -= BUCKETS;
            __builtin_prefetch(*next);
            __builtin_prefetch(*next + 1);
        }
        for (size_t k = 0; k < left; k++)
            places[waiting[k]] = place_in(buckets[waiting[k]], ids[waiting[k]]);
    }
}

void ev_index_find(const ev_index *index, const int64_t *ids, size_t count, uint64_t *places)
{
    if (!index->count) {
        for (size_t i = 0; i < count; i++) places[i] = 0;
        return;
    }
    bucket *buckets[RUN];
    for (size_t at = 0; at < count; at += RUN)
        find_run(index, ids + at, EV_MIN(RUN, count - at), places + at, buckets);
}

void ev_index_entries(const ev_index *index, const int64_t *ids, size_t count, uint64_t **entries)
{
    uint64_t places[RUN];
    bucket *buckets[RUN];
    for (size_t at = 0; at < count; at += RUN) {
        size_t run = EV_MIN(RUN, count - at);
        if (index->count) find_run(index, ids + at, run, places, buckets);
        for (size_t i = 0; i < run; i++) {
            size_t way = 0;
            for (size_t w = 1; index->count && w < WAYS; w++)
                way += w * (buckets[i]->places[w] == places[i]);
            entries[at + i] = index->count && places[i] ? &buckets[i]->places[way] : NULL;
        }
    }
}

/* Double the directory, or make the first one. */
static ev_status deepen(ev_index *index)
{
    size_t size = index->directory ? (size_t)2 << index->depth : 1;
    uintptr_t *directory = calloc(size, sizeof *directory + sizeof *index->fills);
    if (!directory) return ev_out_of_memory();
    uint16_t *fills = (uint16_t *)(directory + size);
    for (size_t i = 0; i < size / 2; i++) {
        directory[2 * i] = directory[2 * i + 1] = index->directory[i];
        fills[2 * i] = index->fills[i];
    }
    index->depth += index->directory != NULL;
    free(index->directory);
    index->directory = directory;
    index->fills = fills;
    return EV_OK;
}

static bucket *take_piece(ev_index *index)
{
    bucket *piece = ev_arena_take(index->arena);
    return piece ? memset(piece, 0, EV_PIECE_BYTES) : NULL;
}

static ev_status begin(ev_index *index)
{
    bucket *piece = take_piece(index);
    if (!piece || deepen(index) != EV_OK) {
        if (piece) ev_arena_give(index->arena, piece);
        return ev_out_of_memory();
    }
    index->directory[0] = (uintptr_t)piece;
    index->pieces = 1;
    return EV_OK;
}

static ev_status split(ev_index *index, uint64_t full_hash)
{
    if (span_at(index, prefix_of(full_hash, index->depth)) == 1) EV_TRY(deepen(index));
    size_t prefix = prefix_of(full_hash, index->depth), span = span_at(index, prefix);
    size_t first = prefix & -span;
    uint32_t depth = (uint32_t)(index->directory[first] & DEPTH_MASK) + 1;
    bucket *full = piece_at(index, first), *halves[2] = {take_piece(index), take_piece(index)};
    if (!halves[0] || !halves[1]) {
        for (int half = 0; half < 2; half++)
            if (halves[half]) ev_arena_give(index->arena, halves[half]);
        return ev_out_of_memory();
    }
    /* Counting each bucket's entries spares the probes a look at what was just written. */
    uint8_t used[2][BUCKETS] = {{0}};
    uint16_t fills[2] = {0, 0};
    for (size_t entry = 0; entry < ENTRIES; entry++) {
        if (!PLACE(full, entry)) continue;
        uint64_t hash = hash_of(ID(full, entry));
        size_t half = prefix_of(hash, depth) & 1, at = hash % BUCKETS;
        while (used[half][at] == WAYS) at = (at + 1) % BUCKETS;
        halves[half][at].ids[used[half][at]] = ID(full, entry);
        halves[half][at].places[used[half][at]++] = PLACE(full, entry);
        fills[half]++;
    }
    for (size_t i = 0; i < span; i++)
        index->directory[first + i] = (uintptr_t)halves[i >= span / 2] | depth;
    index->fills[first] = fills[0];
    index->fills[first + span / 2] = fills[1];
    index->pieces++;
    ev_arena_give(index->arena, full);
    return EV_OK;
}

ev_status ev_index_set(ev_index *index, int64_t id, uint64_t place)
{
    assert(place);
    if (!index->directory) EV_TRY(begin(index));
    uint64_t hash = hash_of(id);
    while (*fill_at(index, prefix_of(hash, index->depth)) == FILL_MAX) EV_TRY(split(index, hash));

    size_t prefix = prefix_of(hash, index->depth);
    bucket *piece = piece_at(index, prefix);
    size_t entry = probe(piece, hash, id);
    if (!PLACE(piece, entry)) {
        ++*fill_at(index, prefix);
        index->count++;
    }
    ID(piece, entry) = id;
    PLACE(piece, entry) = place;
    return EV_OK;
}

uint64_t ev_index_erase(ev_index *index, int64_t id)
{
    if (!index->count) return 0;
    uint64_t hash = hash_of(id);
    size_t prefix = prefix_of(hash, index->depth);
    bucket *piece = piece_at(index, prefix);
    size_t hole = probe(piece, hash, id);
    uint64_t place = PLACE(piece, hole);
    if (!place) return 0;

    /* Move back each later entry that the hole would cut off from its bucket. */
    for (size_t at = (hole + 1) % ENTRIES; PLACE(piece, at); at = (at + 1) % ENTRIES) {
        size_t home = hash_of(ID(piece, at)) % BUCKETS * WAYS;
        if ((at - home) % ENTRIES < (at - hole) % ENTRIES) continue;
        ID(piece, hole) = ID(piece, at);
        PLACE(piece, hole) = PLACE(piece, at);
        hole = at;
    }
    PLACE(piece, hole) = 0;
    --*fill_at(index, prefix);
    index->count--;
    return place;
}

void ev_index_clear(ev_index *index)
{
    size_t size = index->directory ? (size_t)1 << index->depth : 0;
    for (size_t prefix = 0; prefix < size; prefix += span_at(index, prefix))
        ev_arena_give(index->arena, piece_at(index, prefix));
    free(index->directory);
    *index = (ev_index){.arena = index->arena};
}
