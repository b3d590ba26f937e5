/* Fail each system call and each allocation of a scripted run in turn. A call that fails has
 * changed nothing, or the store says to reopen it; and it reopens whole, even after a power cut. */
#include "script.h"

#define STEPS 24
#define STEPS_BEFORE 50

static uint64_t faults, reopenings;

static void reopen(script *run)
{
    script_close(run);
    history_check(&run->history, &run->promises, run->folder);
    OK(script_open(run));
    OK(script_check(run));
    reopenings++;
}

static void recover(script *run)
{
    CHECK(system_failed() && ev_last_error()[0]);
    system_fail(0, false);
    /* A failure in the background may reach the first look, and must not reach the second. */
    bool is_readable = script_check(run) == EV_OK || script_check(run) == EV_OK;
    if (is_readable && ev_check_writable(run->store) == EV_OK) return;
    CHECK(strstr(ev_last_error(), "reopen"));
    reopen(run);
}

/* The last writer of the store that each run starts from left a torn tail and a stray segment. */
static void prepare(script *base, disk *disk)
{
    system_trace(disk, base->folder);
    OK(script_open(base));
    for (int step = 0; step < STEPS_BEFORE; step++) OK(script_step(base));
    OK(script_commit(base));
    size_t committed = disk->count;
    promises promised = base->promises;
    while (disk->count < committed + 40) OK(script_step(base));
    script_close(base);
    system_trace(NULL, NULL);
    while (committed < disk->count && strcmp(disk->events[committed].new_name, "HEAD") != 0) committed++;
    disk_shorten(disk, committed);
    base->promises = disk_note(disk, committed) ? *(const promises *)disk_note(disk, committed) : promised;
}

/* A reader that cannot open or move says so, and leaks nothing. */
static void read_beside(const script *run, ev_store **reader)
{
    ev_state state;
    ev_status status = *reader ? ev_refresh(*reader, 0)
                               : ev_open(&(ev_options){.path = run->folder, .readonly = true}, reader);
    CHECK(status == EV_OK || (system_failed() && status != EV_CORRUPT));
    if (!*reader) return;
    OK(ev_get_state(*reader, &state));
    if (state.version) status = model_check_scans(run->history.versions[state.version], *reader, 0);
    CHECK(status == EV_OK || system_failed());
}

static void run_steps(script *run)
{
    ev_store *reader = NULL;
    if (script_open(run) != EV_OK) {
        CHECK(system_failed());
        system_fail(0, false);
        reopen(run);
    }
    for (int step = 1; step <= STEPS; step++) {
        if ((step == STEPS ? script_commit(run) : script_step(run)) != EV_OK) recover(run);
        if (step % (STEPS / 2) == 0) read_beside(run, &reader);
    }
    if (reader) ev_free(reader);
    system_fail(0, false);
    if (script_check(run) != EV_OK) recover(run);
    script_close(run);
}

/* Returns whether the run got as far as call `number`. */
static bool run_failing(const script *base, const disk *start, uint64_t number, bool lasting)
{
    script run = *base;
    disk disk = {0};
    run.history.borrowed = run.history.newest;
    for (size_t i = 0; i < start->count; i++) disk_add(&disk, start->events[i]);
    disk_crash(&disk, disk.count, NULL, run.folder);
    system_trace(&disk, run.folder);
    system_fail(number, lasting);
    run_steps(&run);
    system_trace(NULL, NULL);

    disk_crash(&disk, disk.count, &number, run.folder);
    history_check(&run.history, &run.promises, run.folder);
    history_shorten(&run.history, 0);
    disk_shorten(&disk, 0);
    system_check_no_leaks();
    return system_failed();
}

static void run_seed(uint64_t seed)
{
    path_text folder;
    disk start = {0};
    script base = {scratch_folder(folder, "store"), seed % 4 ? EV_MMAP : EV_PMEM, .random = seed};
    base.churns = seed % 3 == 2;
    if (seed % 3) prepare(&base, &start);
    for (uint64_t number = 1;; number++, faults++) {
        bool lasting = (number + seed) % 2;
        sprintf(doing, "seed %" PRIu64 ", call %" PRIu64 "%s failing", seed, number, lasting ? " and later ones" : "");
        expect_progress();
        if (!run_failing(&base, &start, number, lasting)) break;
    }
    history_shorten(&base.history, 0);
    disk_shorten(&start, 0);
    remove_folder(folder);
}

int main(int argc, char **argv)
{
    uint64_t first, count;
    begin_test(argc, argv, &first, &count);
    for (uint64_t seed = first; seed < first + count; seed++) run_seed(seed);
    printf("faults: %" PRIu64 " calls failed in turn; %" PRIu64 " needed a reopening; %" PRIu64 " files reused\n",
           faults, reopenings, system_reuses());
}
