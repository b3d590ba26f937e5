#include "gather.h"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include "parallel.h"

#define BUFFER_BYTES ((size_t)128 << 10)
#define TASKS_PER_THREAD 8
#define AHEAD 16
/* An output this large would only push the rows out of the processor's cache. */
#define STREAMED_BYTES ((size_t)16 << 20)

EV_INLINE void copy_rows_of(const void *const *rows, size_t count, uint8_t *out, size_t row_bytes)
{
    for (size_t i = 0; i < count; i++) {
        ev_prefetch_bytes(rows[EV_MIN(i + AHEAD, count - 1)], row_bytes);
        memcpy(out + i * row_bytes, rows[i], row_bytes);
    }
}

EV_VECTORIZED static void copy_rows(const void *const *rows, size_t count, uint8_t *out,
                                    size_t row_bytes)
{
    switch (row_bytes) {
    case 4: copy_rows_of(rows, count, out, 4); break;
    case 32: copy_rows_of(rows, count, out, 32); break;
    case 64: copy_rows_of(rows, count, out, 64); break;
    case 128: copy_rows_of(rows, count, out, 128); break;
    default: copy_rows_of(rows, count, out, row_bytes);
    }
}

/* Returns false if it cannot be done here. */
static bool stream_rows(const void *const *rows, size_t count, uint8_t *out, size_t row_bytes)
{
#if defined(__x86_64__)
    if (((uintptr_t)out | row_bytes) % 16) return false;
    for (size_t i = 0; i < count; i++) {
        ev_prefetch_bytes(rows[EV_MIN(i + AHEAD, count - 1)], row_bytes);
        const __m128i *from = rows[i];
        __m128i *to = (__m128i *)(out + i * row_bytes);
#pragma GCC unroll 4
        for (size_t k = 0; k < row_bytes / 16; k++) _mm_stream_si128(to + k, _mm_loadu_si128(from + k));
    }
    _mm_sfence();
    return true;
#else
    (void)rows, (void)count, (void)out, (void)row_bytes;
    return false;
#endif
}

static ev_status run_task(void *context, size_t task)
{
    const ev_gather *gather = context;
    const ev_batch *batch = gather->batch;
    const ev_kernels *kernels = ev_kernels_for(gather->is_double);
    size_t row_bytes = gather->dim * kernels->real_bytes;
    size_t outputs = (size_t)(batch->offsets ? batch->bags : batch->count);
    size_t first = outputs * task / gather->task_count;
    size_t last = outputs * (task + 1) / gather->task_count;
    size_t at = batch->offsets ? (size_t)batch->offsets[first] : first;
    size_t end = batch->offsets ? (size_t)batch->offsets[last] : last;

    const void *rows[EV_GATHER_RUN];
    uint8_t buffer[BUFFER_BYTES] __attribute__((aligned(64)));
    do {
        size_t count = EV_MIN(end - at, EV_MIN(EV_GATHER_RUN, BUFFER_BYTES / row_bytes));
        EV_TRY(gather->resolve(gather, at, count, rows, buffer));
        for (size_t i = 0; i < EV_MIN(count, AHEAD); i++) ev_prefetch_bytes(rows[i], row_bytes);
        uint8_t *out = gather->out;
        if (batch->offsets) kernels->pool(batch, rows, at, count, &first, last, gather->dim, out);
        else if (outputs * row_bytes < STREAMED_BYTES ||
                 !stream_rows(rows, count, out + at * row_bytes, row_bytes))
            copy_rows(rows, count, out + at * row_bytes, row_bytes);
        at += count;
    } while (at < end);
    return EV_OK;
}

ev_status ev_gather_run(ev_gather *gather, uint32_t threads)
{
    size_t count = (size_t)gather->batch->count;
    size_t parts = ev_part_count(threads, count, gather->dim * (gather->is_double ? 8u : 4u));
    size_t tasks = EV_MIN(parts * TASKS_PER_THREAD, count / EV_GATHER_RUN);
    gather->task_count = parts == 1 ? 1 : EV_MAX(parts, tasks);
    return ev_parallel((uint32_t)parts, gather->task_count, run_task, gather);
}
