/* Callers, checkpoints, compaction, scans, prefetches and a reader, all at once on one table.
 * Each trainer adds 1 to all of its own rows in one push, so any state shows whether it is whole. */
#include <pthread.h>
#include <stdatomic.h>
#include <sys/stat.h>
#include <unistd.h>

#include "system.h"

enum { TRAINERS = 2, ROWS = 3000, ALL_ROWS = TRAINERS * ROWS, DIM = 32, PUSHES = 60 };

static const char *folder;
static ev_store *store;
static ev_table *table;
static ev_layout layout;
static int64_t ids[ALL_ROWS];
static _Atomic int trainers_at_work;

/* Each trainer's rows are all there and alike, or all absent. Returns the sum of their values. */
static float check_whole(const int64_t *found, float (*rows)[DIM], size_t count)
{
    float values[TRAINERS] = {0}, sum = 0;
    size_t counts[TRAINERS] = {0};
    for (size_t i = 0; i < count; i++) {
        size_t trainer = (size_t)found[i] / ROWS;
        if (!counts[trainer]++) sum += values[trainer] = rows[i][0];
        CHECK(rows[i][0] == values[trainer] && rows[i][DIM - 1] == values[trainer]);
    }
    for (int trainer = 0; trainer < TRAINERS; trainer++) CHECK(counts[trainer] % ROWS == 0);
    return sum;
}

static void *train(void *own)
{
    float (*rows)[DIM] = malloc(ROWS * sizeof *rows), (*grads)[DIM] = malloc(ROWS * sizeof *grads);
    ev_batch batch = {.ids = own, .count = ROWS};
    for (int i = 0; i < ROWS * DIM; i++) grads[i / DIM][i % DIM] = -1;
    for (int pushes = 1; pushes <= PUSHES; pushes++) {
        OK(ev_push(table, &batch, &(ev_update){.grads = grads}));
        OK(ev_pull(table, &batch, rows));
        CHECK(check_whole(own, rows, ROWS) == (float)pushes);
        if (pushes % 16) continue;
        OK(ev_delete(table, own, ROWS));
        OK(ev_assign(table, own, ROWS, rows, false, false));
    }
    free(rows);
    free(grads);
    trainers_at_work--;
    return NULL;
}

static void scan_whole(ev_store *scanned)
{
    float (*rows)[DIM] = malloc((ALL_ROWS + 1000) * sizeof *rows);
    int64_t found[ALL_ROWS + 1000];
    size_t total = 0;
    ev_scan scan;
    OK(ev_scan_begin(scanned, layout.space, sizeof *rows, 0, 0, &scan));
    for (uint64_t count = 1000; count; total += count) {
        CHECK(total <= ALL_ROWS);
        OK(ev_scan_next(scanned, &scan, found + total, (uint8_t *)rows[total], &count));
    }
    ev_scan_end(scanned);
    check_whole(found, rows, total);
    free(rows);
}

static void scan(uint64_t *random)
{
    scan_whole(store);
    usleep((unsigned)random_below(random, 40000)); /* Compaction needs times with no scan. */
}

static void checkpoint(uint64_t *random)
{
    uint64_t version;
    bool is_durable;
    OK(ev_checkpoint(store, "", "", false, &version));
    OK(ev_wait(store, version - random_below(random, version < 3 ? version : 3), true, &is_durable));
}

static void compact(uint64_t *random)
{
    ev_status status = ev_compact(store);
    CHECK(status == EV_OK || (status == EV_REFUSED && strstr(ev_last_error(), "scan")));
    usleep((unsigned)random_below(random, 40000));
}

static void prefetch(uint64_t *random)
{
    ev_stats stats;
    OK(ev_prefetch(table, ids + random_below(random, ROWS), ROWS));
    OK(ev_get_stats(store, 0, &stats));
}

static void open_table(ev_store *opened, ev_table **created)
{
    OK(ev_table_create(opened, created));
    OK(ev_table_set_layout(*created, &layout));
}

static float pull_whole(ev_table *pulled)
{
    float (*rows)[DIM] = malloc(ALL_ROWS * sizeof *rows);
    OK(ev_pull_ids(pulled, ids, ALL_ROWS, rows));
    float sum = check_whole(ids, rows, ALL_ROWS);
    free(rows);
    return sum;
}

static void read_beside(uint64_t *random)
{
    ev_store *reader;
    ev_table *shown;
    OK(ev_open(&(ev_options){.path = folder, .readonly = true, .threads = 2}, &reader));
    open_table(reader, &shown);
    for (uint64_t left = random_below(random, 6); left--;) {
        float before = pull_whole(shown);
        usleep((unsigned)random_below(random, 20000));
        CHECK(pull_whole(shown) == before);
        OK(ev_refresh(reader, 0));
        scan_whole(reader);
    }
    ev_table_free(shown);
    ev_free(reader);
}

typedef struct {
    void (*run)(uint64_t *random);
    uint64_t random;
} chore;

static void *repeat(void *context)
{
    chore *chore = context;
    while (trainers_at_work) {
        chore->run(&chore->random);
        usleep((unsigned)random_below(&chore->random, 4000));
    }
    return NULL;
}

static void commit(void)
{
    uint64_t version;
    bool is_durable;
    OK(ev_checkpoint(store, "", "", false, &version));
    OK(ev_wait(store, version, true, &is_durable));
}

static void run_all_at_once(uint64_t *random)
{
    chore chores[] = {{.run = scan}, {.run = checkpoint}, {.run = compact}, {.run = prefetch}, {.run = read_beside}};
    pthread_t threads[TRAINERS + COUNT(chores)];
    trainers_at_work = TRAINERS;
    for (size_t i = 0; i < COUNT(chores); i++) {
        chores[i].random = random_bits(random);
        CHECK(pthread_create(&threads[TRAINERS + i], NULL, repeat, &chores[i]) == 0);
    }
    for (int i = 0; i < TRAINERS; i++) CHECK(pthread_create(&threads[i], NULL, train, ids + i * ROWS) == 0);
    for (size_t i = 0; i < COUNT(threads); i++) CHECK(pthread_join(threads[i], NULL) == 0);
}

static void run_seed(uint64_t seed, uint64_t cache_bytes)
{
    static const double zero[] = {0, 0};
    ev_options options = {folder, .cache_bytes = cache_bytes, .keep = 2, .threads = 3};
    layout = (ev_layout){"table", .record_bytes = DIM * 4, .dim = DIM, .optimizer = {"sgd", 1},
                         .knots = zero, .knot_count = 2, .min_count = 1};
    CHECK(mkdir(folder, 0777) == 0);
    OK(ev_head_create(folder, EV_MMAP, (uint64_t[]){seed, 1}));
    for (int life = 0; life < 2; life++) {
        OK(ev_open(&options, &store));
        if (!life) OK(ev_space_create(store, &layout.space));
        open_table(store, &table);
        commit();
        if (!life) run_all_at_once(&seed);
        CHECK(pull_whole(table) == TRAINERS * PUSHES);
        commit();
        ev_table_free(table);
        ev_free(store);
    }
    remove_folder(folder);
    system_check_no_leaks();
}

int main(int argc, char **argv)
{
    uint64_t first, count;
    path_text path;
    begin_test(argc, argv, &first, &count);
    folder = scratch_folder(path, "store");
    for (int i = 0; i < ALL_ROWS; i++) ids[i] = i;
    for (uint64_t seed = first; seed < first + count; seed++) {
        sprintf(doing, "seed %" PRIu64, seed);
        expect_progress();
        run_seed(seed, ALL_ROWS * DIM); /* About a quarter of the rows. */
        run_seed(seed, 1 << 30);
    }
    printf("threads: %" PRIu64 " runs\n", 2 * count);
}
