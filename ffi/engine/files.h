/* Files: the calls that the head and the file devices share, and those devices. */
#ifndef EV_FILES_H
#define EV_FILES_H

#include <limits.h>

#include "base.h"

typedef char ev_path[PATH_MAX + 64];

const char *ev_join(ev_path path, const char *folder, const char *name);
const char *ev_segment_path(ev_path path, const char *folder, uint64_t segment);
/* Write at `offset`, creating the file if need be. `flags` are added to those of `open`. */
ev_status ev_write_file(const char *path, int flags, uint64_t offset, const uint8_t *data,
                        uint64_t bytes);
/* Make a file's bytes, or a folder's names, durable. */
ev_status ev_sync_path(const char *path);

/* One file a segment, read through a mapping. `mmap` and `pmem` differ only in how they append. */
ev_status ev_file_device_open(ev_device *device, const char *folder, ev_backend backend,
                              bool readonly);
void ev_file_device_close(ev_device *device);
ev_status ev_pmem_write(const char *path, uint64_t offset, const uint8_t *data, uint64_t bytes);

#endif
