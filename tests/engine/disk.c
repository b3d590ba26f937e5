#include "disk.h"

#include <dirent.h>
#include <sys/stat.h>

#define SECTOR 512
#define NAMES_MAX 512

int disk_file(const disk *disk, const char *name)
{
    for (size_t i = disk->count; i--;) {
        const event *e = &disk->events[i];
        if (e->kind == RENAME && strcmp(e->new_name, name) == 0) return e->file;
        if (e->kind >= CREATE && e->kind <= DELETE && strcmp(e->name, name) == 0)
            return e->kind == CREATE ? e->file : -1;
    }
    return -1;
}

void disk_add(disk *disk, event added)
{
    if (disk->count % 256 == 0) disk->events = realloc(disk->events, (disk->count + 256) * sizeof added);
    if (added.data) added.data = memcpy(malloc(added.bytes + 1), added.data, added.bytes);
    disk->events[disk->count++] = added;
}

void disk_add_named(disk *disk, event_kind kind, const char *name, const char *new_name)
{
    event added = {kind, .file = kind == CREATE ? (int)disk->count : disk_file(disk, name)};
    CHECK(added.file >= 0 && strlen(name) < sizeof added.name && strlen(new_name) < sizeof added.name);
    strcpy(added.name, name);
    strcpy(added.new_name, new_name);
    disk_add(disk, added);
}

void disk_shorten(disk *disk, size_t count)
{
    while (disk->count > count) free(disk->events[--disk->count].data);
    if (count) return;
    free(disk->events);
    disk->events = NULL;
}

void disk_load(disk *disk, const char *folder)
{
    DIR *listing = opendir(folder);
    if (!listing) return;
    disk_add(disk, (event){.kind = MAKE_FOLDER});
    disk_add(disk, (event){.kind = SYNC_PARENT});
    for (struct dirent *entry; (entry = readdir(listing));) {
        if (entry->d_name[0] == '.') continue;
        path_text path;
        event write = {WRITE, .file = (int)disk->count};
        write.data = read_file(join(path, folder, entry->d_name), &write.bytes);
        disk_add_named(disk, CREATE, entry->d_name, "");
        disk_add(disk, write);
        disk_add(disk, (event){SYNC_FILE, .file = write.file});
        free(write.data);
    }
    disk_add(disk, (event){.kind = SYNC_FOLDER});
    closedir(listing);
}

const void *disk_note(const disk *disk, size_t count)
{
    while (count--)
        if (disk->events[count].kind == NOTE) return disk->events[count].data;
    return NULL;
}

/* Mark the events that a later sync covers. */
static bool *find_durable(const event *events, size_t count)
{
    bool *durable = calloc(count + 1, 1), *is_synced = calloc(count + 1, 1);
    bool parent_is_synced = false, folder_is_synced = false;
    for (size_t i = count; i--;) {
        const event *e = &events[i];
        parent_is_synced |= e->kind == SYNC_PARENT;
        folder_is_synced |= e->kind == SYNC_FOLDER;
        if (e->kind == SYNC_FILE || e->kind == SYNC_FILE_FAILED) is_synced[e->file] = e->kind == SYNC_FILE;
        durable[i] = e->kind < CREATE ? parent_is_synced : e->kind < WRITE ? folder_is_synced : is_synced[e->file];
    }
    free(is_synced);
    return durable;
}

/* One crash. Its odds, in quarters, go from losing all that is unsynced to losing none. */
typedef struct {
    const event *events;
    size_t count;
    const bool *durable;
    uint64_t *random;
    uint64_t name_odds, data_odds;
} crash;

static bool survives(const crash *crash, size_t i, uint64_t odds)
{
    return !crash->random || crash->durable[i] || random_below(crash->random, 4) < odds;
}

typedef struct {
    uint8_t *data;
    size_t bytes;
} contents;

static void resize(contents *file, size_t bytes)
{
    file->data = realloc(file->data, bytes + SECTOR);
    if (bytes > file->bytes) memset(file->data + file->bytes, 0, bytes - file->bytes);
    file->bytes = bytes;
}

static void tear(contents *file, const event *write, uint64_t *random)
{
    uint64_t end = write->offset + random_below(random, write->bytes + 1);
    if (random_below(random, 2)) end = write->offset + write->bytes;
    if (end > file->bytes) resize(file, end);
    for (uint64_t at = write->offset; at < end; at = at / SECTOR * SECTOR + SECTOR) {
        uint64_t fate = random_below(random, 8), bytes = SECTOR - at % SECTOR;
        if (fate == 0) random_fill(random, file->data + at / SECTOR * SECTOR, SECTOR);
        if (fate > 2) memcpy(file->data + at, write->data + (at - write->offset), bytes < end - at ? bytes : end - at);
    }
}

static void build_file(const crash *crash, int number, const char *path)
{
    contents file = {0};
    resize(&file, 0);
    for (size_t i = (size_t)number; i < crash->count; i++) {
        const event *e = &crash->events[i];
        if (e->file != number || (e->kind != WRITE && e->kind != TRUNCATE)) continue;
        bool is_kept = survives(crash, i, crash->data_odds);
        if (e->kind == TRUNCATE) {
            if (is_kept) resize(&file, e->offset);
        } else if (is_kept) {
            if (e->offset + e->bytes > file.bytes) resize(&file, e->offset + e->bytes);
            memcpy(file.data + e->offset, e->data, e->bytes);
        } else if (random_below(crash->random, 2)) {
            tear(&file, e, crash->random);
        }
    }
    write_file(path, file.data, file.bytes);
    free(file.data);
}

typedef struct {
    const char *names[NAMES_MAX];
    int files[NAMES_MAX];
    size_t count;
} entries;

static void set_entry(entries *entries, const char *name, int file)
{
    size_t at = 0;
    while (at < entries->count && strcmp(entries->names[at], name) != 0) at++;
    CHECK(at < NAMES_MAX);
    entries->count += at == entries->count;
    entries->names[at] = name;
    entries->files[at] = file;
}

void disk_crash(const disk *disk, size_t count, uint64_t *random, const char *folder)
{
    bool *durable = find_durable(disk->events, count), exists = false;
    crash crash = {disk->events, count, durable, random, 4, 4};
    if (random) crash.name_odds = random_below(random, 5), crash.data_odds = random_below(random, 5);

    entries entries = {0};
    for (size_t i = 0; i < count; i++) {
        const event *e = &disk->events[i];
        if (e->kind > DELETE || !survives(&crash, i, crash.name_odds)) continue;
        exists |= e->kind == MAKE_FOLDER;
        if (e->kind >= CREATE) set_entry(&entries, e->name, e->kind == CREATE ? e->file : -1);
        if (e->kind == RENAME) set_entry(&entries, e->new_name, e->file);
    }
    remove_folder(folder);
    if (exists) CHECK(mkdir(folder, 0777) == 0);
    for (size_t i = 0; exists && i < entries.count; i++) {
        path_text path;
        if (entries.files[i] >= 0) build_file(&crash, entries.files[i], join(path, folder, entries.names[i]));
    }
    free(durable);
}

void disk_check_complete(const disk *traced, const char *folder)
{
    path_text rebuilt, path;
    disk real = {0};
    disk_load(&real, folder);
    disk_crash(traced, traced->count, NULL, scratch_folder(rebuilt, "rebuilt"));
    for (const event *e = real.events; e < real.events + real.count; e++) {
        if (e->kind != CREATE) continue;
        size_t bytes;
        uint8_t *data = read_file(join(path, rebuilt, e->name), &bytes);
        if (bytes != e[1].bytes || memcmp(data, e[1].data, bytes) != 0)
            fail(__FILE__, __LINE__, "%s was changed by a call that system.c does not wrap", e->name);
        free(data);
    }
    disk_shorten(&real, 0);
    remove_folder(rebuilt);
}
