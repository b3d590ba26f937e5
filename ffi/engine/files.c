#include "files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

const char *ev_join(ev_path path, const char *folder, const char *name)
{
    snprintf(path, sizeof(ev_path), "%s/%s", folder, name);
    return path;
}

const char *ev_segment_path(ev_path path, const char *folder, uint64_t segment)
{
    snprintf(path, sizeof(ev_path), "%s/%010" PRIu64 ".log", folder, segment);
    return path;
}

static ev_status close_after(int fd, ev_status status, const char *path)
{
    if (close(fd) != 0 && status == EV_OK) return ev_fail_errno("close", path);
    return status;
}

ev_status ev_write_file(const char *path, int flags, uint64_t offset, const uint8_t *data,
                        uint64_t bytes)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0666);
    if (fd < 0) return ev_fail_errno("create", path);
    ev_status status = EV_OK;
    for (uint64_t done = 0; done < bytes && status == EV_OK;) {
        ssize_t written = pwrite(fd, data + done, bytes - done, (off_t)(offset + done));
        if (written >= 0) done += (uint64_t)written;
        else if (errno != EINTR) status = ev_fail_errno("write", path);
    }
    int error = errno;
    status = close_after(fd, status, path);
    errno = error;
    return status;
}

ev_status ev_sync_path(const char *path)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return ev_fail_errno("open", path);
    return close_after(fd, fsync(fd) == 0 ? EV_OK : ev_fail_errno("sync", path), path);
}
