/* What every file needs: errors, growing arrays, mixing, and time. */
#ifndef EV_BASE_H
#define EV_BASE_H

#include <assert.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "embervault.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the format is little-endian");

#define EV_MESSAGE_BYTES 1024
#define EV_PAGE_BYTES 4096u
#define EV_GOLDEN 0x9E3779B97F4A7C15u

#define EV_MIN(a, b) ((a) < (b) ? (a) : (b))
#define EV_MAX(a, b) ((a) > (b) ? (a) : (b))
#define EV_INLINE static inline __attribute__((always_inline))

/* Compile a function for each vector width, and choose when the library loads.
 * ThreadSanitizer is not yet running at that point. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__)
#define EV_VECTORIZED __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#else
#define EV_VECTORIZED
#endif

#define EV_TRY(call)                        \
    do {                                    \
        ev_status tried_ = (call);          \
        if (tried_ != EV_OK) return tried_; \
    } while (0)

/* Set this thread's error message, and return `status`. */
ev_status ev_fail(ev_status status, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* The same for a system call that failed with `errno`. */
ev_status ev_fail_errno(const char *action, const char *path);
ev_status ev_out_of_memory(void);

/* An error that outlives the call, or the thread, that met it. */
typedef struct {
    ev_status status;
    char message[EV_MESSAGE_BYTES];
} ev_failure;

/* Keep the first failure, with this thread's message. Returns `status`. */
ev_status ev_failure_keep(ev_failure *failure, ev_status status);
ev_status ev_failure_raise(const ev_failure *failure);

#define EV_VECTOR(type)         \
    struct {                    \
        type *items;            \
        size_t count, capacity; \
    }
/* Make room for `more` items past `count`. */
#define EV_RESERVE(vector, more)                                                 \
    ((vector).count + (more) <= (vector).capacity                                \
         ? EV_OK                                                                 \
         : ev_grow(&(vector).items, &(vector).capacity, (vector).count + (more), \
                   sizeof *(vector).items))
#define EV_APPEND(vector) (vector).items[(vector).count++]
#define EV_REMOVE(vector, at)                                 \
    memmove((vector).items + (at), (vector).items + (at) + 1, \
            (--(vector).count - (at)) * sizeof *(vector).items)
#define EV_RELEASE(vector) (free((vector).items), memset(&(vector), 0, sizeof(vector)))
ev_status ev_grow(void *items, size_t *capacity, size_t count, size_t item_bytes);

/* SplitMix64's finaliser: a bijection. */
EV_INLINE uint64_t ev_mix(uint64_t z)
{
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9u;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBu;
    return z ^ (z >> 31);
}

EV_INLINE uint64_t ev_round_up(uint64_t value, uint64_t unit)
{
    return (value + unit - 1) / unit * unit;
}

EV_INLINE void ev_prefetch_bytes(const void *start, size_t bytes)
{
    /* Past the first lines, the hardware follows by itself. */
    uintptr_t end = (uintptr_t)start + EV_MIN(bytes, 1024);
    for (uintptr_t line = (uintptr_t)start & ~(uintptr_t)63; line < end; line += 64)
        __builtin_prefetch((const void *)line);
}

/* How many rows ahead of the one in hand to ask for, so that memory is kept busy. */
EV_INLINE size_t ev_rows_ahead(size_t row_bytes) { return 8192 / (row_bytes + 64) + 2; }

uint64_t ev_nanoseconds(void);
/* Keys the hash tables, so that no choice of ids makes them slow. No result depends on it. */
extern uint64_t ev_hash_key;
/* How many forks lie between the first process and this one. */
extern uint64_t ev_forks;

/* TensorFlow's threads flush denormals to zero, which would make bits depend on the thread.
 * Switch to IEEE arithmetic, and return the mode to restore. */
uint64_t ev_float_mode_standard(void);
void ev_float_mode_restore(uint64_t mode);

#endif
