/* Appending to persistent memory through PMDK's libpmem2. It is loaded at run time, and declared
 * here, so that the engine builds and runs without it. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include "files.h"

enum { GRANULARITY_PAGE = 2 };
enum { COPY_NO_DRAIN = 1 << 0, COPY_NON_TEMPORAL = 1 << 1, COPY_NO_FLUSH = 1 << 5 };

typedef struct pmem2_config config;
typedef struct pmem2_source source;
typedef struct pmem2_map map;
typedef void *(*copy_function)(void *to, const void *from, size_t bytes, unsigned flags);
typedef void (*drain_function)(void);

#define FUNCTIONS(X)                                               \
    X(int, config_new, (config **))                                \
    X(int, config_delete, (config **))                             \
    X(int, config_set_offset, (config *, size_t))                  \
    X(int, config_set_length, (config *, size_t))                  \
    X(int, config_set_required_store_granularity, (config *, int)) \
    X(int, source_from_fd, (source **, int))                       \
    X(int, source_delete, (source **))                             \
    X(int, map_new, (map **, const config *, const source *))      \
    X(int, map_delete, (map **))                                   \
    X(void *, map_get_address, (map *))                            \
    X(int, map_get_store_granularity, (map *))                     \
    X(copy_function, get_memcpy_fn, (map *))                       \
    X(drain_function, get_drain_fn, (map *))                       \
    X(const char *, errormsg, (void))

static struct {
#define DECLARE(result, name, arguments) result(*name) arguments;
    FUNCTIONS(DECLARE)
    bool loaded;
} pmem2;

static void load(void)
{
    void *library = dlopen("libpmem2.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) return;
#define RESOLVE(result, name, arguments) \
    if (!(pmem2.name = (result(*) arguments)dlsym(library, "pmem2_" #name))) return;
    FUNCTIONS(RESOLVE)
    pmem2.loaded = true;
}

ev_status ev_pmem_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (pmem2.loaded) return EV_OK;
    return ev_fail(EV_REFUSED, "the pmem backend needs PMDK's libpmem2: install libpmem2-1 or "
                               "libpmem2-dev (Debian, Ubuntu), or libpmem2 (Fedora)");
}

static void copy(map *map, uint64_t offset, const uint8_t *data, uint64_t bytes)
{
    uint8_t *to = (uint8_t *)pmem2.map_get_address(map) + offset;
    if (pmem2.map_get_store_granularity(map) == GRANULARITY_PAGE) {
        /* Here a flush is an msync, which aborts the process if it fails. The commit's sync does
         * the same work, and reports its errors. */
        pmem2.get_memcpy_fn(map)(to, data, bytes, COPY_NO_FLUSH);
        return;
    }
    /* The copy flushes whatever it could not store past the cache. */
    pmem2.get_memcpy_fn(map)(to, data, bytes, COPY_NON_TEMPORAL | COPY_NO_DRAIN);
    pmem2.get_drain_fn(map)();
}

static ev_status map_and_copy(int fd, const char *path, uint64_t offset, const uint8_t *data,
                              uint64_t bytes)
{
    uint64_t page = (uint64_t)getpagesize(), start = offset / page * page;
    uint64_t length = ev_round_up(offset + bytes, page) - start;
    /* A store to a page that the file system cannot supply would be a SIGBUS. */
    if ((errno = posix_fallocate(fd, (off_t)start, (off_t)length)))
        return ev_fail_errno("extend", path);

    config *config = NULL;
    source *source = NULL;
    map *map = NULL;
    bool failed = pmem2.config_new(&config) || pmem2.config_set_offset(config, start) ||
                  pmem2.config_set_length(config, length) ||
                  pmem2.config_set_required_store_granularity(config, GRANULARITY_PAGE) ||
                  pmem2.source_from_fd(&source, fd) || pmem2.map_new(&map, config, source);
    ev_status status = failed ? ev_fail(EV_IO, "cannot map %s: %s", path, pmem2.errormsg()) : EV_OK;
    if (!failed) copy(map, offset - start, data, bytes);
    if (map) pmem2.map_delete(&map);
    if (source) pmem2.source_delete(&source);
    if (config) pmem2.config_delete(&config);
    return status;
}

ev_status ev_pmem_write(const char *path, uint64_t offset, const uint8_t *data, uint64_t bytes)
{
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (fd < 0) return ev_fail_errno("create", path);
    ev_status status = map_and_copy(fd, path, offset, data, bytes);
    close(fd);
    return status;
}
