/* Cut the power after every event of a scripted run; recover, compare, write more, compare again.
 * Then go on from one of those crashes, and do it all again. */
#include <sys/wait.h>
#include <unistd.h>

#include "script.h"

#define LIVES 4
#define CHURN_CUTS 160 /* Of a life that churns, only the end is new. */
#define CHURN_STEPS_MAX 2000
#define SEEDS_TO_NOTICE 20

static const char *const sync_names[SYNC_KINDS] = {
    "", "a segment", "the folder after a new segment", "the head", "the folder after a rename",
    "the parent at creation", "the folder at recovery",
};
static uint64_t cuts;

/* Later checkpoints reuse the numbers of those that were lost. Their rows must stay lost, also
 * for a reader that was there before the recovery. */
static void write_more(const script *crashed, const char *folder, uint64_t random)
{
    script next = {folder, crashed->backend, random, .history = crashed->history};
    next.history.borrowed = next.history.newest;
    ev_store *reader = NULL;
    if (random_below(&random, 2)) ev_open(&(ev_options){.path = folder, .readonly = true}, &reader);
    OK(script_open(&next));
    OK(script_check(&next));
    for (int step = 0; step < 3; step++) OK(script_step(&next));
    if (random_below(&random, 4) == 0) OK(ev_compact(next.store));
    OK(script_commit(&next));
    if (reader) {
        OK(ev_refresh(reader, 0));
        OK(model_check_scans(next.now, reader, 0));
        ev_free(reader);
    }
    script_close(&next);
    history_check(&next.history, &next.promises, folder);
    history_shorten(&next.history, 0);
}

static void cut_everywhere(const script *run, const disk *disk, size_t from, uint64_t seed, int life)
{
    path_text folder;
    scratch_folder(folder, "crashed");
    for (size_t count = from + 1; count <= disk->count; count++) {
        /* A note changes nothing on the disk, but may promise more. */
        const promises *promised = disk_note(disk, count), *before = disk_note(disk, count - 1);
        if (disk->events[count - 1].kind == NOTE && promised->durable == before->durable) continue;
        sprintf(doing, "seed %" PRIu64 ", life %d, power cut after event %zu, left in %.99s", seed, life, count, folder);
        uint64_t random = seed << 32 | (uint64_t)life << 24 | count;
        disk_crash(disk, count, &random, folder);
        history_check(&run->history, promised, folder);
        write_more(run, folder, random);
        expect_progress();
        cuts++;
    }
    remove_folder(folder);
}

/* Half of the crashes come right after a rename, when most is undecided. */
static size_t choose_crash(const disk *disk, size_t from, uint64_t *random)
{
    size_t count = from + 1 + random_below(random, disk->count - from), renamed = count;
    while (renamed < disk->count && disk->events[renamed - 1].kind != RENAME) renamed++;
    return random_below(random, 2) ? renamed : count;
}

/* After a kill the next life inherits all that is unsynced; a later power cut may still lose it. */
static void crash(script *run, disk *disk, size_t from, uint64_t *random)
{
    size_t count = choose_crash(disk, from, random);
    bool is_kill = random_below(random, 2);
    run->promises = *(const promises *)disk_note(disk, count);
    disk_crash(disk, count, is_kill ? NULL : random, run->folder);
    disk_shorten(disk, is_kill ? count : 0);
    if (!is_kill) disk_load(disk, run->folder);
}

/* Go on until a dead segment's file has been reused, and a version needs what is now in it. */
static void churn(script *run)
{
    uint64_t before = system_reuses();
    for (int step = 0; step < CHURN_STEPS_MAX && system_reuses() == before; step++) OK(script_step(run));
    OK(script_commit(run));
}

static void run_seed(uint64_t seed)
{
    path_text folder;
    disk disk = {0};
    script run = {scratch_folder(folder, "store"), seed % 4 ? EV_MMAP : EV_PMEM, .random = seed};
    for (int life = 0; life < LIVES; life++) {
        sprintf(doing, "seed %" PRIu64 ", life %d", seed, life);
        disk_add(&disk, (event){NOTE, .bytes = sizeof run.promises, .data = (uint8_t *)&run.promises});
        size_t from = disk.count;
        run.churns = (seed + (uint64_t)life) % LIVES == 0;
        system_trace(&disk, folder);
        OK(script_open(&run));
        if (run.churns) churn(&run);
        for (uint64_t steps = random_below(&run.random, run.churns ? 10 : 100); steps--;) OK(script_step(&run));
        OK(script_check(&run));
        script_close(&run);
        system_trace(NULL, NULL);
        disk_check_complete(&disk, folder);
        if (run.churns && disk.count > from + CHURN_CUTS) from = disk.count - CHURN_CUTS;
        cut_everywhere(&run, &disk, from, seed, life);
        crash(&run, &disk, from, &run.random);
    }
    history_shorten(&run.history, 0);
    disk_shorten(&disk, 0);
    remove_folder(folder);
    system_check_no_leaks();
}

static void check_missing_sync_is_noticed(sync_kind kind, uint64_t first_seed)
{
    path_text folder;
    int status;
    pid_t child = fork();
    if (child == 0) {
        CHECK(freopen("/dev/null", "w", stderr));
        system_ignore(kind);
        for (uint64_t seed = first_seed; seed < first_seed + SEEDS_TO_NOTICE; seed++) run_seed(seed);
        _exit(EXIT_SUCCESS);
    }
    alarm(0);
    CHECK(waitpid(child, &status, 0) == child);
    remove_folder(scratch_folder(folder, "store"));
    remove_folder(scratch_folder(folder, "crashed"));
    sprintf(doing, "without the sync of %s", sync_names[kind]);
    CHECK(WIFEXITED(status) && WEXITSTATUS(status) == EXIT_BROKEN_PROMISE);
}

int main(int argc, char **argv)
{
    uint64_t first, count;
    begin_test(argc, argv, &first, &count);
    for (uint64_t seed = first; seed < first + count; seed++) run_seed(seed);
    printf("power loss: %" PRIu64 " cuts recovered from, in runs that reused %" PRIu64 " files\n", cuts, system_reuses());
    CHECK(system_reuses() > 0);
    for (sync_kind kind = NO_SYNC + 1; kind < SYNC_KINDS; kind++) check_missing_sync_is_noticed(kind, first);
    printf("power loss: leaving out any one of %d kinds of sync is noticed\n", SYNC_KINDS - 1);
}
