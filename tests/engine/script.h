/* A seeded run of every kind of call on a store, with a model that follows it. */
#ifndef SCRIPT_H
#define SCRIPT_H

#include "model.h"
#include "system.h"

enum { VERSIONS_MAX = 512, SAVEPOINTS_MAX = 2, KEEP = 2 };

/* What the store has told its caller, and so must be true after any crash. */
typedef struct {
    bool is_created;
    uint64_t durable;
    enum __attribute__((packed)) { UNNAMED, NAMED, BEING_RENAMED } names[VERSIONS_MAX];
} promises;

/* The model at each checkpoint that was started. Those up to `borrowed` are another history's. */
typedef struct {
    model *versions[VERSIONS_MAX];
    uint64_t newest, borrowed;
} history;

typedef struct {
    const char *folder;
    ev_backend backend;
    uint64_t random;
    /* Write so much that compaction starts by itself, and dead segments' files are reused. */
    bool churns;
    history history;
    promises promises;
    ev_store *store;
    ev_table *tables[TABLES];
    model *now, *savepoints[SAVEPOINTS_MAX];
    size_t savepoint_count;
} script;

/* Create the store if there is none, and go on from the version that it restores. */
ev_status script_open(script *script);
/* Make one random call. If it fails, the model stays as it was. */
ev_status script_step(script *script);
/* Compare the open store with the model. */
ev_status script_check(script *script);
/* End any savepoints, and take a checkpoint and wait for it. */
ev_status script_commit(script *script);
void script_close(script *script);

/* Forget the versions after `newest`. */
void history_shorten(history *history, uint64_t newest);
/* Open a folder as a reader, and compare all its versions with the history and the promises. */
void history_check(const history *history, const promises *promises, const char *folder);

#endif
