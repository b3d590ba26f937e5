/* What every test program needs: checks, seeded randomness, and scratch folders. */
#ifndef CHECK_H
#define CHECK_H

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "embervault.h"

#define EXIT_BROKEN_PROMISE 3
#define COUNT(array) (sizeof(array) / sizeof *(array))

typedef char path_text[512];

/* What is going on, printed with any failure or crash: enough to run it again. */
extern char doing[256];

_Noreturn void fail(const char *file, int line, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, "%s", #condition))
#define OK(call) \
    ((call) == EV_OK ? (void)0 : fail(__FILE__, __LINE__, "%s: %s", #call, ev_last_error()))
#define TRY(call)                           \
    do {                                    \
        ev_status tried_ = (call);          \
        if (tried_ != EV_OK) return tried_; \
    } while (0)

/* Parse `FIRST_SEED SEEDS`. */
void begin_test(int argc, char **argv, uint64_t *first, uint64_t *count);
/* Fail unless this is called again within a minute. */
void expect_progress(void);

uint64_t random_bits(uint64_t *state);
uint64_t random_below(uint64_t *state, uint64_t bound);
void random_fill(uint64_t *state, uint8_t *data, size_t bytes);

const char *join(path_text path, const char *folder, const char *name);
/* The path of a folder in memory that only this program uses. It is not created. */
const char *scratch_folder(path_text path, const char *name);
/* Delete a folder of files, if it exists. */
void remove_folder(const char *folder);
/* The caller frees the result. */
uint8_t *read_file(const char *path, size_t *bytes);
void write_file(const char *path, const uint8_t *data, size_t bytes);

#endif
