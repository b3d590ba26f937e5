/* A fair lock, a signal to wait on, and the process's one pool of workers. */
#ifndef EV_PARALLEL_H
#define EV_PARALLEL_H

#include <pthread.h>

#include "base.h"

#define EV_THREADS_MAX 64

/* A count that only rises. Read it, check a condition, then wait for it to pass what was read. */
typedef struct {
    pthread_mutex_t mutex;
    pthread_cond_t risen;
    _Atomic uint64_t count;
    _Atomic uint32_t sleepers;
} ev_signal;

void ev_signal_init(ev_signal *signal);
void ev_signal_raise(ev_signal *signal);
/* `deadline` is in `ev_nanoseconds`; 0 is none. */
void ev_signal_wait(ev_signal *signal, uint64_t seen, uint64_t deadline);

/* First come, first served: a trainer that calls without pause cannot starve its checkpoints. */
typedef struct {
    _Atomic uint64_t tickets;
    ev_signal served;
} ev_lock;

void ev_lock_take(ev_lock *lock);
void ev_lock_give(ev_lock *lock);

/* Start a thread that takes no signals. */
ev_status ev_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *context);

/* Run `task` for each index below `count` on up to `threads` threads, the caller among them.
 * Fails as the failing task of the lowest index did. */
typedef ev_status (*ev_task)(void *context, size_t index);
ev_status ev_parallel(uint32_t threads, size_t count, ev_task task, void *context);

#endif
