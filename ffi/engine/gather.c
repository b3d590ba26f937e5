#include "gather.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "parallel.h"

#define BUFFER_BYTES ((size_t)128 << 10)
#define TASKS_PER_THREAD 8
/* An output this large would only push the rows out of the processor's cache. */
#define STREAMED_BYTES ((size_t)16 << 20)

EV_INLINE void copy_rows_of(const void *const *rows, size_t count, uint8_t *out, size_t row_bytes)
{
    for (size_t i = 0, ahead = ev_rows_ahead(row_bytes); i < count; i++) {
        ev_prefetch_bytes(rows[EV_MIN(i + ahead, count - 1)], row_bytes);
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

#if defined(__x86_64__)
__attribute__((target("avx512f"))) static void stream_rows(const void *const *rows, size_t count,
                                                           uint8_t *out, size_t row_bytes)
{
    for (size_t i = 0, ahead = ev_rows_ahead(row_bytes); i < count; i++) {
        ev_prefetch_bytes(rows[EV_MIN(i + ahead, count - 1)], row_bytes);
        const uint8_t *row = rows[i];
        for (size_t at = 0; at < row_bytes; at += 64)
            _mm512_stream_si512((void *)(out + i * row_bytes + at), _mm512_loadu_si512(row + at));
    }
    _mm_sfence();
}
#endif

typedef void (*copier)(const void *const *rows, size_t count, uint8_t *out, size_t row_bytes);

/* Stores past the cache pay only when each is a whole line. */
static copier copier_for(const void *out, size_t rows, size_t row_bytes)
{
    bool streams = rows * row_bytes >= STREAMED_BYTES && ((uintptr_t)out | row_bytes) % 64 == 0;
#if defined(__x86_64__)
    if (streams && __builtin_cpu_supports("avx512f")) return stream_rows;
#endif
    (void)streams;
    return copy_rows;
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
        for (size_t i = 0; i < EV_MIN(count, ev_rows_ahead(row_bytes)); i++)
            ev_prefetch_bytes(rows[i], row_bytes);
        uint8_t *out = gather->out;
        if (batch->offsets) kernels->pool(batch, rows, at, count, &first, last, gather->dim, out);
        else copier_for(out, outputs, row_bytes)(rows, count, out + at * row_bytes, row_bytes);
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
