/* The thread that carries full chunks of the log to the device, so that callers only copy.
 *
 *   ring of chunks:  reaped <= written <= submitted, and chunk `submitted` is being filled
 *
 * The store's lock holder fills, submits and reaps. The writer never takes that lock. */
#ifndef EV_WRITER_H
#define EV_WRITER_H

#include "block.h"
#include "parallel.h"

#define EV_CHUNK_BYTES ((size_t)2 << 20)
#define EV_CHUNKS 8u

typedef struct {
    uint8_t *data;
    const uint8_t *view; /* The same bytes on the device, once they are written. */
    ev_segment *segment;
    uint64_t segment_number, offset, bytes;
    size_t first_block, end_block; /* In the segment. */
    bool rarely_read;
} ev_chunk;

typedef struct {
    const ev_device *device;
    ev_chunk chunks[EV_CHUNKS];
    uint64_t reaped;
    _Atomic uint64_t written, submitted;
    _Atomic bool failed, stopping;
    ev_failure failure; /* Final once `failed` is set. */
    ev_signal work, progress;
    pthread_t thread;
    bool started;
} ev_writer;

ev_status ev_writer_start(ev_writer *writer, const ev_device *device);
/* Chunks that are not yet written are dropped. */
void ev_writer_stop(ev_writer *writer);
void ev_writer_submit(ev_writer *writer);
/* Wait until the first `count` chunks are written. It needs no lock. */
ev_status ev_writer_wait(ev_writer *writer, uint64_t count);

#endif
