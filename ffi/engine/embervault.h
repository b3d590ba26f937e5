/* The EmberVault engine: fixed-size records by int64 id, in a DRAM cache over a versioned log.
 *
 * - A *space* is one numbered set of records. A *table* says what a space's bytes mean. Names,
 *   settings and attachments are the caller's: it hands each checkpoint a catalog of them.
 * - An *epoch* is the time between two cuts; each record lives for a range of epochs. A *version*
 *   is an epoch that the head keeps.
 * - Any thread may make any call; calls on one store take turns. Arrays stay the caller's.
 * - A call that fails has changed nothing, and `ev_last_error` says why it failed.
 * - Changes survive a crash once `ev_wait` has reported a later checkpoint durable.
 * - After a device fails, the store refuses writes. A forked child is refused every call. */
#ifndef EV_EMBERVAULT_H
#define EV_EMBERVAULT_H

#include "device.h"
#include "port.h"

#define EV_FORMAT 1
#define EV_DIM_MAX 4096
#define EV_SLOTS_MAX 3
#define EV_WINDOW_MAX 14
#define EV_BATCH_MAX 1073741824

typedef struct ev_store ev_store;
typedef struct ev_table ev_table;

/* The calling thread's last error. */
const char *ev_last_error(void);
void ev_set_error(const char *message);

/* The head: one small file that says what the store holds. */

typedef enum { EV_MMAP, EV_PMEM, EV_LMDB } ev_backend;

typedef struct {
    uint64_t space;
    uint64_t record_bytes;
    uint64_t rows;
    uint64_t pushes;
    double largest; /* No weight or slot of the space has a greater magnitude. */
} ev_tally;

typedef struct {
    uint64_t number;
    uint64_t epoch;
    uint64_t tail_segment, tail_bytes; /* The version needs nothing past here in the log. */
    const char *name;                  /* Empty if it has none. */
    const char *catalog;
    const ev_tally *tallies;
    uint64_t tally_count;
} ev_version;

typedef struct {
    uint64_t backend;
    uint64_t id[2];
    uint64_t next_segment, next_block, next_space;
    uint64_t needed_bytes;
    const ev_extent *extents;
    uint64_t extent_count;
    ev_version *versions; /* Oldest first. */
    uint64_t version_count;
    uint8_t *encoded; /* What the pointers above point into. */
    uint64_t encoded_bytes;
} ev_head;

/* Durably make an existing, empty folder a store with no versions. */
ev_status ev_head_create(const char *path, ev_backend backend, const uint64_t id[2]);
/* Fill `head`, which the caller then frees. `salvage` falls back on the spare copy. */
ev_status ev_head_read(const char *path, bool salvage, ev_head *head);
ev_status ev_head_of(ev_store *store, ev_head *head);
void ev_head_free(ev_head *head);

/* Stores. */

typedef struct {
    const char *path;
    const ev_device *device; /* NULL for the files of `backend`. Must outlive the store. */
    ev_backend backend;
    bool readonly;    /* If not, the caller guarantees that it is the only writer. */
    bool salvage;     /* Readers only: note damage and carry on. */
    uint64_t version; /* Readers only; 0 is the newest. */
    uint64_t cache_bytes;
    uint64_t keep;
    uint32_t threads;
} ev_options;

typedef struct {
    uint64_t version; /* Restored, or last started. */
    uint64_t version_durable;
    uint64_t writes; /* Calls that changed a table. */
    uint64_t savepoints;
    bool pushed; /* Since `ev_set_clock` last ended a step. */
} ev_state;

typedef struct {
    uint64_t cached_rows, cache_bytes, index_bytes, log_bytes, hits, misses;
    uint64_t disk_bytes, needed_bytes, written_bytes, compacted_bytes, checkpoints;
    double checkpoint_seconds;
} ev_stats;

ev_status ev_open(const ev_options *options, ev_store **store);
/* Say whether rows written from now on should stay in the page cache. The first advice holds. */
typedef enum { EV_CACHE_AS_FITS, EV_CACHE_ALWAYS, EV_CACHE_NEVER } ev_page_caching;
ev_status ev_advise(ev_store *store, ev_page_caching caching);
/* Finish the checkpoints in flight, drop what is uncommitted, and let go of memory and files.
 * The store and its tables then refuse calls; their pointers stay valid until `ev_free`. */
void ev_close(ev_store *store);
void ev_free(ev_store *store);
/* EV_OK if the store would take a write now. */
ev_status ev_check_writable(ev_store *store);
ev_status ev_get_state(ev_store *store, ev_state *state);
/* The first six figures are of one space, or of all if `space` is 0. */
ev_status ev_get_stats(ev_store *store, uint64_t space, ev_stats *stats);
/* Set what pushes stamp on counters. */
ev_status ev_set_clock(ev_store *store, int64_t step, int32_t day, bool ends_step);
/* libpmem2 is loaded at run time; the error says what to install. */
ev_status ev_pmem_load(void);

/* Versions. */

/* Cut a version in constant time and have it written in the background. At most EV_WINDOW_MAX may
 * be in flight. With `between_steps`, refused if there has been a push since the step ended. */
ev_status ev_checkpoint(ev_store *store, const char *name, const char *catalog, bool between_steps,
                        uint64_t *version);
/* Say whether `version` is durable; with `block`, wait until it is. */
ev_status ev_wait(ev_store *store, uint64_t version, bool block, bool *durable);
/* Durably name a kept version, or release it with "". One caller at a time, as for `ev_compact`. */
ev_status ev_name_version(ev_store *store, uint64_t version, const char *name);
ev_status ev_compact(ev_store *store);
/* Make every space what it was in a kept version (0: empty). A checkpoint makes that durable. */
ev_status ev_revert(ev_store *store, uint64_t version);
/* Savepoints nest. Ending one with `undo` returns every space to where it began. */
ev_status ev_savepoint_begin(ev_store *store);
ev_status ev_savepoint_end(ev_store *store, bool undo);
/* Move a reader to a kept version (0: the newest), at the cost of what changed. */
ev_status ev_refresh(ev_store *store, uint64_t version);

/* Spaces. */

ev_status ev_space_create(ev_store *store, uint64_t *space);
ev_status ev_space_tally(ev_store *store, uint64_t space, ev_tally *tally);
ev_status ev_space_set_pushes(ev_store *store, uint64_t space, uint64_t pushes);
ev_status ev_space_clear(ev_store *store, uint64_t space);

/* A cursor over the records that one version holds and another does not, in log order. */
typedef struct {
    uint64_t space, record_bytes;
    uint64_t epoch, unless_epoch;
    uint64_t generation, segment, block, row;
} ev_scan;

/* `version` 0 is a snapshot of now; `unless` 0 leaves nothing out. Compaction pauses until
 * `ev_scan_end`, which never blocks. A reader's scans fail after it is refreshed. */
ev_status ev_scan_begin(ev_store *store, uint64_t space, uint64_t record_bytes, uint64_t version,
                        uint64_t unless, ev_scan *scan);
/* `*count` is the room in `ids` and `records`, then the number filled: 0 at the end. */
ev_status ev_scan_next(ev_store *store, ev_scan *scan, int64_t *ids, uint8_t *records,
                       uint64_t *count);
void ev_scan_end(ev_store *store);

/* Tables. */

typedef enum { EV_FLOAT32, EV_FLOAT64, EV_FLOAT16, EV_BFLOAT16, EV_BYTES } ev_dtype;

typedef struct {
    const char *formula; /* NULL if the table has no optimizer. */
    double learning_rate, weight_decay, epsilon, momentum, rho, beta_1, beta_2;
    double learning_rate_power, beta, l1_regularization_strength, l2_regularization_strength;
    double l2_shrinkage_regularization_strength;
    bool nesterov, amsgrad, centered;
} ev_optimizer;

typedef struct {
    uint32_t values;
    double initial;
    bool is_signed;
} ev_slot;

/* A record is `dim` weights, padding to 4 bytes, the slots as reals, then any counters.
 * An EV_BYTES record is `record_bytes` that the engine does not interpret. */
typedef struct {
    const char *name;
    uint64_t space;
    uint64_t candidate_space; /* Counters of ids not yet admitted; 0 if `min_count` is 1. */
    uint32_t record_bytes;
    uint32_t dim;
    ev_dtype dtype;
    ev_optimizer optimizer;
    ev_slot slots[EV_SLOTS_MAX];
    uint32_t slot_count;
    const double *knots; /* The initializer's quantiles. */
    uint32_t knot_count;
    uint64_t seed;
    int64_t vocabulary_size; /* 0 takes every id. */
    bool average_duplicates;
    bool has_counters;
    uint32_t min_count;
} ev_layout;

/* A table refuses calls until it has a layout. It may be freed before or after its store. */
ev_status ev_table_create(ev_store *store, ev_table **table);
void ev_table_free(ev_table *table);
/* Copy `layout`, or with NULL mark the table as dropped. */
ev_status ev_table_set_layout(ev_table *table, const ev_layout *layout);
const ev_port *ev_table_port(ev_table *table);

ev_status ev_pull(ev_table *table, const ev_batch *batch, void *rows);
/* `ev_pull` without the struct, which costs a Python caller a third of a one-id pull. */
ev_status ev_pull_ids(ev_table *table, const int64_t *ids, int64_t count, void *rows);
ev_status ev_push(ev_table *table, const ev_batch *batch, const ev_update *update);
/* `values` are rows of reals, or `whole` records. The last of duplicates wins. */
ev_status ev_assign(ev_table *table, const int64_t *ids, int64_t count, const void *values,
                    bool whole, bool check_only);
ev_status ev_delete(ev_table *table, const int64_t *ids, int64_t count);
/* Mark the ids that have a record and, unless `records` is NULL, pack those records there. */
ev_status ev_find(ev_table *table, const int64_t *ids, int64_t count, bool *found,
                  uint8_t *records);
/* Load cold rows. It waits for the device without holding up other calls. */
ev_status ev_prefetch(ev_table *table, const int64_t *ids, int64_t count);

/* Damage, for stores opened with `salvage`. */

typedef enum {
    EV_DAMAGED_FILE,   /* Missing, or cut short at `offset`. */
    EV_DAMAGED_BLOCK,  /* The header or columns at `offset`. */
    EV_DAMAGED_RECORD, /* Record `id` of `space`, which epochs [born, died) hold. */
    EV_ODD_VALUE       /* The same, but whole: it holds NaN, infinity or too large a weight. */
} ev_finding_kind;

typedef struct {
    ev_finding_kind kind;
    uint64_t segment, offset, space, born, died;
    int64_t id;
} ev_finding;

/* Check every record of a segment, and the values in the spaces of `layouts`. */
ev_status ev_audit(ev_store *store, uint64_t segment, const ev_layout *layouts, uint64_t count,
                   double weight_max);
/* Whether the log holds as many records of each space as the head says that `version` has. */
ev_status ev_counts_agree(ev_store *store, uint64_t version, bool *agree);
/* All that opening and audits found. Valid until the next call on the store. */
ev_status ev_findings(ev_store *store, const ev_finding **findings, uint64_t *count);

/* The engine's arithmetic without a store, so that a cluster's client gets the same bits.
 * Every output has room for one entry an id. */

typedef struct {
    int64_t *ids;
    void *grads;
    uint32_t *counts;
    float *shows, *clicks;
    uint64_t count;
} ev_sums;

ev_status ev_check_batch(const ev_batch *batch, int64_t vocabulary_size, bool is_double);
ev_status ev_unique(const int64_t *ids, int64_t count, int64_t *unique, int64_t *inverse,
                    uint64_t *unique_count);
ev_status ev_sum_duplicates(const ev_batch *batch, const ev_update *update, uint32_t dim,
                            bool is_double, uint32_t threads, ev_sums *sums);
/* Gather or pool as `ev_pull` does, with the row of id `i` at `rows[inverse[i]]`. */
ev_status ev_pool_rows(const ev_batch *batch, const void *rows, const int64_t *inverse,
                       uint32_t dim, bool is_double, uint32_t threads, void *out);
/* Hash the strings `data[offsets[i]:offsets[i + 1]]`. */
void ev_hash_text(const int64_t *offsets, int64_t count, const uint8_t *data, uint64_t key,
                  int64_t *hashes);

#endif
