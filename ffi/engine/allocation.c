#include "allocation.h"

#include <sys/mman.h>
#include <unistd.h>

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#endif

#define HUGE_PAGE_BYTES ((size_t)2 << 20)
#define REGION_BYTES ((size_t)32 << 20)
#define SPARE_RESIDENT_BYTES ((size_t)16 << 20)
#define SCRATCH_KEPT_BYTES ((size_t)32 << 20)
/* The kernel reads no more than its readahead window for one piece of advice. */
#define ADVICE_BYTES ((size_t)128 << 10)

static uint8_t *map_region(void)
{
    uint8_t *start = mmap(NULL, REGION_BYTES + HUGE_PAGE_BYTES, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return NULL;
    size_t skipped = -(uintptr_t)start % HUGE_PAGE_BYTES;
    if (skipped) munmap(start, skipped);
    munmap(start + skipped + REGION_BYTES, HUGE_PAGE_BYTES - skipped);
    madvise(start + skipped, REGION_BYTES, MADV_HUGEPAGE);
    /* A forked data loader must not make the trainer copy its cache on write. */
    madvise(start + skipped, REGION_BYTES, MADV_DONTFORK);
    return start + skipped;
}

static ev_status add_region(ev_arena *arena)
{
    size_t blocks = REGION_BYTES / arena->block_bytes;
    EV_TRY(EV_RESERVE(arena->regions, 1));
    EV_TRY(EV_RESERVE(arena->spare, (arena->regions.count + 1) * blocks));
    uint8_t *region = map_region();
    if (!region) return ev_out_of_memory();
    EV_APPEND(arena->regions) = region;
    while (blocks--) EV_APPEND(arena->spare) = region + blocks * arena->block_bytes;
    return EV_OK;
}

void *ev_arena_take(ev_arena *arena)
{
    if (!arena->spare.count && add_region(arena) != EV_OK) return NULL;
    if (arena->spare_resident) arena->spare_resident--;
    return arena->spare.items[--arena->spare.count];
}

void ev_arena_give(ev_arena *arena, void *block)
{
    EV_APPEND(arena->spare) = block;
    if ((arena->spare_resident + 1) * arena->block_bytes <= SPARE_RESIDENT_BYTES) {
        arena->spare_resident++;
        return;
    }
    uint8_t *oldest = arena->spare.items[arena->spare.count - 1 - arena->spare_resident];
    madvise(oldest, arena->block_bytes, MADV_DONTNEED);
}

void ev_arena_free(ev_arena *arena)
{
    for (size_t i = 0; i < arena->regions.count; i++) munmap(arena->regions.items[i], REGION_BYTES);
    EV_RELEASE(arena->regions);
    EV_RELEASE(arena->spare);
}

ev_status ev_scratch_reset(ev_scratch *scratch, size_t bytes)
{
    bytes += 16 * 64;
    scratch->used = 0;
    bool oversized = scratch->capacity > SCRATCH_KEPT_BYTES && scratch->capacity / 8 > bytes;
    if (bytes <= scratch->capacity && !oversized) return EV_OK;

    ev_scratch_free(scratch);
    size_t alignment = bytes >= HUGE_PAGE_BYTES / 2 ? HUGE_PAGE_BYTES : 64;
    size_t capacity = ev_round_up(bytes + bytes / 8, alignment);
    scratch->memory = aligned_alloc(alignment, capacity);
    if (!scratch->memory) return ev_out_of_memory();
    if (alignment == HUGE_PAGE_BYTES) madvise(scratch->memory, capacity, MADV_HUGEPAGE);
    scratch->capacity = capacity;
    return EV_OK;
}

void *ev_scratch_carve(ev_scratch *scratch, size_t bytes)
{
    void *piece = scratch->memory + scratch->used;
    scratch->used += ev_round_up(bytes, 64);
    assert(scratch->used <= scratch->capacity);
    return piece;
}

void ev_scratch_free(ev_scratch *scratch)
{
    free(scratch->memory);
    *scratch = (ev_scratch){0};
}

static uintptr_t page_of(const void *address)
{
    return (uintptr_t)address & -(uintptr_t)getpagesize();
}

bool ev_is_resident(const void *address)
{
    unsigned char resident = 1;
    mincore((void *)page_of(address), 1, &resident);
    return resident & 1;
}

void ev_start_reading(const void *start, size_t bytes)
{
    uintptr_t end = (uintptr_t)start + bytes;
    for (uintptr_t at = page_of(start); at < end; at += ADVICE_BYTES)
        madvise((void *)at, EV_MIN(ADVICE_BYTES, end - at), MADV_WILLNEED);
}

void ev_finish_reading(const void *start, size_t bytes)
{
    uintptr_t page = page_of(start);
    madvise((void *)page, (uintptr_t)start + bytes - page, MADV_POPULATE_READ);
}
