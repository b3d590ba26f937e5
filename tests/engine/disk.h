/* A disk that can lose power: a trace of all that was done to one folder, from which the folder
 * can be built as a crash after any event might have left it.
 *
 * - Only a sync of a file makes its writes and its length durable. If a sync fails, no later one
 *   makes up for it. The rest is, write by write, kept, dropped, or torn into sectors that are
 *   old, new or noise.
 * - Only a sync of the folder makes a creation, rename or deletion durable, and only a sync of its
 *   parent the folder itself. Of the rest, any subset happens. */
#ifndef DISK_H
#define DISK_H

#include "check.h"

typedef enum {
    MAKE_FOLDER, SYNC_PARENT,
    CREATE, RENAME, DELETE, SYNC_FOLDER,
    WRITE, TRUNCATE, SYNC_FILE, SYNC_FILE_FAILED,
    NOTE /* What the test knew by then, in `data`. */
} event_kind;

typedef struct {
    event_kind kind;
    int file; /* The position of the event that created it. */
    char name[24], new_name[24];
    uint64_t offset, bytes;
    uint8_t *data;
} event;

typedef struct {
    event *events;
    size_t count;
} disk;

/* The file that has this name now, or -1. */
int disk_file(const disk *disk, const char *name);
/* Add an event, with a copy of its data. */
void disk_add(disk *disk, event added);
void disk_add_named(disk *disk, event_kind kind, const char *name, const char *new_name);
/* Forget the events from `count` on. */
void disk_shorten(disk *disk, size_t count);
/* Start an empty trace with what a folder holds, all of it durable. */
void disk_load(disk *disk, const char *folder);
/* The data of the last note among the first `count` events. */
const void *disk_note(const disk *disk, size_t count);

/* Build `folder` as the first `count` events leave it after a power cut. With no `random`, only
 * the process died, and everything is kept. */
void disk_crash(const disk *disk, size_t count, uint64_t *random, const char *folder);
/* Fail unless the trace accounts for every byte in the folder. */
void disk_check_complete(const disk *disk, const char *folder);

#endif
