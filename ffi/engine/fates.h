/* When each record of a block died, in two to sixteen bits a record.
 *
 * A record is live, or garbage, or dead but held by a pinned epoch. Held records of one block died
 * in few distinct epochs, so a record's code is a position in a short list of graves. */
#ifndef EV_FATES_H
#define EV_FATES_H

#include "base.h"

#define EV_LIVE UINT64_MAX /* As an epoch of death: never. */
#define EV_GARBAGE 0       /* Before every epoch. */

typedef struct {
    uint64_t died;
    uint64_t pin; /* The newest pinned epoch before `died`, when the records were last judged. */
} ev_grave;

typedef struct {
    uint16_t *codes; /* 0 is live, 1 is garbage, and 2 is the first grave. */
    ev_grave *graves;
    uint32_t grave_count, capacity;
    uint32_t bits;
} ev_fates;

/* All `capacity` records start out live. */
ev_status ev_fates_init(ev_fates *fates, uint32_t capacity);
void ev_fates_shrink(ev_fates *fates, uint32_t capacity);
void ev_fates_free(ev_fates *fates);
ev_status ev_fates_hold(ev_fates *fates, uint32_t row, ev_grave grave);
void ev_fates_discard(ev_fates *fates, uint32_t row);
/* List the rows that lie in a grave, and return how many they are. */
size_t ev_fates_list_held(const ev_fates *fates, uint16_t *rows);
/* Forget the graves that none of `rows` lies in. They are all the rows that lie in one. */
void ev_fates_tidy(ev_fates *fates, const uint16_t *rows, size_t count);

EV_INLINE uint32_t ev_fates_code(const ev_fates *fates, uint32_t row)
{
    uint32_t bit = row * fates->bits;
    return (uint32_t)fates->codes[bit / 16] >> bit % 16 & ((1u << fates->bits) - 1);
}

EV_INLINE uint64_t ev_fates_epoch(const ev_fates *fates, uint32_t code)
{
    return code == 0 ? EV_LIVE : code == 1 ? EV_GARBAGE : fates->graves[code - 2].died;
}

EV_INLINE uint64_t ev_fates_died(const ev_fates *fates, uint32_t row)
{
    return ev_fates_epoch(fates, ev_fates_code(fates, row));
}

#endif
