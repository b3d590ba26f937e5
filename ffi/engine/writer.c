#include "writer.h"

#include "allocation.h"

static ev_status write_chunk(const ev_device *device, ev_chunk *chunk)
{
    uint64_t viewed;
    EV_TRY(device->append(device->context, chunk->segment_number, chunk->offset, chunk->data,
                          chunk->bytes, chunk->rarely_read));
    EV_TRY(
        device->view(device->context, chunk->segment_number, chunk->offset, &chunk->view, &viewed));
    if (viewed < chunk->bytes) return ev_fail(EV_IO, "the device lost what was just written");
    return EV_OK;
}

static void *run(void *context)
{
    ev_writer *writer = context;
    for (uint64_t seen; seen = writer->work.count, !writer->stopping && !writer->failed;) {
        if (writer->written == writer->submitted) {
            ev_signal_wait(&writer->work, seen, 0);
            continue;
        }
        ev_status status =
            write_chunk(writer->device, &writer->chunks[writer->written % EV_CHUNKS]);
        if (ev_failure_keep(&writer->failure, status) == EV_OK) writer->written++;
        else writer->failed = true;
        ev_signal_raise(&writer->progress);
    }
    return NULL;
}

ev_status ev_writer_start(ev_writer *writer, const ev_device *device)
{
    writer->device = device;
    ev_signal_init(&writer->work);
    ev_signal_init(&writer->progress);
    EV_TRY(ev_thread_start(&writer->thread, "ev-writer", run, writer));
    writer->started = true;
    return EV_OK;
}

void ev_writer_stop(ev_writer *writer)
{
    if (!writer->started) return;
    writer->stopping = true;
    ev_signal_raise(&writer->work);
    pthread_join(writer->thread, NULL);
    writer->started = false;
}

void ev_writer_submit(ev_writer *writer)
{
    writer->submitted++;
    ev_signal_raise(&writer->work);
}

ev_status ev_writer_wait(ev_writer *writer, uint64_t count)
{
    for (uint64_t seen; seen = writer->progress.count, writer->written < count;) {
        if (writer->failed) return ev_failure_raise(&writer->failure);
        ev_signal_wait(&writer->progress, seen, 0);
    }
    return EV_OK;
}
