#include "group.h"

#include <math.h>

#include "kernels.h"

/* About 30 microseconds of work, counting an id as 256 bytes plus its row. */
#define PART_BYTES_MIN ((size_t)384 << 10)
/* No sum of these can overflow a float in the life of a table. */
#define SHOWS_MAX 1e18f
#define RUN 256

size_t ev_part_count(uint32_t threads, size_t ids, size_t row_bytes)
{
    return EV_MAX(1, EV_MIN(threads, ids * (256 + row_bytes) / PART_BYTES_MIN));
}

static ev_status check_offsets(const ev_batch *batch)
{
    const int64_t *offsets = batch->offsets;
    bool rising = batch->bags >= 0 && offsets[0] == 0;
    for (int64_t bag = 0; bag < batch->bags; bag++) rising &= offsets[bag] <= offsets[bag + 1];
    if (rising && offsets[batch->bags] == batch->count && batch->combiner <= EV_SQRTN) return EV_OK;
    return ev_fail(EV_INVALID,
                   "offsets must start at 0, never fall, and end at the number of ids, "
                   "%" PRId64,
                   batch->count);
}

ev_status ev_check_batch(const ev_batch *batch, int64_t vocabulary_size, bool is_double)
{
    if ((uint64_t)batch->count > EV_BATCH_MAX || (batch->offsets && batch->bags > EV_BATCH_MAX))
        return ev_fail(EV_INVALID, "a call takes at most %d ids or bags", EV_BATCH_MAX);
    if (batch->offsets) EV_TRY(check_offsets(batch));
    if (batch->offsets && batch->weights &&
        isinf(ev_kernels_for(is_double)->largest(batch->weights, (size_t)batch->count)))
        return ev_fail(EV_INVALID, "weights hold NaN or infinity");
    for (int64_t i = 0; vocabulary_size && i < batch->count; i++) {
        int64_t id = batch->ids[i];
        if ((uint64_t)id >= (uint64_t)vocabulary_size && !ev_is_padding(batch, id))
            return ev_fail(EV_INVALID, "id %" PRId64 " is outside the vocabulary_size of %" PRId64,
                           id, vocabulary_size);
    }
    return EV_OK;
}

/* For each byte, the numbers of its set bits: with it, eight positions are sorted out at a time. */
typedef uint32_t eight __attribute__((vector_size(32)));
static eight set_bits[256];

__attribute__((constructor)) static void list_set_bits(void)
{
    for (uint32_t byte = 0; byte < 256; byte++)
        for (uint32_t bit = 0, count = 0; bit < 8; bit++)
            if (byte >> bit & 1) set_bits[byte][count++] = bit;
}

EV_VECTORIZED static size_t select_positions(const ev_batch *batch, uint64_t part, uint64_t parts,
                                             uint32_t *positions)
{
    const bool has_padding = batch->offsets && batch->has_padding;
    const int64_t *ids = batch->ids, padding = batch->padding_id;
    size_t selected = 0, count = (size_t)batch->count;
    for (size_t at = 0; at < count; at += RUN) {
        uint8_t ours[RUN + 8];
        size_t run = EV_MIN(RUN, count - at);
        for (size_t i = 0; i < run; i++) {
            uint64_t hash = (uint64_t)ids[at + i] * EV_GOLDEN >> 32;
            ours[i] = (hash * parts >> 32 == part) & !(has_padding & (ids[at + i] == padding));
        }
        memset(ours + run, 0, 8);
        for (size_t i = 0; i < run; i += 8) {
            uint64_t flags;
            memcpy(&flags, ours + i, sizeof flags);
            eight chosen = set_bits[flags * 0x0102040810204080u >> 56] + (uint32_t)(at + i);
            memcpy(positions + selected, &chosen, sizeof chosen);
            selected += flags * 0x0101010101010101u >> 56;
        }
    }
    return selected;
}

/* `table` has `mask + 1` zeros; it comes to hold each group's number plus one. */
EV_VECTORIZED static void number_groups(ev_groups *groups, const int64_t *batch_ids,
                                        uint32_t *restrict table, uint32_t mask)
{
    int64_t *restrict ids = groups->ids;
    uint32_t *restrict sizes = groups->sizes, *restrict last = groups->last_positions;
    uint32_t *restrict group_of = groups->group_of, count = 0;
    const uint32_t *positions = groups->positions;
    const uint64_t key = ev_hash_key;
    for (size_t at = 0; at < groups->position_count; at += RUN) {
        int64_t run_ids[RUN];
        uint32_t homes[RUN];
        size_t run = EV_MIN(RUN, groups->position_count - at);
        for (size_t i = 0; i < run; i++) run_ids[i] = batch_ids[positions[at + i]];
        for (size_t i = 0; i < run; i++)
            homes[i] = (uint32_t)ev_mix((uint64_t)run_ids[i] ^ key) & mask;
        for (size_t i = 0; i < run; i++) __builtin_prefetch(&table[homes[i]]);
        for (size_t i = 0; i < run; i++) {
            /* The id is entered as a new group in advance, so only a collision takes a branch. */
            uint32_t slot = homes[i], group;
            ids[count] = run_ids[i];
            sizes[count] = 0;
            for (;; slot = (slot + 1) & mask) {
                group = table[slot] - 1;
                group = EV_MIN(group, count);
                if (__builtin_expect(ids[group] == run_ids[i], 1)) break;
            }
            table[slot] = group + 1;
            count += group == count;
            sizes[group]++;
            last[group] = positions[at + i];
            group_of[at + i] = group;
        }
    }
    groups->count = count;
}

ev_status ev_groups_find(ev_groups *groups, const ev_batch *batch, size_t part, size_t parts)
{
    EV_TRY(ev_scratch_reset(&groups->position_scratch, ((size_t)batch->count + 8) * 4));
    EV_CARVE(&groups->position_scratch, groups->positions, (size_t)batch->count + 8);
    size_t count = groups->position_count = select_positions(batch, part, parts, groups->positions);

    size_t slots = 16;
    while (slots < count * 3) slots *= 2;
    uint32_t *table;
    ev_scratch *scratch = &groups->group_scratch;
    EV_TRY(ev_scratch_reset(scratch, slots * 4 + count * 20));
    EV_CARVE(scratch, table, slots);
    EV_CARVE(scratch, groups->ids, count);
    EV_CARVE(scratch, groups->sizes, count);
    EV_CARVE(scratch, groups->last_positions, count);
    EV_CARVE(scratch, groups->group_of, count);
    number_groups(groups, batch->ids, memset(table, 0, slots * 4), (uint32_t)(slots - 1));
    return EV_OK;
}

static ev_status check_counts(const char *name, const float *values, int64_t count)
{
    bool sound = true;
    for (int64_t i = 0; values && i < count; i++) sound &= values[i] >= 0 && values[i] <= SHOWS_MAX;
    return sound ? EV_OK : ev_fail(EV_INVALID, "%s must be from 0 to %g", name, SHOWS_MAX);
}

ev_status ev_gradients_prepare(ev_gradients *gradients, ev_scratch *scratch)
{
    const ev_batch *batch = gradients->batch;
    EV_TRY(check_counts("shows", gradients->update->shows, batch->count));
    EV_TRY(check_counts("clicks", gradients->update->clicks, batch->count));
    if (!batch->offsets) return EV_OK;

    size_t count = (size_t)batch->count;
    EV_TRY(ev_scratch_reset(scratch, count * 12));
    EV_CARVE(scratch, gradients->bag_of, count);
    for (int64_t bag = 0; bag < batch->bags; bag++)
        for (int64_t i = batch->offsets[bag]; i < batch->offsets[bag + 1]; i++)
            gradients->bag_of[i] = (uint32_t)bag;
    if (!batch->weights && batch->combiner == EV_SUM) return EV_OK;
    gradients->scales = ev_scratch_carve(scratch, count * 8);
    ev_kernels_for(gradients->is_double)->scale_bags(batch, gradients->scales);
    return EV_OK;
}

static float *sum_floats(ev_groups *groups, const float *values)
{
    float *sums;
    if (!values) return NULL;
    memset(EV_CARVE(&groups->sum_scratch, sums, groups->count), 0, groups->count * sizeof *sums);
    for (size_t i = 0; i < groups->position_count; i++)
        sums[groups->group_of[i]] += values[groups->positions[i]];
    return sums;
}

static uint32_t *sum_counts(ev_groups *groups, const uint32_t *values)
{
    uint32_t *sums;
    if (!values) return groups->sizes;
    memset(EV_CARVE(&groups->sum_scratch, sums, groups->count), 0, groups->count * sizeof *sums);
    for (size_t i = 0; i < groups->position_count; i++)
        sums[groups->group_of[i]] += values[groups->positions[i]];
    return sums;
}

ev_status ev_groups_sum(ev_groups *groups, const ev_gradients *gradients)
{
    const ev_update *update = gradients->update;
    const ev_kernels *kernels = ev_kernels_for(gradients->is_double);
    /* A lone gradient is used where it lies; the rest need a row to add up in. */
    bool all_need_rows = gradients->scales || (gradients->average && update->counts);
    size_t summed = 0, row_bytes = gradients->dim * kernels->real_bytes;
    for (size_t group = 0; group < groups->count; group++)
        summed += all_need_rows | (groups->sizes[group] > 1);

    ev_scratch *scratch = &groups->sum_scratch;
    EV_TRY(ev_scratch_reset(scratch, summed * row_bytes + groups->count * 20));
    EV_CARVE(scratch, groups->grads, groups->count);
    groups->counts = sum_counts(groups, update->counts);
    groups->shows = sum_floats(groups, update->shows);
    groups->clicks = sum_floats(groups, update->clicks);
    void *sums = memset(ev_scratch_carve(scratch, summed * row_bytes), 0, summed * row_bytes);
    groups->largest = kernels->sum(groups, gradients, all_need_rows, sums);

    for (size_t group = 0; isinf(groups->largest); group++)
        if (isinf(kernels->largest(groups->grads[group], gradients->dim)))
            return ev_fail(EV_INVALID, "the gradient of id %" PRId64 " holds NaN or infinity",
                           groups->ids[group]);
    return EV_OK;
}

void ev_groups_free(ev_groups *groups)
{
    ev_scratch_free(&groups->position_scratch);
    ev_scratch_free(&groups->group_scratch);
    ev_scratch_free(&groups->sum_scratch);
}
