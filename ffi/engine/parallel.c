#include "parallel.h"

#include <errno.h>
#include <signal.h>

/* About the cost of a sleep and a wake-up. Spinning longer hurts a busy machine. */
#define SPIN_NANOSECONDS 40000

void ev_signal_init(ev_signal *signal)
{
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&signal->risen, &monotonic);
    pthread_mutex_init(&signal->mutex, NULL);
    signal->count = 0;
    signal->sleepers = 0;
}

void ev_signal_raise(ev_signal *signal)
{
    signal->count++;
    if (!signal->sleepers) return;
    pthread_mutex_lock(&signal->mutex);
    pthread_mutex_unlock(&signal->mutex);
    pthread_cond_broadcast(&signal->risen);
}

void ev_signal_wait(ev_signal *signal, uint64_t seen, uint64_t deadline)
{
    struct timespec until = {(time_t)(deadline / 1000000000u), (long)(deadline % 1000000000u)};
    pthread_mutex_lock(&signal->mutex);
    signal->sleepers++;
    while (signal->count == seen) {
        if (!deadline) pthread_cond_wait(&signal->risen, &signal->mutex);
        else if (pthread_cond_timedwait(&signal->risen, &signal->mutex, &until)) break;
    }
    signal->sleepers--;
    pthread_mutex_unlock(&signal->mutex);
}

static void spin_then_wait(ev_signal *signal, uint64_t seen)
{
    uint64_t until = ev_nanoseconds() + SPIN_NANOSECONDS;
    while (signal->count == seen)
        if (ev_nanoseconds() > until) ev_signal_wait(signal, seen, 0);
}

void ev_lock_take(ev_lock *lock)
{
    uint64_t ticket = lock->tickets++;
    for (uint64_t served; (served = lock->served.count) != ticket;)
        spin_then_wait(&lock->served, served);
}

void ev_lock_give(ev_lock *lock) { ev_signal_raise(&lock->served); }

ev_status ev_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *context)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, context);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    errno = error;
    if (error) return ev_fail_errno("start the thread", name);
    pthread_setname_np(*thread, name);
    return EV_OK;
}

typedef struct {
    ev_task task;
    void *context;
    size_t count;
    _Atomic size_t next;
    uint32_t seats; /* For workers. */
    _Atomic uint32_t working;
    size_t failed_index;
    ev_failure failure;
} job;

/* One job at a time; a caller that finds the pool taken works alone. */
static struct {
    pthread_mutex_t mutex;
    ev_signal posted, finished;
    job *job;
    uint32_t workers;
} pool;

static void reset_pool(void)
{
    pthread_mutex_init(&pool.mutex, NULL);
    ev_signal_init(&pool.posted);
    ev_signal_init(&pool.finished);
    pool.job = NULL;
    pool.workers = 0;
}

__attribute__((constructor)) static void start(void)
{
    reset_pool();
    pthread_atfork(NULL, NULL, reset_pool);
}

static void claim_tasks(job *job)
{
    for (size_t index; (index = job->next++) < job->count;) {
        ev_status status = job->task(job->context, index);
        if (status == EV_OK) continue;
        pthread_mutex_lock(&pool.mutex);
        if (index < job->failed_index) {
            job->failed_index = index;
            job->failure.status = EV_OK;
            ev_failure_keep(&job->failure, status);
        }
        pthread_mutex_unlock(&pool.mutex);
    }
}

static void *work(void *unused)
{
    ev_float_mode_standard();
    for (;;) {
        uint64_t seen = pool.posted.count;
        pthread_mutex_lock(&pool.mutex);
        job *job = pool.job && pool.job->seats ? pool.job : NULL;
        if (job) {
            job->seats--;
            job->working++;
        }
        pthread_mutex_unlock(&pool.mutex);
        if (job) {
            claim_tasks(job);
            job->working--;
            ev_signal_raise(&pool.finished);
        }
        spin_then_wait(&pool.posted, seen);
    }
    return unused;
}

static bool post(job *job)
{
    pthread_mutex_lock(&pool.mutex);
    bool is_free = !pool.job;
    for (pthread_t thread; is_free && pool.workers < job->seats; pool.workers++) {
        if (ev_thread_start(&thread, "ev-worker", work, NULL) != EV_OK) break;
        pthread_detach(thread);
    }
    if (is_free) pool.job = job;
    pthread_mutex_unlock(&pool.mutex);
    if (is_free) ev_signal_raise(&pool.posted);
    return is_free;
}

static ev_status run_alone(size_t count, ev_task task, void *context)
{
    for (size_t index = 0; index < count; index++) EV_TRY(task(context, index));
    return EV_OK;
}

ev_status ev_parallel(uint32_t threads, size_t count, ev_task task, void *context)
{
    if (threads < 2 || count < 2) return run_alone(count, task, context);
    job job = {.task = task, .context = context, .count = count, .failed_index = SIZE_MAX};
    job.seats = (uint32_t)EV_MIN(EV_MIN(threads, count), EV_THREADS_MAX) - 1;
    if (!post(&job)) return run_alone(count, task, context);

    claim_tasks(&job);
    pthread_mutex_lock(&pool.mutex);
    pool.job = NULL;
    pthread_mutex_unlock(&pool.mutex);
    for (uint64_t seen; seen = pool.finished.count, job.working;)
        spin_then_wait(&pool.finished, seen);
    return ev_failure_raise(&job.failure);
}
