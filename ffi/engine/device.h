/* Where the log's segments live. A segment is a numbered run of bytes that only grows.
 * One thread appends while another syncs, views or removes; a device does its own locking.
 * A failing call explains itself through `ev_set_error`. */
#ifndef EV_DEVICE_H
#define EV_DEVICE_H

#include "port.h"

/* A segment as the head names it. Entries of an epoch past `epoch_limit` were lost in a crash. */
typedef struct {
    uint64_t number;
    uint64_t bytes;
    uint64_t epoch_limit;
} ev_extent;

/* No segment has this number. Removing it frees any space that the device keeps for reuse. */
#define EV_SPARE_SPACE 0

typedef struct {
    void *context;
    /* `offset` is the segment's length so far. It, `bytes` and `data` are multiples of 4096.
     * `rarely_read` advises against caching what is written. */
    ev_status (*append)(void *context, uint64_t segment, uint64_t offset, const uint8_t *data,
                        uint64_t bytes, bool rarely_read);
    /* Lend the bytes from `offset` on, at least to the end of the append that wrote it, at any
     * alignment. They stay valid until this device removes the segment.
     * EV_CORRUPT if there are none. */
    ev_status (*view)(void *context, uint64_t segment, uint64_t offset, const uint8_t **data,
                      uint64_t *bytes);
    /* Make every finished append durable. Never called again after it fails. */
    ev_status (*sync)(void *context);
    /* End a segment's views and, unless the store is read-only, delete it. */
    ev_status (*remove)(void *context, uint64_t segment);
    /* Delete all that `extents` do not cover. A writer calls this once, when it opens. */
    ev_status (*keep_only)(void *context, const ev_extent *extents, uint64_t count);
    /* The one file that holds all segments, for messages; NULL if each has its own. */
    const char *file;
} ev_device;

#endif
