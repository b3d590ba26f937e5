/* What a store should hold, in plain arrays and with its own arithmetic. */
#ifndef MODEL_H
#define MODEL_H

#include "check.h"

enum { MOMENTUM, ADAGRAD, ADAM_WITH_ADMISSION, HALF, BRAIN, BLOB, TABLES };
enum { ROWS = 160, DIM_MAX = 12, BLOB_BYTES = 2000 };

typedef struct {
    int64_t last_step;
    int32_t last_day;
    uint32_t count;
    float show, click;
} counters;

typedef struct {
    enum { ABSENT, CANDIDATE, STORED } kind;
    double weights[DIM_MAX], slots[2][DIM_MAX]; /* A blob's bytes follow from its first weight. */
    counters counters;
} model_row;

typedef struct {
    uint64_t space, candidate_space, pushes; /* No space, no table. */
    model_row rows[ROWS];
} model_table;

typedef struct {
    int64_t step;
    model_table tables[TABLES];
} model;

/* Rows by their number, with a value for each weight. */
typedef struct {
    size_t count;
    uint32_t rows[ROWS];
    int64_t ids[ROWS];
    double values[ROWS][DIM_MAX];
} model_batch;

ev_layout model_layout(const model *model, int table);
int64_t model_id(uint32_t row);
void model_random_batch(uint64_t *random, model_batch *batch);
/* The batch's values as the engine takes them. The caller frees the result. */
void *model_pack(int table, const model_batch *batch, double added);

void model_push(model *model, int table, const model_batch *batch);
/* Each weight becomes the batch's value plus a half. */
void model_assign(model *model, int table, const model_batch *batch);

/* Compare scans of a kept version (0: of now) with the model, bit for bit. */
ev_status model_check_scans(const model *model, ev_store *store, uint64_t version);
/* The same through the index and the cache, with the table's counts. */
ev_status model_check_table(const model *model, int table, ev_store *store, ev_table *opened);

#endif
