#include "system.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define DESCRIPTORS_MAX 1024

/* Held over each traced call, so that the trace has the order in which they took effect. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static disk *trace;
static const char *traced_folder;
static sync_kind ignored;
static _Thread_local bool has_just_renamed;
static struct {
    enum { UNTRACED, PARENT, FOLDER, HEAD, SEGMENT } kind;
    int file;
    off_t mapped_from, mapped_bytes; /* What libpmem2 is storing to. */
} descriptors[DESCRIPTORS_MAX];

static _Atomic uint64_t calls, failing_call, reuses;
static _Atomic bool failure_lasts;
static const char *_Atomic failed_call;
static _Atomic int64_t allocations, open_files, mapped_bytes;

void system_trace(disk *disk, const char *folder)
{
    trace = disk;
    traced_folder = folder;
}

void system_add(event added)
{
    pthread_mutex_lock(&mutex);
    if (trace) disk_add(trace, added);
    pthread_mutex_unlock(&mutex);
}

void system_ignore(sync_kind kind) { ignored = kind; }

void system_fail(uint64_t number, bool lasting)
{
    failing_call = 0;
    calls = 0;
    if (number) failed_call = NULL;
    failure_lasts = lasting;
    failing_call = number;
}

const char *system_failed(void) { return failed_call; }

uint64_t system_reuses(void) { return reuses; }

void system_check_no_leaks(void)
{
    CHECK(allocations == 0);
    CHECK(open_files == 0);
    CHECK(mapped_bytes == 0);
}

static bool fails(const char *call, int error)
{
    uint64_t failing = failing_call, number = ++calls;
    if (!failing || number < failing || (number > failing && !failure_lasts)) return false;
    if (number == failing) failed_call = call;
    errno = error;
    return true;
}

/* What follows the traced folder in a path; NULL for any other path. */
static const char *traced_name(const char *path)
{
    size_t length = trace ? strlen(traced_folder) : 0;
    if (!trace || strncmp(path, traced_folder, length) != 0) return NULL;
    return path + length + (path[length] == '/');
}

static int unlock_after(int result)
{
    pthread_mutex_unlock(&mutex);
    return result;
}

static void trace_open(int fd, const char *name, int flags)
{
    CHECK(fd < DESCRIPTORS_MAX);
    memset(&descriptors[fd], 0, sizeof *descriptors);
    if (!name) return;
    if (!*name || strcmp(name, "..") == 0) {
        descriptors[fd].kind = *name ? PARENT : FOLDER;
        return;
    }
    if (disk_file(trace, name) < 0) disk_add_named(trace, CREATE, name, "");
    descriptors[fd].kind = strncmp(name, "HEAD", 4) == 0 ? HEAD : SEGMENT;
    descriptors[fd].file = disk_file(trace, name);
    if (flags & O_TRUNC) disk_add(trace, (event){TRUNCATE, .file = descriptors[fd].file});
}

int __wrap_open(const char *path, int flags, mode_t mode)
{
    if (fails("open", EMFILE)) return -1;
    pthread_mutex_lock(&mutex);
    /* Whether a file system in memory takes O_DIRECT depends on the kernel. */
    int fd = open(path, flags & ~O_DIRECT, mode);
    if (fd >= 0) trace_open(fd, traced_name(path), flags);
    open_files += fd >= 0;
    return unlock_after(fd);
}

int __wrap_close(int fd)
{
    pthread_mutex_lock(&mutex);
    if (descriptors[fd].kind && descriptors[fd].mapped_bytes) {
        event write = {WRITE, descriptors[fd].file, .offset = (uint64_t)descriptors[fd].mapped_from};
        write.data = malloc(write.bytes = (uint64_t)descriptors[fd].mapped_bytes);
        CHECK(pread(fd, write.data, write.bytes, (off_t)write.offset) == (ssize_t)write.bytes);
        disk_add(trace, write);
        free(write.data);
    }
    CHECK(unlock_after(close(fd)) == 0);
    open_files--;
    return fails("close", EIO) ? -1 : 0;
}

ssize_t __wrap_pwrite(int fd, const void *data, size_t bytes, off_t offset)
{
    bool is_failing = fails("pwrite", ENOSPC);
    if (is_failing) bytes /= 2;
    pthread_mutex_lock(&mutex);
    CHECK(pwrite(fd, data, bytes, offset) == (ssize_t)bytes);
    if (descriptors[fd].kind)
        disk_add(trace, (event){WRITE, descriptors[fd].file, .offset = (uint64_t)offset, bytes, (uint8_t *)data});
    pthread_mutex_unlock(&mutex);
    if (is_failing) errno = ENOSPC;
    return is_failing ? -1 : (ssize_t)bytes;
}

int __wrap_posix_fallocate(int fd, off_t offset, off_t bytes)
{
    if (fails("posix_fallocate", ENOSPC)) return ENOSPC;
    descriptors[fd].mapped_from = offset;
    descriptors[fd].mapped_bytes = bytes;
    return posix_fallocate(fd, offset, bytes);
}

static sync_kind kind_of_sync(int fd)
{
    switch (descriptors[fd].kind) {
    case PARENT: return OF_PARENT_AT_CREATION;
    case HEAD: return OF_HEAD;
    case SEGMENT: return OF_SEGMENT;
    default:
        if (has_just_renamed) return OF_FOLDER_AFTER_RENAME;
        return gettid() == getpid() ? OF_FOLDER_AT_RECOVERY : OF_FOLDER_AFTER_NEW_SEGMENT;
    }
}

int __wrap_fsync(int fd)
{
    /* A sync takes a while, and callers go on meanwhile. */
    if (trace) usleep(50);
    bool is_failing = fails("fsync", EIO);
    pthread_mutex_lock(&mutex);
    unsigned kind = descriptors[fd].kind;
    if (kind >= HEAD && kind_of_sync(fd) != ignored)
        disk_add(trace, (event){is_failing ? SYNC_FILE_FAILED : SYNC_FILE, .file = descriptors[fd].file});
    else if (kind && !is_failing && kind_of_sync(fd) != ignored)
        disk_add(trace, (event){.kind = kind == PARENT ? SYNC_PARENT : SYNC_FOLDER});
    has_just_renamed = false;
    return unlock_after(is_failing ? -1 : 0);
}

int __wrap_rename(const char *from, const char *to)
{
    if (fails("rename", EIO)) return -1;
    pthread_mutex_lock(&mutex);
    int result = rename(from, to);
    if (result == 0 && traced_name(from)) disk_add_named(trace, RENAME, traced_name(from), traced_name(to));
    has_just_renamed = strstr(to, "HEAD");
    reuses += result == 0 && trace && strstr(to, ".log");
    return unlock_after(result);
}

int __wrap_unlink(const char *path)
{
    if (fails("unlink", EIO)) return -1;
    pthread_mutex_lock(&mutex);
    int result = unlink(path);
    if (result == 0 && traced_name(path)) disk_add_named(trace, DELETE, traced_name(path), "");
    return unlock_after(result);
}

int __wrap_truncate(const char *path, off_t bytes)
{
    if (fails("truncate", EIO)) return -1;
    pthread_mutex_lock(&mutex);
    int result = truncate(path, bytes);
    if (result == 0 && traced_name(path))
        disk_add(trace, (event){TRUNCATE, disk_file(trace, traced_name(path)), .offset = (uint64_t)bytes});
    return unlock_after(result);
}

ssize_t __wrap_read(int fd, void *data, size_t bytes) { return fails("read", EIO) ? -1 : read(fd, data, bytes); }
int __wrap_stat(const char *path, struct stat *file) { return fails("stat", EIO) ? -1 : stat(path, file); }
int __wrap_fstat(int fd, struct stat *file) { return fails("fstat", EIO) ? -1 : fstat(fd, file); }
struct dirent *__wrap_readdir(DIR *listing) { return fails("readdir", EIO) ? NULL : readdir(listing); }

int __wrap_access(const char *path, int mode) { return fails("access", EIO) ? -1 : access(path, mode); }

/* A reader goes on without its lock, as it must on a file system that has none. */
int __wrap_flock(int fd, int kind) { return kind & LOCK_EX && fails("flock", ENOLCK) ? -1 : flock(fd, kind); }

DIR *__wrap_opendir(const char *path)
{
    DIR *listing = fails("opendir", EMFILE) ? NULL : opendir(path);
    open_files += listing != NULL;
    return listing;
}

int __wrap_closedir(DIR *listing)
{
    open_files--;
    return closedir(listing);
}

void *__wrap_mmap(void *at, size_t bytes, int protection, int flags, int fd, off_t offset)
{
    void *start = fails("mmap", ENOMEM) ? MAP_FAILED : mmap(at, bytes, protection, flags, fd, offset);
    if (start != MAP_FAILED) mapped_bytes += (int64_t)bytes;
    return start;
}

int __wrap_munmap(void *start, size_t bytes)
{
    mapped_bytes -= (int64_t)bytes;
    return munmap(start, bytes);
}

/* Clearing huge pages would be most of the cost of opening thousands of tiny stores. */
int __wrap_madvise(void *start, size_t bytes, int advice)
{
    return advice == MADV_HUGEPAGE ? 0 : madvise(start, bytes, advice);
}

typedef struct {
    void *(*run)(void *);
    void *context;
} thread_start;

static _Thread_local bool is_hurried;
static _Thread_local time_t seconds_ahead;

static void *run_hurried(void *context)
{
    thread_start start = *(thread_start *)context;
    free(context);
    is_hurried = true;
    return start.run(start.context);
}

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *), void *context)
{
    if (fails("pthread_create", EAGAIN)) return EAGAIN;
    thread_start *start = malloc(sizeof *start);
    *start = (thread_start){run, context};
    return pthread_create(thread, attributes, run_hurried, start);
}

/* The clocks of the engine's own threads race ahead. Each of their turns under the lock then ends
 * at its first chance, so that callers get in at every such point, even in a tiny store. */
int __wrap_clock_gettime(clockid_t clock, struct timespec *now)
{
    int result = clock_gettime(clock, now);
    now->tv_sec += seconds_ahead += is_hurried;
    return result;
}

static void *counted(void *memory)
{
    allocations += memory != NULL;
    return memory;
}

void *__wrap_malloc(size_t bytes) { return fails("malloc", ENOMEM) ? NULL : counted(malloc(bytes)); }
void *__wrap_calloc(size_t count, size_t bytes) { return fails("calloc", ENOMEM) ? NULL : counted(calloc(count, bytes)); }
char *__wrap_strdup(const char *text) { return fails("strdup", ENOMEM) ? NULL : counted(strdup(text)); }

void *__wrap_aligned_alloc(size_t alignment, size_t bytes)
{
    return fails("aligned_alloc", ENOMEM) ? NULL : counted(aligned_alloc(alignment, bytes));
}

void *__wrap_realloc(void *memory, size_t bytes)
{
    if (fails("realloc", ENOMEM)) return NULL;
    return memory ? realloc(memory, bytes) : counted(malloc(bytes));
}

void __wrap_free(void *memory)
{
    allocations -= memory != NULL;
    free(memory);
}
