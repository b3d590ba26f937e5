/* A table as native callers (the TensorFlow ops) see it: three functions and no linking.
 * Arrays belong to the caller and are only used during the call. "Real" is double for a float64
 * table and float for every other. Any thread may call. */
#ifndef EV_PORT_H
#define EV_PORT_H

#include <stdbool.h>
#include <stdint.h>

typedef enum {
    EV_OK,
    EV_INVALID, /* A bad argument; nothing changed. */
    EV_NO_MEMORY,
    EV_IO,
    EV_CORRUPT,
    EV_REFUSED /* The store is closed, read-only, inherited by a fork, or of a newer format. */
} ev_status;

typedef enum { EV_SUM, EV_MEAN, EV_SQRTN } ev_combiner;

/* The ids of one call. With `offsets` there is one row (or gradient) a bag, else one an id. */
typedef struct {
    const int64_t *ids;
    int64_t count;
    const int64_t *offsets; /* NULL, or `bags + 1` values that rise from 0 to `count`. */
    int64_t bags;
    ev_combiner combiner;
    const void *weights; /* NULL, or one real an id. Bags only, as is the padding id. */
    bool has_padding;
    int64_t padding_id;
} ev_batch;

typedef struct {
    const void *grads;    /* Reals. */
    double learning_rate; /* Used if `has_learning_rate`, else the optimizer's own is. */
    bool has_learning_rate;
    const float *shows;     /* NULL (1 each), or one an id. */
    const float *clicks;    /* NULL (0 each), or one an id. */
    const uint32_t *counts; /* NULL (1 each), or how many duplicates each gradient already sums. */
    bool check_only;        /* Fail as the push would, but change nothing. */
} ev_update;

typedef struct {
    void *context;
    ev_status (*pull)(void *context, const ev_batch *batch, void *rows);
    ev_status (*push)(void *context, const ev_batch *batch, const ev_update *update);
    /* Why this thread's last call failed. Valid until its next call. */
    const char *(*last_error)(void);
} ev_port;

#endif
