#include "fates.h"

static size_t words_for(uint32_t capacity, uint32_t bits) { return capacity * bits / 16 + 1; }

static void set_code(ev_fates *fates, uint32_t row, uint32_t code)
{
    uint32_t bit = row * fates->bits, mask = ((1u << fates->bits) - 1) << bit % 16;
    fates->codes[bit / 16] = (uint16_t)((fates->codes[bit / 16] & ~mask) | code << bit % 16);
}

ev_status ev_fates_init(ev_fates *fates, uint32_t capacity)
{
    *fates = (ev_fates){.capacity = capacity, .bits = 2};
    fates->codes = calloc(words_for(capacity, fates->bits), sizeof *fates->codes);
    return fates->codes ? EV_OK : ev_out_of_memory();
}

void ev_fates_shrink(ev_fates *fates, uint32_t capacity)
{
    uint16_t *codes = realloc(fates->codes, words_for(capacity, fates->bits) * sizeof *codes);
    if (codes) fates->codes = codes;
    fates->capacity = capacity;
}

void ev_fates_free(ev_fates *fates)
{
    free(fates->codes);
    free(fates->graves);
}

static ev_status widen(ev_fates *fates)
{
    assert(fates->bits < 16);
    ev_fates wide = *fates;
    wide.bits *= 2;
    wide.codes = calloc(words_for(wide.capacity, wide.bits), sizeof *wide.codes);
    if (!wide.codes) return ev_out_of_memory();
    for (uint32_t row = 0; row < wide.capacity; row++)
        set_code(&wide, row, ev_fates_code(fates, row));
    free(fates->codes);
    *fates = wide;
    return EV_OK;
}

ev_status ev_fates_hold(ev_fates *fates, uint32_t row, ev_grave grave)
{
    uint32_t after = fates->grave_count;
    while (after && fates->graves[after - 1].died != grave.died) after--;
    if (!after) {
        if (fates->grave_count + 2 == 1u << fates->bits) EV_TRY(widen(fates));
        ev_grave *graves = realloc(fates->graves, (fates->grave_count + 1) * sizeof *graves);
        if (!graves) return ev_out_of_memory();
        fates->graves = graves;
        graves[fates->grave_count] = grave;
        after = ++fates->grave_count;
    }
    set_code(fates, row, after + 1);
    return EV_OK;
}

void ev_fates_discard(ev_fates *fates, uint32_t row) { set_code(fates, row, 1); }

size_t ev_fates_list_held(const ev_fates *fates, uint16_t *rows)
{
    /* A code is a grave's if it has any bit set but its lowest. */
    const uint32_t lowest = 0xFFFFu / ((1u << fates->bits) - 1),
                   shift = (uint32_t)__builtin_ctz(fates->bits);
    size_t count = 0;
    for (uint32_t word = 0; word < words_for(fates->capacity, fates->bits); word++)
        for (uint32_t bits = fates->codes[word] & ~lowest; bits;) {
            uint32_t at = (uint32_t)__builtin_ctz(bits) >> shift;
            rows[count++] = (uint16_t)((word * 16 >> shift) + at);
            bits &= ~0u << ((at + 1) << shift);
        }
    return count;
}

void ev_fates_tidy(ev_fates *fates, const uint16_t *rows, size_t count)
{
    uint16_t renumbered[fates->grave_count + 2];
    memset(renumbered, 0, sizeof renumbered);
    for (size_t i = 0; i < count; i++) renumbered[ev_fates_code(fates, rows[i])] = 1;

    uint32_t kept = 0;
    for (uint32_t grave = 0; grave < fates->grave_count; grave++) {
        if (!renumbered[grave + 2]) continue;
        fates->graves[kept] = fates->graves[grave];
        renumbered[grave + 2] = (uint16_t)(kept++ + 2);
    }
    for (size_t i = 0; kept < fates->grave_count && i < count; i++)
        set_code(fates, rows[i], renumbered[ev_fates_code(fates, rows[i])]);
    fates->grave_count = kept;
}
