#include "script.h"

#include <sys/stat.h>
#include <unistd.h>

static const model empty;

static model *copy_of(const model *original) { return memcpy(malloc(sizeof *original), original, sizeof *original); }

static const model *version_of(const history *history, uint64_t number)
{
    CHECK(number <= history->newest);
    return number ? history->versions[number] : &empty;
}

void history_shorten(history *history, uint64_t newest)
{
    for (; history->newest > newest; history->newest--)
        if (history->newest > history->borrowed) free(history->versions[history->newest]);
    if (history->borrowed > newest) history->borrowed = newest;
}

static void check_kept(const ev_head *head, const promises *promises, uint64_t newest)
{
    const ev_version *kept = head->versions;
    for (uint64_t number = 1; number <= newest; number++) {
        bool is_kept = kept->number == number;
        CHECK(is_kept || (number + KEEP <= newest && promises->names[number] != NAMED));
        if (!is_kept) continue;
        CHECK(promises->names[number] == BEING_RENAMED || promises->names[number] == (kept->name[0] != 0));
        kept++;
    }
}

void history_check(const history *history, const promises *promises, const char *folder)
{
    path_text path;
    if (access(join(path, folder, "HEAD"), F_OK) != 0) {
        CHECK(!promises->is_created);
        return;
    }
    ev_store *store;
    ev_head head;
    OK(ev_open(&(ev_options){.path = folder, .readonly = true}, &store));
    OK(ev_head_of(store, &head));
    uint64_t newest = head.version_count ? head.versions[head.version_count - 1].number : 0;
    CHECK(newest >= promises->durable);
    check_kept(&head, promises, newest);
    for (const ev_version *kept = head.versions; kept < head.versions + head.version_count; kept++) {
        const model *expected = version_of(history, kept->number);
        bool counts_agree;
        CHECK(atoll(kept->catalog) == expected->step);
        OK(model_check_scans(expected, store, kept->number));
        OK(ev_counts_agree(store, kept->number, &counts_agree));
        CHECK(counts_agree);
    }
    ev_head_free(&head);
    ev_free(store);
}

static void note_promises(script *script)
{
    system_add((event){NOTE, .bytes = sizeof script->promises, .data = (uint8_t *)&script->promises});
}

static ev_status bind(script *script, int table)
{
    model_table *expected = &script->now->tables[table];
    if (!expected->space) TRY(ev_space_create(script->store, &expected->space));
    if (!expected->candidate_space && table == ADAM_WITH_ADMISSION)
        TRY(ev_space_create(script->store, &expected->candidate_space));
    ev_layout layout = model_layout(script->now, table);
    return ev_table_set_layout(script->tables[table], &layout);
}

/* Follow the store to another state. The tables are bound to its spaces when they are next used. */
static void return_to(script *script, const model *state)
{
    int64_t step = script->now->step;
    *script->now = *state;
    script->now->step = step;
}

static ev_status create(script *script)
{
    path_text path;
    if (mkdir(script->folder, 0777) == 0) system_add((event){.kind = MAKE_FOLDER});
    if (access(join(path, script->folder, "HEAD"), F_OK) == 0) return EV_OK;
    return ev_head_create(script->folder, script->backend, (uint64_t[]){random_bits(&script->random), 1});
}

static ev_status learn_versions(script *script)
{
    ev_head head;
    TRY(ev_head_of(script->store, &head));
    script->promises = (promises){.is_created = true};
    for (const ev_version *kept = head.versions; kept < head.versions + head.version_count; kept++) {
        script->promises.names[kept->number] = kept->name[0] ? NAMED : UNNAMED;
        script->promises.durable = kept->number;
    }
    ev_head_free(&head);
    note_promises(script);
    return EV_OK;
}

ev_status script_open(script *script)
{
    const uint64_t cache_sizes[] = {0, 64 << 10, 1 << 20, 1 << 30};
    ev_options options = {script->folder, .backend = script->backend, .keep = KEEP, .threads = 1};
    options.cache_bytes = cache_sizes[random_below(&script->random, script->churns ? 2 : COUNT(cache_sizes))];
    TRY(create(script));
    TRY(ev_open(&options, &script->store));
    TRY(learn_versions(script));
    script->now = copy_of(version_of(&script->history, script->promises.durable));
    history_shorten(&script->history, script->promises.durable);
    for (int table = 0; table < TABLES; table++) TRY(ev_table_create(script->store, &script->tables[table]));
    return EV_OK;
}

void script_close(script *script)
{
    if (script->store) ev_free(script->store);
    for (int table = 0; table < TABLES; table++)
        if (script->tables[table]) ev_table_free(script->tables[table]);
    while (script->savepoint_count) free(script->savepoints[--script->savepoint_count]);
    free(script->now);
    memset(script->tables, 0, sizeof script->tables);
    script->store = NULL;
    script->now = NULL;
}

static ev_status check_table(script *script, int table)
{
    TRY(bind(script, table));
    return model_check_table(script->now, table, script->store, script->tables[table]);
}

ev_status script_check(script *script)
{
    for (int table = 0; table < TABLES; table++) TRY(check_table(script, table));
    return EV_OK;
}

static ev_status change_rows(script *script, int table, bool assigns)
{
    model_batch batch;
    model_random_batch(&script->random, &batch);
    TRY(bind(script, table));
    TRY(ev_set_clock(script->store, ++script->now->step, 0, true));
    void *values = model_pack(table, &batch, assigns ? 0.5 : 0);
    ev_batch ids = {.ids = batch.ids, .count = (int64_t)batch.count};
    ev_status status = assigns ? ev_assign(script->tables[table], ids.ids, ids.count, values, table == BLOB, false)
                               : ev_push(script->tables[table], &ids, &(ev_update){.grads = values});
    free(values);
    if (status == EV_OK) (assigns ? model_assign : model_push)(script->now, table, &batch);
    return status;
}

static int any_table(script *script) { return (int)random_below(&script->random, TABLES); }
static ev_status push(script *script) { return change_rows(script, (int)random_below(&script->random, BLOB), false); }
static ev_status assign(script *script) { return change_rows(script, any_table(script), true); }
static ev_status assign_blobs(script *script) { return change_rows(script, BLOB, true); }
static ev_status look_up(script *script) { return check_table(script, any_table(script)); }
static ev_status scan(script *script) { return model_check_scans(script->now, script->store, 0); }
static ev_status compact(script *script) { return script->churns ? EV_OK : ev_compact(script->store); }

static ev_status delete_or_prefetch(script *script)
{
    int table = any_table(script);
    model_batch batch;
    model_random_batch(&script->random, &batch);
    TRY(bind(script, table));
    if (batch.count % 3 == 0) return ev_prefetch(script->tables[table], batch.ids, (int64_t)batch.count);
    TRY(ev_delete(script->tables[table], batch.ids, (int64_t)batch.count / 2));
    for (size_t i = 0; i < batch.count / 2; i++) script->now->tables[table].rows[batch.rows[i]] = (model_row){0};
    return EV_OK;
}

static ev_status clear_or_drop(script *script)
{
    model_table *table = &script->now->tables[any_table(script)];
    bool drops = random_below(&script->random, 2);
    for (unsigned kind = CANDIDATE; kind <= STORED; kind++) {
        TRY(ev_space_clear(script->store, kind == STORED ? table->space : table->candidate_space));
        for (model_row *row = table->rows; row < table->rows + ROWS; row++)
            if (row->kind == kind) *row = (model_row){0};
    }
    table->pushes = 0;
    if (drops) table->space = table->candidate_space = 0;
    return EV_OK;
}

static ev_status learn_durable(script *script, uint64_t version, bool waits)
{
    ev_state state;
    bool is_durable;
    TRY(ev_wait(script->store, version, waits, &is_durable));
    TRY(ev_get_state(script->store, &state));
    CHECK(is_durable ? state.version_durable >= version : !waits);
    script->promises.durable = state.version_durable;
    note_promises(script);
    return EV_OK;
}

static ev_status wait_for_all(script *script) { return learn_durable(script, script->history.newest, true); }

static ev_status end_savepoint(script *script)
{
    bool undoes = random_below(&script->random, 2);
    model *saved = script->savepoints[--script->savepoint_count];
    ev_status status = ev_savepoint_end(script->store, undoes);
    if (status == EV_OK && undoes) return_to(script, saved);
    free(saved);
    return status;
}

static ev_status savepoint(script *script)
{
    if (script->savepoint_count > random_below(&script->random, SAVEPOINTS_MAX)) return end_savepoint(script);
    TRY(ev_savepoint_begin(script->store));
    script->savepoints[script->savepoint_count++] = copy_of(script->now);
    return EV_OK;
}

static ev_status checkpoint(script *script)
{
    history *history = &script->history;
    uint64_t number = history->newest + 1, started;
    char catalog[32];
    while (script->savepoint_count) TRY(end_savepoint(script));
    TRY(learn_durable(script, number > 4 ? number - 4 : 0, true));
    CHECK(number < VERSIONS_MAX);
    script->promises.names[number] = random_below(&script->random, 6) ? UNNAMED : NAMED;
    note_promises(script);
    sprintf(catalog, "%" PRId64, script->now->step);
    TRY(ev_checkpoint(script->store, script->promises.names[number] ? "named" : "", catalog, false, &started));
    CHECK(started == number);
    history->versions[history->newest = number] = copy_of(script->now);
    return EV_OK;
}

ev_status script_commit(script *script)
{
    TRY(checkpoint(script));
    return wait_for_all(script);
}

/* Any kept version, or 0. */
static ev_status choose_version(script *script, uint64_t *number)
{
    ev_head head;
    TRY(wait_for_all(script));
    TRY(ev_head_of(script->store, &head));
    uint64_t at = random_below(&script->random, 4 * head.version_count + 1);
    *number = at ? head.versions[at % head.version_count].number : 0;
    ev_head_free(&head);
    return EV_OK;
}

static ev_status revert(script *script)
{
    uint64_t number;
    while (script->savepoint_count) TRY(end_savepoint(script));
    TRY(choose_version(script, &number));
    TRY(ev_revert(script->store, number));
    return_to(script, version_of(&script->history, number));
    return checkpoint(script);
}

static ev_status name_or_release(script *script)
{
    uint64_t number;
    TRY(choose_version(script, &number));
    if (!number) return EV_OK;
    bool names = script->promises.names[number] == UNNAMED;
    script->promises.names[number] = BEING_RENAMED;
    note_promises(script);
    TRY(ev_name_version(script->store, number, names ? "named" : ""));
    script->promises.names[number] = names ? NAMED : UNNAMED;
    note_promises(script);
    return EV_OK;
}

ev_status script_step(script *script)
{
    static const struct {
        ev_status (*call)(__typeof__(script));
        uint64_t percent;
    } calls[] = {
        {push, 30}, {assign_blobs, 18}, {assign, 6}, {delete_or_prefetch, 9}, {checkpoint, 11},
        {savepoint, 6}, {look_up, 4}, {wait_for_all, 2}, {scan, 2}, {compact, 3}, {revert, 3},
        {name_or_release, 4}, {clear_or_drop, 2},
    };
    if (script->churns && random_below(&script->random, 2)) return assign_blobs(script);
    size_t at = 0;
    for (uint64_t left = random_below(&script->random, 100); left >= calls[at].percent;) left -= calls[at++].percent;
    return calls[at].call(script);
}
