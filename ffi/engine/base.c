#include "base.h"

#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/random.h>
#include <time.h>

static _Thread_local char last_error[EV_MESSAGE_BYTES];
uint64_t ev_hash_key, ev_forks;

static void count_fork(void) { ev_forks++; }

__attribute__((constructor)) static void start(void)
{
    if (getrandom(&ev_hash_key, sizeof ev_hash_key, GRND_NONBLOCK) < 0)
        ev_hash_key = ev_mix(ev_nanoseconds());
    pthread_atfork(NULL, NULL, count_fork);
}

const char *ev_last_error(void) { return last_error; }

void ev_set_error(const char *message) { ev_fail(EV_OK, "%s", message); }

ev_status ev_fail(ev_status status, const char *format, ...)
{
    char message[EV_MESSAGE_BYTES]; /* An argument may be the last message. */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    strcpy(last_error, message);
    return status;
}

ev_status ev_fail_errno(const char *action, const char *path)
{
    return ev_fail(errno == ENOMEM ? EV_NO_MEMORY : EV_IO, "cannot %s %s: %s", action, path,
                   strerror(errno));
}

ev_status ev_out_of_memory(void) { return ev_fail(EV_NO_MEMORY, "out of memory"); }

ev_status ev_failure_keep(ev_failure *failure, ev_status status)
{
    if (status != EV_OK && failure->status == EV_OK) {
        failure->status = status;
        strcpy(failure->message, last_error);
    }
    return status;
}

ev_status ev_failure_raise(const ev_failure *failure)
{
    return failure->status == EV_OK ? EV_OK : ev_fail(failure->status, "%s", failure->message);
}

ev_status ev_grow(void *items, size_t *capacity, size_t count, size_t item_bytes)
{
    size_t grown = EV_MAX(count, *capacity + *capacity / 2 + 4);
    void *memory;
    memcpy(&memory, items, sizeof memory);
    memory = realloc(memory, grown * item_bytes);
    if (!memory) return ev_out_of_memory();
    memcpy(items, &memory, sizeof memory);
    *capacity = grown;
    return EV_OK;
}

uint64_t ev_nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
}

#if defined(__x86_64__)
uint64_t ev_float_mode_standard(void)
{
    const unsigned standard = 0x1F80, exception_flags = 0x3F;
    unsigned mode = __builtin_ia32_stmxcsr() & ~exception_flags;
    if (mode == standard) return 0;
    __builtin_ia32_ldmxcsr(standard);
    return (uint64_t)1 << 32 | mode;
}

void ev_float_mode_restore(uint64_t mode)
{
    if (mode) __builtin_ia32_ldmxcsr((unsigned)mode);
}
#elif defined(__aarch64__)
uint64_t ev_float_mode_standard(void)
{
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    if (mode) __asm__ volatile("msr fpcr, xzr");
    return mode;
}

void ev_float_mode_restore(uint64_t mode)
{
    if (mode) __asm__ volatile("msr fpcr, %0" : : "r"(mode));
}
#else
#error "EmberVault runs on x86-64 and aarch64"
#endif
