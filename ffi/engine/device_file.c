/* The `mmap` and `pmem` devices. No descriptor stays open, so a store may have any number of
 * files. A segment's mapping keeps its inode alive, and with it any error that a sync must report.
 *
 * Writing over pages that are already cached and mapped is several times cheaper than getting new
 * ones. So a dead segment's file becomes a spare, and then a new segment, unless a reader has it:
 * a reader's mapping holds a shared lock. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "files.h"
#include "log.h"

/* Spares may take one part in this many of what the segments do. */
#define SPARE_SHARE 5

typedef struct {
    uint64_t segment;
    uint8_t *start; /* Of EV_SEGMENT_BYTES_MAX, so that it never moves as the file grows. */
    uint64_t bytes; /* The file's length when it was last viewed. */
} mapping;

typedef struct {
    const char *folder;
    ev_backend backend;
    bool readonly;
    /* These three are the appending thread's. */
    bool refuses_direct;
    uint64_t reused_segment,
        reused_bytes;      /* The last one, if it was a spare, and its true length. */
    pthread_mutex_t mutex; /* For the rest. */
    EV_VECTOR(mapping) mappings, spares;
    EV_VECTOR(uint64_t) unsynced;
    bool has_new_names;
} file_device;

static const char *spare_path(ev_path path, const file_device *device, uint64_t segment)
{
    snprintf(path, sizeof(ev_path), "%s/%010" PRIu64 ".spare", device->folder, segment);
    return path;
}

static void delete_spare(const file_device *device, mapping spare)
{
    ev_path path;
    munmap(spare.start, EV_SEGMENT_BYTES_MAX);
    unlink(
        spare_path(path, device, spare.segment)); /* If this fails, the next writer deletes it. */
}

/* Cut off what the last segment did not overwrite. To a reader it is only a torn tail. */
static void finish_reuse(file_device *device)
{
    ev_path path;
    if (device->reused_segment &&
        truncate(ev_segment_path(path, device->folder, device->reused_segment),
                 (off_t)device->reused_bytes)) {
        /* It is compacted away already, or the next writer will cut it. */
    }
    device->reused_segment = 0;
}

static void reuse_spare(file_device *device, uint64_t segment, const char *path)
{
    ev_path old;
    pthread_mutex_lock(&device->mutex);
    mapping *spare = device->spares.count ? &device->spares.items[device->spares.count - 1] : NULL;
    if (spare && EV_RESERVE(device->mappings, 1) == EV_OK &&
        rename(spare_path(old, device, spare->segment), path) == 0) {
        EV_APPEND(device->mappings) = (mapping){segment, spare->start, spare->bytes};
        device->spares.count--;
        device->reused_segment = segment;
    }
    pthread_mutex_unlock(&device->mutex);
}

static ev_status write_bytes(file_device *device, const char *path, uint64_t offset,
                             const uint8_t *data, uint64_t bytes, bool rarely_read)
{
    if (device->backend == EV_PMEM) return ev_pmem_write(path, offset, data, bytes);
    /* Past the page cache is several times cheaper, where the file system allows it. */
    if (rarely_read && !device->refuses_direct) {
        ev_status status = ev_write_file(path, O_DIRECT, offset, data, bytes);
        if (status == EV_OK || errno != EINVAL) return status;
        device->refuses_direct = true;
    }
    return ev_write_file(path, 0, offset, data, bytes);
}

static ev_status append(void *context, uint64_t segment, uint64_t offset, const uint8_t *data,
                        uint64_t bytes, bool rarely_read)
{
    file_device *device = context;
    ev_path path;
    ev_segment_path(path, device->folder, segment);
    if (offset == 0) finish_reuse(device);
    if (offset == 0 && (!rarely_read || device->backend == EV_PMEM))
        reuse_spare(device, segment, path);
    device->reused_bytes = offset + bytes;
    EV_TRY(write_bytes(device, path, offset, data, bytes, rarely_read));
    pthread_mutex_lock(&device->mutex);
    size_t count = device->unsynced.count;
    ev_status status = EV_RESERVE(device->unsynced, 1);
    if (status == EV_OK && (!count || device->unsynced.items[count - 1] != segment))
        EV_APPEND(device->unsynced) = segment;
    device->has_new_names |= offset == 0;
    pthread_mutex_unlock(&device->mutex);
    return status;
}

static size_t find_mapping(const file_device *device, uint64_t segment)
{
    size_t after = device->mappings.count;
    while (after && device->mappings.items[after - 1].segment != segment) after--;
    return after - 1;
}

static ev_status map(file_device *device, uint64_t segment, int fd, const char *path,
                     uint64_t bytes, uint8_t **start)
{
    size_t at = find_mapping(device, segment);
    if (at != SIZE_MAX) {
        *start = device->mappings.items[at].start;
        device->mappings.items[at].bytes = bytes;
        return EV_OK;
    }
    /* The writer may have made a spare of it since it was opened. Its name is never used again. */
    if (device->readonly && ((flock(fd, LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK) ||
                             (access(path, F_OK) != 0 && errno == ENOENT)))
        return ev_fail(EV_CORRUPT, "%s is missing", path);
    EV_TRY(EV_RESERVE(device->mappings, 1));
    *start = mmap(NULL, EV_SEGMENT_BYTES_MAX, PROT_READ, MAP_SHARED, fd, 0);
    if (*start == MAP_FAILED) return ev_fail_errno("map", path);
    /* The engine asks for what it will read; guessing would only read a row's neighbours. */
    madvise(*start, EV_SEGMENT_BYTES_MAX, MADV_RANDOM);
    madvise(*start, EV_SEGMENT_BYTES_MAX, MADV_DONTFORK);
    EV_APPEND(device->mappings) = (mapping){segment, *start, bytes};
    return EV_OK;
}

static ev_status view(void *context, uint64_t segment, uint64_t offset, const uint8_t **data,
                      uint64_t *bytes)
{
    file_device *device = context;
    ev_path path;
    int fd = open(ev_segment_path(path, device->folder, segment), O_RDONLY | O_CLOEXEC);
    if (fd < 0 && errno == ENOENT) return ev_fail(EV_CORRUPT, "%s is missing", path);
    if (fd < 0) return ev_fail_errno("open", path);

    struct stat file;
    uint8_t *start = NULL;
    ev_status status = fstat(fd, &file) == 0 ? EV_OK : ev_fail_errno("measure", path);
    uint64_t length = status == EV_OK ? EV_MIN((uint64_t)file.st_size, EV_SEGMENT_BYTES_MAX) : 0;
    if (status == EV_OK && length <= offset) status = ev_fail(EV_CORRUPT, "%s is cut short", path);
    pthread_mutex_lock(&device->mutex);
    if (status == EV_OK) status = map(device, segment, fd, path, length, &start);
    pthread_mutex_unlock(&device->mutex);
    close(fd);
    EV_TRY(status);
    *data = start + offset;
    *bytes = length - offset;
    return EV_OK;
}

static ev_status sync_segments(void *context)
{
    file_device *device = context;
    pthread_mutex_lock(&device->mutex);
    uint64_t *segments = device->unsynced.items;
    size_t count = device->unsynced.count;
    bool has_new_names = device->has_new_names;
    memset(&device->unsynced, 0, sizeof device->unsynced);
    device->has_new_names = false;
    pthread_mutex_unlock(&device->mutex);

    ev_path path;
    ev_status status = EV_OK;
    for (size_t i = 0; i < count && status == EV_OK; i++)
        status = ev_sync_path(ev_segment_path(path, device->folder, segments[i]));
    free(segments);
    EV_TRY(status);
    return has_new_names ? ev_sync_path(device->folder) : EV_OK;
}

/* Rename a dead segment's file, if nobody else can be reading it. */
static bool make_spare(const file_device *device, uint64_t segment)
{
    ev_path path, spare;
    struct stat file;
    int fd = open(ev_segment_path(path, device->folder, segment), O_RDWR | O_CLOEXEC);
    if (fd < 0) return false;
    bool is_spare = flock(fd, LOCK_EX | LOCK_NB) == 0 && fstat(fd, &file) == 0 &&
                    file.st_nlink == 1 && rename(path, spare_path(spare, device, segment)) == 0;
    flock(fd, LOCK_UN); /* A child forked just now has the descriptor too. */
    close(fd);
    return is_spare;
}

/* Take a spare that there is no room for, or with `all` any. */
static bool take_excess_spare(file_device *device, bool all, mapping *spare)
{
    pthread_mutex_lock(&device->mutex);
    uint64_t used = 0, spared = 0;
    for (size_t i = 0; i < device->mappings.count; i++) used += device->mappings.items[i].bytes;
    for (size_t i = 0; i < device->spares.count; i++) spared += device->spares.items[i].bytes;
    bool is_excess = device->spares.count && (all || spared > used / SPARE_SHARE);
    if (is_excess) {
        *spare = device->spares.items[0];
        EV_REMOVE(device->spares, 0);
    }
    pthread_mutex_unlock(&device->mutex);
    return is_excess;
}

static ev_status remove_segment(void *context, uint64_t segment)
{
    file_device *device = context;
    mapping dead = {0}, excess;
    pthread_mutex_lock(&device->mutex);
    size_t at = find_mapping(device, segment);
    if (at != SIZE_MAX) {
        dead = device->mappings.items[at];
        EV_REMOVE(device->mappings, at);
    }
    bool is_spare = dead.start && !device->readonly && EV_RESERVE(device->spares, 1) == EV_OK &&
                    make_spare(device, segment);
    if (is_spare) EV_APPEND(device->spares) = dead;
    pthread_mutex_unlock(&device->mutex);
    while (take_excess_spare(device, segment == EV_SPARE_SPACE, &excess))
        delete_spare(device, excess);
    if (is_spare) return EV_OK;

    ev_path path;
    if (dead.start) munmap(dead.start, EV_SEGMENT_BYTES_MAX);
    if (device->readonly || segment == EV_SPARE_SPACE ||
        unlink(ev_segment_path(path, device->folder, segment)) == 0)
        return EV_OK;
    return errno == ENOENT ? EV_OK : ev_fail_errno("delete", path);
}

static int by_number(const void *number, const void *extent)
{
    uint64_t a = *(const uint64_t *)number, b = ((const ev_extent *)extent)->number;
    return (a > b) - (a < b);
}

static ev_status trim(file_device *device, const char *name, const ev_extent *extents,
                      uint64_t count)
{
    ev_path path, expected;
    uint64_t segment = strtoull(name, NULL, 10);
    if (strcmp(ev_join(path, device->folder, name), spare_path(expected, device, segment)) == 0)
        return unlink(path) == 0 ? EV_OK : ev_fail_errno("delete", path);
    if (strcmp(path, ev_segment_path(expected, device->folder, segment)) != 0)
        return EV_OK; /* Not ours. */
    const ev_extent *extent = bsearch(&segment, extents, count, sizeof *extents, by_number);
    if (!extent) return remove_segment(device, segment);

    struct stat file;
    if (stat(path, &file) != 0) return ev_fail_errno("measure", path);
    if ((uint64_t)file.st_size > extent->bytes && truncate(path, (off_t)extent->bytes) != 0)
        return ev_fail_errno("cut the torn tail of", path);
    return EV_OK;
}

static ev_status keep_only(void *context, const ev_extent *extents, uint64_t count)
{
    file_device *device = context;
    DIR *folder = opendir(device->folder);
    if (!folder) return ev_fail_errno("list", device->folder);
    ev_status status = EV_OK;
    for (struct dirent *entry; status == EV_OK && (errno = 0, entry = readdir(folder));)
        status = trim(device, entry->d_name, extents, count);
    if (status == EV_OK && errno) status = ev_fail_errno("list", device->folder);
    closedir(folder);
    return status;
}

ev_status ev_file_device_open(ev_device *device, const char *folder, ev_backend backend,
                              bool readonly)
{
    if (backend == EV_PMEM && !readonly) EV_TRY(ev_pmem_load());
    file_device *files = malloc(sizeof *files);
    if (!files) return ev_out_of_memory();
    *files = (file_device){.folder = folder, .backend = backend, .readonly = readonly};
    pthread_mutex_init(&files->mutex, NULL);
    *device = (ev_device){files, append, view, sync_segments, remove_segment, keep_only, NULL};
    return EV_OK;
}

void ev_file_device_close(ev_device *device)
{
    file_device *files = device->context;
    if (!files) return;
    finish_reuse(files);
    for (size_t i = 0; i < files->spares.count; i++) delete_spare(files, files->spares.items[i]);
    free(files->spares.items);
    for (size_t i = 0; i < files->mappings.count; i++)
        munmap(files->mappings.items[i].start, EV_SEGMENT_BYTES_MAX);
    free(files->mappings.items);
    free(files->unsynced.items);
    free(files);
    device->context = NULL;
}
