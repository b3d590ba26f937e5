/* The store as the engine's files see it. One lock guards all of it, unless a field says otherwise.
 *
 *   callers ----> index, cache --> chunks ---> writer thread ---> device
 *   keeper thread: checkpoints, commits and compaction, in short turns under the lock */
#ifndef EV_STORE_H
#define EV_STORE_H

#include "cache.h"
#include "change.h"
#include "head.h"

typedef EV_VECTOR(ev_tally) ev_tally_list;

/* A cut that is not yet durable: a checkpoint in flight, or a savepoint. It pins its epoch. */
typedef struct {
    uint64_t epoch;
    ev_tally_list tallies;
    uint64_t number, started;
    uint32_t tag;
    bool was_mid_step;
    char *name, *catalog;
} ev_cut;

/* Work that a caller hands to the keeper and waits for. */
typedef struct {
    uint64_t version; /* To rename; 0 asks for compaction. */
    const char *name;
    ev_failure failure;
} ev_errand;

struct ev_store {
    ev_lock lock;
    uint64_t forks;
    char *path;
    ev_options options;
    bool is_closed;
    ev_failure broken; /* Memory is half-way between two states, so not even reads are safe. */
    bool failure_was_reported;

    ev_head head; /* The newest that is durable. */
    ev_device files;
    ev_log log;
    ev_cache cache;
    ev_arena index_arena;
    EV_VECTOR(ev_space *) spaces;
    uint64_t next_space;
    ev_state state;
    int64_t step;
    int32_t day;

    ev_part *parts; /* One for each thread. */
    ev_scratch bag_scratch;
    uint32_t cold_calls; /* For how many more calls the log is taken to be out of memory. */

    EV_VECTOR(ev_cut) checkpoints, savepoints; /* Oldest first. */
    _Atomic uint64_t scans;                    /* Lowered without the lock. */
    EV_VECTOR(uint64_t) scan_pins;

    struct {
        pthread_t thread;
        bool started, is_stopping;
        ev_signal work, progress;
        ev_errand *errand;
        bool is_moving; /* Compaction is in the middle of a segment. */
        uint64_t pass, stalled_at, doomed_bytes;
        uint64_t needed_low; /* The log's needed bytes after the last review that freed any. */
        uint64_t compacted_bytes, checkpoints, checkpoint_nanoseconds;
    } keeper;

    /* What the indexes show: a reader's version, or EV_NOW. */
    uint64_t visible_epoch;
    uint64_t generation; /* Counts a reader's moves. */
    /* A reader opens a version that ends before the first damage in the log. */
    ev_failure damage;
    uint64_t damage_segment, damage_offset;
    ev_finding_list findings;
};

struct ev_table {
    ev_store *store;
    ev_port port;
    ev_layout layout;
    const ev_formula *formula;    /* NULL without an optimizer. */
    ev_space *space, *candidates; /* `space` is NULL if the table is dropped. */
    uint8_t *blank;               /* A new record, but for its weights. Owns the layout's memory. */
    double initial_largest;
};

/* store.c */

typedef enum {
    EV_LOOK, /* At figures, which works whatever has failed. */
    EV_READ,
    EV_WRITE
} ev_access;

/* Take the lock if the store allows `access`, and go into IEEE arithmetic. */
ev_status ev_enter(ev_store *store, ev_access access, uint64_t *float_mode);
void ev_leave(ev_store *store, ev_access access, uint64_t float_mode);

/* The body of a public call: evaluate `call` under the lock, and return its status. */
#define EV_RETURN_LOCKED(store, access, call)          \
    do {                                               \
        uint64_t float_mode_;                          \
        EV_TRY(ev_enter(store, access, &float_mode_)); \
        ev_status status_ = (call);                    \
        ev_leave(store, access, float_mode_);          \
        return status_;                                \
    } while (0)

/* Let go of the lock until the keeper has got somewhere, or until `deadline` (0: none). */
void ev_await_keeper(ev_store *store, uint64_t deadline);
/* Note that a failure left memory half-way. Returns `status`. */
ev_status ev_break(ev_store *store, ev_status status);

/* space.c */

ev_space *ev_space_find(const ev_store *store, uint64_t number);
/* Find a space, or make an empty one. */
ev_status ev_space_open(ev_store *store, uint64_t number, uint64_t record_bytes, ev_space **space);
ev_status ev_space_index(ev_store *store, ev_space *space);
/* Enter one block's records in their space's index, if it has one: those that `epoch` holds and
 * `unless` does not. */
ev_status ev_space_index_block(ev_store *store, const ev_block *block, uint64_t epoch,
                               uint64_t unless);
/* Free the spaces that are empty and have no table; with `all`, every one. */
void ev_spaces_prune(ev_store *store, bool all);
ev_status ev_spaces_tally(const ev_store *store, ev_tally_list *tallies);
/* Set every space's counts; those not listed are empty. */
ev_status ev_spaces_restore(ev_store *store, const ev_tally *tallies, size_t count);

/* table.c */

/* Check that a table is there, and have its indexes ready. */
ev_status ev_table_ready(ev_table *table);
/* Put the table's name before the message of a bad argument. */
ev_status ev_table_blame(const ev_table *table, ev_status status);

#define EV_RETURN_FROM_TABLE(table, access, call)                                \
    EV_RETURN_LOCKED((table)->store, access, __extension__({                     \
                         ev_status ready_ = ev_table_ready(table);               \
                         ready_ == EV_OK ? ev_table_blame(table, call) : ready_; \
                     }))

/* fetch.c: reading records from the log. */

/* If the log seems to be out of memory, start reading all the records that `ids` will need. */
void ev_read_ahead(ev_store *store, const ev_space *space, const int64_t *ids, size_t count);
/* Point `records[i]` at the checked record at `addresses[i]`, for each `i` of `which`. */
ev_status ev_fetch(const ev_store *store, const int64_t *ids, const uint64_t *addresses,
                   const uint32_t *which, size_t count, const void **records);
/* Fail, naming the file and the versions that do not hold the record. */
ev_status ev_damaged_record(const ev_store *store, const ev_block *block, uint32_t row);
/* Bring rows that are in the log into the cache. */
ev_status ev_load(ev_table *table, const int64_t *ids, size_t count);

/* restore.c */

ev_status ev_restore(ev_store *store, uint64_t version);
/* A kept version that damage has not cut off. */
ev_status ev_whole_version(const ev_store *store, uint64_t number, const ev_version **version);
/* Add to the last error which of the head's versions pass `opens`. */
ev_status ev_list_versions(const ev_head *head, bool (*opens)(const ev_version *, const void *),
                           const void *context);

/* keeper.c */

ev_status ev_keeper_start(ev_store *store);
/* Let it finish its work. The caller does not hold the lock. */
void ev_keeper_stop(ev_store *store);
/* Wake the keeper if there is work, and wait a little if compaction has fallen far behind. */
void ev_keeper_pace(ev_store *store);
/* The keeper holds the lock for a turn of well under a millisecond, then lets callers in. */
ev_status ev_turn_begin(ev_store *store, uint64_t *ends);
ev_status ev_turn_yield_if_over(ev_store *store, uint64_t *ends);

/* commit.c */

/* Begin a cut at the present epoch. */
ev_status ev_cut_begin(ev_store *store, ev_cut *cut);
void ev_cut_free(ev_cut *cut);
/* For the keeper, under the lock, which it gives up meanwhile. Make the log durable, and with it a
 * head that adds `cut` and applies `errand`, if any. `moved` says that records were moved. */
ev_status ev_commit(ev_store *store, const ev_cut *cut, const ev_errand *errand, bool moved);
/* Pin or unpin the epochs of all a head's versions. */
ev_status ev_pin_versions(ev_log *log, const ev_head *head);
void ev_unpin_versions(ev_log *log, const ev_head *head);

/* compact.c */

bool ev_compaction_is_due(const ev_store *store);
bool ev_compaction_is_late(const ev_store *store);
/* For the keeper, in a turn. Rewrite some segments; with `all`, each that holds garbage. */
ev_status ev_compaction_pass(ev_store *store, bool all, uint64_t *turn);

#endif
