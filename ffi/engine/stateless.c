/* The engine's grouping, summing, pooling and hashing, for callers that have no store. */
#include "gather.h"
#include "parallel.h"

/* Scratch is kept from call to call, as fresh pages would cost more than the work. */
static struct {
    pthread_mutex_t mutex;
    ev_groups parts[EV_THREADS_MAX];
    ev_scratch bags;
} shared;

static void reset_shared(void) { memset(&shared, 0, sizeof shared); }

__attribute__((constructor)) static void start(void) { pthread_atfork(NULL, NULL, reset_shared); }

ev_status ev_unique(const int64_t *ids, int64_t count, int64_t *unique, int64_t *inverse,
                    uint64_t *unique_count)
{
    ev_batch batch = {.ids = ids, .count = count};
    ev_groups *groups = shared.parts;
    EV_TRY(ev_check_batch(&batch, 0, false));
    pthread_mutex_lock(&shared.mutex);
    ev_status status = ev_groups_find(groups, &batch, 0, 1);
    if (status == EV_OK) {
        for (size_t i = 0; i < groups->count; i++) unique[i] = groups->ids[i];
        for (int64_t i = 0; i < count; i++) inverse[i] = groups->group_of[i];
        *unique_count = groups->count;
    }
    pthread_mutex_unlock(&shared.mutex);
    return status;
}

typedef struct {
    ev_gradients gradients;
    size_t part_count, row_bytes;
    ev_sums *sums;
} summing;

static ev_status sum_part(void *context, size_t part)
{
    const summing *summing = context;
    EV_TRY(
        ev_groups_find(&shared.parts[part], summing->gradients.batch, part, summing->part_count));
    return ev_groups_sum(&shared.parts[part], &summing->gradients);
}

static ev_status copy_part(void *context, size_t part)
{
    const summing *summing = context;
    const ev_groups *groups = &shared.parts[part];
    ev_sums *sums = summing->sums;
    size_t at = 0;
    for (size_t before = 0; before < part; before++) at += shared.parts[before].count;
    for (size_t group = 0; group < groups->count; group++, at++) {
        ev_prefetch_bytes(groups->grads[EV_MIN(group + 8, groups->count - 1)], summing->row_bytes);
        memcpy((uint8_t *)sums->grads + at * summing->row_bytes, groups->grads[group],
               summing->row_bytes);
        sums->ids[at] = groups->ids[group];
        sums->counts[at] = groups->counts[group];
        sums->shows[at] = ev_group_shows(groups, group);
        sums->clicks[at] = ev_group_clicks(groups, group);
    }
    if (part + 1 == summing->part_count) sums->count = at;
    return EV_OK;
}

static ev_status sum_all(summing *summing, uint32_t threads)
{
    EV_TRY(ev_gradients_prepare(&summing->gradients, &shared.bags));
    EV_TRY(ev_parallel(threads, summing->part_count, sum_part, summing));
    return ev_parallel(threads, summing->part_count, copy_part, summing);
}

ev_status ev_sum_duplicates(const ev_batch *batch, const ev_update *update, uint32_t dim,
                            bool is_double, uint32_t threads, ev_sums *sums)
{
    EV_TRY(ev_check_batch(batch, 0, is_double));
    summing summing = {{batch, update, dim, .is_double = is_double}, .sums = sums};
    summing.row_bytes = dim * ev_kernels_for(is_double)->real_bytes;
    summing.part_count =
        ev_part_count(EV_MIN(threads, EV_THREADS_MAX), (size_t)batch->count, summing.row_bytes);
    uint64_t float_mode = ev_float_mode_standard();
    pthread_mutex_lock(&shared.mutex);
    ev_status status = sum_all(&summing, threads);
    pthread_mutex_unlock(&shared.mutex);
    ev_float_mode_restore(float_mode);
    return status;
}

typedef struct {
    ev_gather gather;
    const uint8_t *rows;
    const int64_t *inverse;
} pooling;

static ev_status resolve(const ev_gather *gather, size_t start, size_t count, const void **rows,
                         uint8_t *buffer)
{
    const pooling *self = (const pooling *)gather;
    size_t row_bytes = gather->dim * ev_kernels_for(gather->is_double)->real_bytes;
    for (size_t i = 0; i < count; i++)
        rows[i] = self->rows + (size_t)self->inverse[start + i] * row_bytes;
    (void)buffer;
    return EV_OK;
}

ev_status ev_pool_rows(const ev_batch *batch, const void *rows, const int64_t *inverse,
                       uint32_t dim, bool is_double, uint32_t threads, void *out)
{
    EV_TRY(ev_check_batch(batch, 0, is_double));
    pooling pooling = {{batch, dim, is_double, out, .resolve = resolve}, rows, inverse};
    uint64_t float_mode = ev_float_mode_standard();
    ev_status status = ev_gather_run(&pooling.gather, threads);
    ev_float_mode_restore(float_mode);
    return status;
}

void ev_hash_text(const int64_t *offsets, int64_t count, const uint8_t *data, uint64_t key,
                  int64_t *hashes)
{
    for (int64_t i = 0; i < count; i++) {
        const uint8_t *text = data + offsets[i];
        uint64_t bytes = (uint64_t)(offsets[i + 1] - offsets[i]), sum = key + bytes * EV_GOLDEN;
        for (uint64_t at = 0; at < bytes; at += 8) {
            uint64_t word = 0;
            if (bytes - at >= 8) memcpy(&word, text + at, 8);
            else memcpy(&word, text + at, bytes - at);
            sum += ev_random(word + key, at / 8);
        }
        hashes[i] = (int64_t)ev_mix(sum);
    }
}
