#include "model.h"

#include <math.h>

#define MIN_COUNT 3
/* With whole gradients and a rate of 1, two-byte weights stay exact, so no rounding shows. */
static const double initial_weight[] = {0.5, 0.5};

static const ev_layout layouts[TABLES] = {
    [MOMENTUM] = {.dim = 12, .dtype = EV_FLOAT32, .record_bytes = 96, .slot_count = 1,
                  .slots = {{12, 0, true}}, .optimizer = {"sgd", 0.1, .momentum = 0.9}},
    [ADAGRAD] = {.dim = 5, .dtype = EV_FLOAT64, .record_bytes = 80, .slot_count = 1,
                 .slots = {{5, 0.1, false}}, .optimizer = {"adagrad", 0.3, .epsilon = 1e-7}},
    [ADAM_WITH_ADMISSION] = {.dim = 9, .dtype = EV_FLOAT32, .record_bytes = 108 + sizeof(counters),
                             .slot_count = 2, .slots = {{9, 0, true}, {9, 0, false}},
                             .optimizer = {"adam", 0.01, .epsilon = 1e-7, .beta_1 = 0.5, .beta_2 = 0.75},
                             .has_counters = true},
    [HALF] = {.dim = 3, .dtype = EV_FLOAT16, .record_bytes = 8, .optimizer = {"sgd", 1}},
    [BRAIN] = {.dim = 8, .dtype = EV_BFLOAT16, .record_bytes = 16, .optimizer = {"sgd", 1}},
    [BLOB] = {.dtype = EV_BYTES, .record_bytes = BLOB_BYTES},
};

ev_layout model_layout(const model *model, int table)
{
    ev_layout layout = layouts[table];
    layout.name = "table";
    layout.space = model->tables[table].space;
    layout.candidate_space = model->tables[table].candidate_space;
    layout.knots = initial_weight;
    layout.knot_count = COUNT(initial_weight);
    layout.min_count = layout.has_counters ? MIN_COUNT : 1;
    return layout;
}

/* Both ends of the range, 0 and -1; for the rest, the low byte is the row's number. */
int64_t model_id(uint32_t row)
{
    const int64_t edges[] = {0, INT64_MIN, INT64_MAX, -1};
    uint64_t state = row;
    return row < COUNT(edges) ? edges[row] : (int64_t)(random_bits(&state) << 8 | row);
}

static uint32_t row_of(int64_t id)
{
    uint32_t row = id & 0xFF;
    for (uint32_t edge = 0; edge < 4; edge++)
        if (model_id(edge) == id) row = edge;
    CHECK(row < ROWS && model_id(row) == id);
    return row;
}

void model_random_batch(uint64_t *random, model_batch *batch)
{
    batch->count = random_below(random, random_below(random, 4) ? ROWS : 8);
    for (size_t i = 0; i < batch->count; i++) {
        batch->ids[i] = model_id(batch->rows[i] = (uint32_t)random_below(random, ROWS));
        for (int d = 0; d < DIM_MAX; d++) batch->values[i][d] = (double)random_below(random, 3) - 1;
        batch->values[i][0] = (double)random_below(random, 7) - 3;
    }
}

static uint8_t *put_real(uint8_t *at, ev_dtype dtype, double value)
{
    float single = (float)value;
    uint32_t bits;
    memcpy(&bits, &single, 4);
    uint16_t half = (uint16_t)((bits >> 16 & 0x8000) | ((bits & 0x7FFFFFFF) - (112u << 23)) >> 13);
    uint16_t brain = (uint16_t)(bits >> 16);
    if (dtype == EV_FLOAT64) return mempcpy(at, &value, 8);
    if (dtype == EV_FLOAT32) return mempcpy(at, &single, 4);
    return mempcpy(at, dtype == EV_FLOAT16 ? &half : &brain, 2);
}

static uint8_t *put_blob(uint8_t *at, const double *values, double added)
{
    uint64_t key = 0;
    for (int d = 0; d < DIM_MAX; d++) key = key * 31 + (uint64_t)(2 * (values[d] + added) + 16);
    memset(at, (int)(key & 0xFF), BLOB_BYTES);
    memcpy(at, &key, 8);
    return mempcpy(at + BLOB_BYTES - 8, &key, 8);
}

void *model_pack(int table, const model_batch *batch, double added)
{
    const ev_layout *layout = &layouts[table];
    uint8_t *packed = malloc(batch->count * (table == BLOB ? BLOB_BYTES : layout->dim * 8) + 1);
    uint8_t *at = packed;
    for (size_t i = 0; i < batch->count; i++) {
        if (table == BLOB) at = put_blob(at, batch->values[i], added);
        for (uint32_t d = 0; d < layout->dim; d++)
            at = put_real(at, table == ADAGRAD ? EV_FLOAT64 : EV_FLOAT32, batch->values[i][d] + added);
    }
    return packed;
}

static void store_row(model_row *row, const ev_layout *layout)
{
    if (row->kind == STORED) return;
    row->kind = STORED;
    for (int d = 0; d < DIM_MAX; d++) {
        row->weights[d] = initial_weight[0];
        for (int s = 0; s < 2; s++) row->slots[s][d] = layout->slots[s].initial;
    }
}

static void update(model_row *row, int table, int d, double g, double t)
{
    const ev_optimizer *o = &layouts[table].optimizer;
    double *w = &row->weights[d], *first = &row->slots[0][d], *second = &row->slots[1][d];
    if (table == MOMENTUM) {
        *first = (float)*first * (float)o->momentum - (float)g * (float)o->learning_rate;
        *w = (float)*w + (float)*first;
    } else if (table == ADAGRAD) {
        *first += g * g;
        *w -= o->learning_rate * g / sqrt(*first + o->epsilon);
    } else if (table == ADAM_WITH_ADMISSION) {
        double rate = o->learning_rate * sqrt(1 - pow(o->beta_2, t)) / (1 - pow(o->beta_1, t));
        float m = (float)*first, v = (float)*second;
        *first = m += ((float)g - m) * (float)(1 - o->beta_1);
        *second = v += ((float)(g * g) - v) * (float)(1 - o->beta_2);
        *w = (float)*w - m * (float)rate / (sqrtf(v) + (float)o->epsilon);
    } else {
        *w -= g;
    }
}

void model_push(model *model, int table, const model_batch *batch)
{
    const ev_layout *layout = &layouts[table];
    double sums[ROWS][DIM_MAX] = {0};
    uint32_t shows[ROWS] = {0};
    double t = (double)++model->tables[table].pushes;
    for (size_t i = 0; i < batch->count; i++) {
        shows[batch->rows[i]]++;
        for (int d = 0; d < DIM_MAX; d++) sums[batch->rows[i]][d] += batch->values[i][d];
    }
    for (uint32_t r = 0; r < ROWS; r++) {
        model_row *row = &model->tables[table].rows[r];
        if (!shows[r]) continue;
        row->counters.last_step = model->step;
        row->counters.show += (float)shows[r];
        if (++row->counters.count < MIN_COUNT && layout->has_counters && row->kind != STORED) {
            row->kind = CANDIDATE;
            continue;
        }
        store_row(row, layout);
        for (uint32_t d = 0; d < layout->dim; d++) update(row, table, (int)d, sums[r][d], t);
    }
}

void model_assign(model *model, int table, const model_batch *batch)
{
    for (size_t i = 0; i < batch->count; i++) {
        model_row *row = &model->tables[table].rows[batch->rows[i]];
        if (row->kind == ABSENT) row->counters.last_step = model->step;
        store_row(row, &layouts[table]);
        for (int d = 0; d < DIM_MAX; d++) row->weights[d] = batch->values[i][d] + 0.5;
    }
}

static void check_record(const model_row *row, int table, const uint8_t *record)
{
    const ev_layout *layout = &layouts[table];
    uint8_t expected[BLOB_BYTES], *at = expected;
    if (table == BLOB) at = put_blob(at, row->weights, 0);
    if (row->kind == STORED) {
        for (uint32_t d = 0; d < layout->dim; d++) at = put_real(at, layout->dtype, row->weights[d]);
        for (uint32_t s = 0; s < layout->slot_count; s++)
            for (uint32_t d = 0; d < layout->dim; d++) at = put_real(at, layout->dtype, row->slots[s][d]);
    }
    if (layout->has_counters) at = mempcpy(at, &row->counters, sizeof row->counters);
    if (memcmp(expected, record, (size_t)(at - expected)) != 0)
        fail(__FILE__, __LINE__, "a record of table %d differs from the model", table);
}

static uint64_t count_rows(const model_table *table, unsigned kind)
{
    uint64_t count = 0;
    for (uint32_t r = 0; r < ROWS; r++) count += table->rows[r].kind == kind;
    return count;
}

static uint8_t records[(ROWS + 1) * BLOB_BYTES];

static ev_status check_scan(const model_table *expected, int table, unsigned kind, ev_store *store,
                            uint64_t version)
{
    uint64_t space = kind == STORED ? expected->space : expected->candidate_space;
    uint64_t bytes = kind == STORED ? layouts[table].record_bytes : sizeof(counters);
    uint64_t count = ROWS + 1;
    int64_t ids[ROWS + 1];
    bool seen[ROWS] = {0};
    ev_scan scan;
    if (!space) return EV_OK;
    TRY(ev_scan_begin(store, space, bytes, version, 0, &scan));
    ev_status status = ev_scan_next(store, &scan, ids, records, &count);
    ev_scan_end(store);
    TRY(status);

    CHECK(count == count_rows(expected, kind));
    for (uint64_t i = 0; i < count; i++) {
        uint32_t row = row_of(ids[i]);
        CHECK(!seen[row] && expected->rows[row].kind == kind);
        seen[row] = true;
        check_record(&expected->rows[row], table, records + i * bytes);
    }
    return EV_OK;
}

ev_status model_check_scans(const model *model, ev_store *store, uint64_t version)
{
    for (int table = 0; table < TABLES; table++) {
        TRY(check_scan(&model->tables[table], table, STORED, store, version));
        TRY(check_scan(&model->tables[table], table, CANDIDATE, store, version));
    }
    return EV_OK;
}

ev_status model_check_table(const model *model, int table, ev_store *store, ev_table *opened)
{
    const model_table *expected = &model->tables[table];
    int64_t ids[ROWS];
    bool found[ROWS];
    ev_tally rows, candidates;
    for (uint32_t r = 0; r < ROWS; r++) ids[r] = model_id(r);
    TRY(ev_find(opened, ids, ROWS, found, records));
    TRY(ev_space_tally(store, expected->space, &rows));
    TRY(ev_space_tally(store, expected->candidate_space, &candidates));

    CHECK(rows.rows == count_rows(expected, STORED) && rows.pushes == expected->pushes);
    CHECK(candidates.rows == count_rows(expected, CANDIDATE));
    for (uint32_t r = 0, at = 0; r < ROWS; r++) {
        CHECK(found[r] == (expected->rows[r].kind == STORED));
        if (found[r]) check_record(&expected->rows[r], table, records + at++ * layouts[table].record_bytes);
    }
    return EV_OK;
}
