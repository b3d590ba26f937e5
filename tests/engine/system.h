/* The system calls and allocations of the engine, which the linker sends here (see the Makefile).
 * They can be traced, counted and made to fail. The tests' own calls go straight to the system. */
#ifndef SYSTEM_H
#define SYSTEM_H

#include "disk.h"

typedef enum {
    NO_SYNC,
    OF_SEGMENT,
    OF_FOLDER_AFTER_NEW_SEGMENT,
    OF_HEAD,
    OF_FOLDER_AFTER_RENAME,
    OF_PARENT_AT_CREATION,
    OF_FOLDER_AT_RECOVERY,
    SYNC_KINDS
} sync_kind;

/* From now on add to `disk` (NULL: nothing) what is done to `folder`. No store may be open. */
void system_trace(disk *disk, const char *folder);
/* Add an event to the trace, if there is one. */
void system_add(event added);
/* Leave one kind of sync out of the trace, as if the engine did not make it. */
void system_ignore(sync_kind kind);

/* How often a traced store has made a dead segment's file a new segment. */
uint64_t system_reuses(void);

/* Fail call `number` (from 1; 0 for none), and if `lasting` all that follow it. */
void system_fail(uint64_t number, bool lasting);
/* The name of the call that has failed since then, or NULL. */
const char *system_failed(void);
/* Fail unless the engine has given back all its memory, descriptors and mappings. */
void system_check_no_leaks(void);

#endif
