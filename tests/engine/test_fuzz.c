/* Change the fields of a store's head and blocks, repair the checksums, and use the store. Any
 * answer will do, as the result may be a valid store: but no crash, hang, overrun or leak. */
#include <stddef.h>
#include <sys/stat.h>
#include <unistd.h>

#include "crc.h"
#include "script.h"

#define CASES_OF_A_STORE 100
#define FILES_MAX 64
#define BLOCKS_MAX 4096

/* As docs/format.md lays it out. */
typedef struct {
    uint32_t magic, crc;
    uint64_t stamp, serial, epoch_min, epoch_max;
    uint32_t bytes, space, record_bytes, count, epoch_width, columns_crc;
} block_header;

typedef struct {
    char name[24];
    uint8_t *data; /* Of exactly its size, so that the sanitizer sees a read past its end. */
    size_t bytes;
} file;

static file files[FILES_MAX];
static size_t file_count;
static uint64_t opened, refused;

static void mutate(uint64_t *random, uint8_t *data, size_t bytes)
{
    size_t width = random_below(random, 2) ? 4 : 8;
    if (bytes < 8) return;
    uint8_t *field = data + random_below(random, bytes / width) * width;
    uint64_t value = 0, other = 0;
    memcpy(&value, field, width);
    memcpy(&other, data + random_below(random, bytes / width) * width, width);
    uint64_t bit = (uint64_t)1 << random_below(random, 8 * width);
    const uint64_t choices[] = {0, 1, value + 1, value - 1, value + 64, value - 64, value * 2, other,
                                value ^ bit, bit, bit - 1, UINT64_MAX, UINT64_MAX - 1, random_below(random, 16)};
    memcpy(field, &choices[random_below(random, COUNT(choices))], width);
}

static void mutate_head(uint64_t *random, file *head)
{
    uint32_t bytes;
    mutate(random, head->data + 8, head->bytes - 8);
    memcpy(&bytes, head->data + 12, 4);
    if (bytes < 12 || bytes > head->bytes) return;
    uint32_t crc = ev_crc(head->data + 12, bytes - 12);
    memcpy(head->data + 8, &crc, 4);
}

static uint8_t *columns_of(block_header *block, const file *segment, size_t *bytes)
{
    uint64_t start = (uint64_t)((uint8_t *)block - segment->data);
    uint64_t records = (uint64_t)block->count * block->record_bytes;
    *bytes = (uint64_t)block->count * ((block->space ? 12u : 8u) + (block->epoch_width & 15));
    if (records > segment->bytes) return NULL;
    start += (sizeof *block + records + 7) / 8 * 8;
    return start + *bytes <= segment->bytes ? segment->data + start : NULL;
}

static void mutate_block(uint64_t *random, file *segment)
{
    block_header *blocks[BLOCKS_MAX];
    size_t count = 0, bytes;
    for (size_t at = 0; at + sizeof **blocks <= segment->bytes && count < BLOCKS_MAX; at += 64)
        if (memcmp(segment->data + at, "EVBK", 4) == 0) blocks[count++] = (block_header *)(segment->data + at);
    if (!count) return;
    block_header *block = blocks[random_below(random, count)];
    uint8_t *columns = columns_of(block, segment, &bytes);
    if (columns && random_below(random, 2)) mutate(random, columns, bytes);
    else mutate(random, (uint8_t *)&block->serial, sizeof *block - offsetof(block_header, serial));
    if ((columns = columns_of(block, segment, &bytes))) block->columns_crc = ev_crc(columns, bytes);
    block->crc = ev_crc(&block->stamp, sizeof *block - offsetof(block_header, stamp));
}

static ev_status view(void *unused __attribute__((unused)), uint64_t segment, uint64_t offset,
                      const uint8_t **data, uint64_t *bytes)
{
    for (const file *f = files; f < files + file_count; f++) {
        if (!segment || strtoull(f->name, NULL, 10) != segment || offset >= f->bytes) continue;
        *data = f->data + offset;
        *bytes = f->bytes - offset;
        return EV_OK;
    }
    ev_set_error("no such bytes");
    return EV_CORRUPT;
}

static ev_status forget(void *unused __attribute__((unused)), uint64_t segment __attribute__((unused))) { return EV_OK; }

static void scan_all(ev_store *store, const ev_layout *layout, uint64_t version, uint64_t unless)
{
    static uint8_t records[64 * BLOB_BYTES];
    int64_t ids[64];
    ev_scan scan;
    if (ev_scan_begin(store, layout->space, layout->record_bytes, version, unless, &scan) != EV_OK) return;
    for (uint64_t count = 64; count && ev_scan_next(store, &scan, ids, records, &count) == EV_OK;) {}
    ev_scan_end(store);
}

static void use_table(ev_store *store, ev_table *table, int kind, const model *model, uint64_t *random)
{
    static uint8_t records[ROWS * BLOB_BYTES];
    bool found[ROWS];
    model_batch batch;
    ev_layout layout = model_layout(model, kind);
    if (ev_table_set_layout(table, &layout) != EV_OK) return;
    model_random_batch(random, &batch);
    ev_batch ids = {.ids = batch.ids, .count = (int64_t)batch.count};
    void *values = model_pack(kind, &batch, 0);
    ev_find(table, ids.ids, ids.count, found, records);
    if (kind == BLOB) ev_assign(table, ids.ids, ids.count, values, true, false);
    else ev_push(table, &ids, &(ev_update){.grads = values});
    ev_delete(table, ids.ids, ids.count / 4);
    scan_all(store, &layout, 0, 0);
    free(values);
}

static void use_versions(ev_store *store, const model *model, uint64_t *random)
{
    ev_head head;
    ev_layout layout = model_layout(model, (int)random_below(random, BLOB));
    OK(ev_head_of(store, &head));
    for (uint64_t i = 0; i < head.extent_count; i++) ev_audit(store, head.extents[i].number, &layout, 1, 1e6);
    for (uint64_t i = 0, number; i < head.version_count; i++) {
        bool answer;
        ev_counts_agree(store, head.versions[i].number, &answer);
        scan_all(store, &layout, head.versions[i].number, head.versions[random_below(random, i + 1)].number);
        ev_refresh(store, head.versions[i].number);
        if (random_below(random, 2)) ev_revert(store, head.versions[i].number);
        if (ev_checkpoint(store, "", "", false, &number) == EV_OK) ev_wait(store, number, true, &answer);
        if (random_below(random, 2)) ev_compact(store);
    }
    ev_head_free(&head);
}

static void use(ev_options options, const model *model, uint64_t *random)
{
    ev_store *store;
    ev_table *tables[TABLES];
    if (ev_open(&options, &store) != EV_OK) {
        refused++;
        return;
    }
    opened++;
    for (int kind = 0; kind < TABLES; kind++) {
        OK(ev_table_create(store, &tables[kind]));
        if (random_below(random, 4)) use_table(store, tables[kind], kind, model, random);
    }
    use_versions(store, model, random);
    for (int kind = 0; kind < TABLES; kind++) use_table(store, tables[kind], kind, model, random);
    for (int kind = 0; kind < TABLES; kind++) ev_table_free(tables[kind]);
    ev_free(store);
}

static void run_case(const disk *original, const model *model, const char *folder, uint64_t random)
{
    path_text path;
    file *head = NULL;
    file_count = 0;
    for (const event *e = original->events; e < original->events + original->count; e++) {
        if (e->kind != CREATE || strncmp(e->name, "HEAD.", 5) == 0) continue;
        CHECK(file_count < FILES_MAX);
        file *f = &files[file_count++];
        *f = (file){.data = memcpy(malloc(e[1].bytes), e[1].data, e[1].bytes), e[1].bytes};
        if (strcmp(strcpy(f->name, e->name), "HEAD") == 0) head = f;
    }
    for (uint64_t left = 1 + random_below(&random, 3); left--;) {
        file *f = random_below(&random, 4) ? &files[random_below(&random, file_count)] : head;
        (f == head ? mutate_head : mutate_block)(&random, f);
    }
    remove_folder(folder);
    CHECK(mkdir(folder, 0777) == 0);
    for (file *f = files; f < files + file_count; f++) write_file(join(path, folder, f->name), f->data, f->bytes);

    const ev_device memory = {.view = view, .remove = forget};
    use((ev_options){folder, &memory, .readonly = true}, model, &random);
    use((ev_options){folder, &memory, .readonly = true, .salvage = true}, model, &random);
    use((ev_options){folder, .keep = KEEP, .cache_bytes = random_below(&random, 2) << 20}, model, &random);
    while (file_count) free(files[--file_count].data);
    system_check_no_leaks();
}

static void make_store(script *run, disk *original)
{
    remove_folder(run->folder);
    for (int life = 0; life < 2; life++) {
        OK(script_open(run));
        for (int step = 0; step < 25; step++) OK(script_step(run));
        OK(script_check(run));
        OK(script_commit(run));
        script_close(run);
    }
    disk_load(original, run->folder);
}

int main(int argc, char **argv)
{
    uint64_t first, count;
    path_text folder;
    begin_test(argc, argv, &first, &count);
    for (uint64_t seed = first; seed < first + count;) {
        disk original = {0};
        script run = {scratch_folder(folder, "store"), EV_MMAP, .random = seed / CASES_OF_A_STORE};
        make_store(&run, &original);
        do {
            sprintf(doing, "seed %" PRIu64, seed);
            expect_progress();
            run_case(&original, run.history.versions[run.history.newest], folder, seed);
        } while (++seed % CASES_OF_A_STORE && seed < first + count);
        history_shorten(&run.history, 0);
        disk_shorten(&original, 0);
    }
    remove_folder(folder);
    CHECK(count < CASES_OF_A_STORE || (opened > count && refused > 0));
    printf("fuzz: %" PRIu64 " changed stores; %" PRIu64 " openings passed, %" PRIu64 " were refused\n", count, opened, refused);
}
