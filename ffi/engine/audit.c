/* Checking every record of a segment. */
#include <math.h>

#include "store.h"

#define RUN_BYTES 8192u

typedef struct {
    ev_store *store;
    const ev_segment *segment;
    const ev_layout *layouts;
    size_t layout_count;
    double weight_max;
    pthread_mutex_t mutex; /* For the store's findings. */
} audit;

static ev_status note(audit *audit, ev_finding_kind kind, const ev_block *block, uint32_t row)
{
    ev_finding_list *findings = &audit->store->findings;
    pthread_mutex_lock(&audit->mutex);
    ev_status status = EV_RESERVE(*findings, 1);
    if (status == EV_OK)
        EV_APPEND(*findings) = (ev_finding){
            kind,
            block->segment->number,
            block->offset,
            block->space,
            ev_block_born(block, row),
            ev_fates_died(&block->fates, row),
            ev_block_id(block, row),
        };
    pthread_mutex_unlock(&audit->mutex);
    return status;
}

static ev_status audit_rows(audit *audit, const ev_block *block, const ev_layout *layout,
                            uint32_t first, uint32_t end)
{
    /* Records that are all reals are judged together, which also brings them in at full speed. */
    if (layout && !ev_is_narrow(layout) && !layout->has_counters) {
        const ev_kernels *kernels = ev_kernels_of(layout);
        size_t reals = (size_t)(end - first) * block->record_bytes / kernels->real_bytes;
        if (kernels->largest(ev_block_record(block, first), reals) <= audit->weight_max)
            layout = NULL;
    }
    for (uint32_t row = first; row < end; row++) {
        const uint8_t *record = ev_block_record(block, row);
        ev_prefetch_bytes(record + RUN_BYTES, block->record_bytes);
        if (!ev_block_intact(block, row, ev_block_id(block, row)))
            EV_TRY(note(audit, EV_DAMAGED_RECORD, block, row));
        else if (layout && ev_fates_died(&block->fates, row) != EV_GARBAGE &&
                 isinf(ev_record_largest(layout, record, audit->weight_max)))
            EV_TRY(note(audit, EV_ODD_VALUE, block, row));
    }
    return EV_OK;
}

static ev_status audit_block(void *context, size_t index)
{
    audit *audit = context;
    const ev_block *block = audit->segment->blocks.items[index];
    if (block->space == EV_RETIREMENTS) return EV_OK;
    const ev_layout *layout = NULL;
    for (const ev_layout *l = audit->layouts; l < audit->layouts + audit->layout_count; l++)
        if (l->space == block->space && l->record_bytes == block->record_bytes) layout = l;

    size_t bytes = (size_t)block->count * block->record_bytes;
    if (!ev_is_resident(block->records + bytes / 2)) ev_start_reading(block->records, bytes);
    ev_finish_reading(block->records, bytes);
    uint32_t run = RUN_BYTES / block->record_bytes + 1;
    for (uint32_t row = 0; row < block->count; row += run)
        EV_TRY(audit_rows(audit, block, layout, row, EV_MIN(row + run, block->count)));
    return EV_OK;
}

static ev_status audit_segment(audit *audit, uint64_t number)
{
    audit->segment = ev_log_segment(&audit->store->log, number);
    size_t blocks = audit->segment ? audit->segment->blocks.count : 0;
    return ev_parallel(audit->store->options.threads, blocks, audit_block, audit);
}

ev_status ev_audit(ev_store *store, uint64_t segment, const ev_layout *layouts, uint64_t count,
                   double weight_max)
{
    audit audit = {store, NULL, layouts, count, weight_max, PTHREAD_MUTEX_INITIALIZER};
    EV_RETURN_LOCKED(store, EV_READ, audit_segment(&audit, segment));
}

static ev_status compare_counts(const ev_store *store, uint64_t number, bool *agree)
{
    const ev_version *version;
    EV_TRY(ev_whole_version(store, number, &version));
    uint64_t *rows = calloc(version->tally_count + 1, sizeof *rows);
    if (!rows) return ev_out_of_memory();
    EV_EACH_BLOCK (&store->log, block) {
        uint16_t selected[EV_BLOCK_ROWS_MAX];
        size_t at = 0;
        while (at < version->tally_count && version->tallies[at].space != block->space) at++;
        rows[at] += ev_block_select(block, version->epoch, 0, selected);
    }
    *agree = rows[version->tally_count] == 0;
    for (size_t at = 0; at < version->tally_count; at++)
        *agree &= rows[at] == version->tallies[at].rows;
    free(rows);
    return EV_OK;
}

ev_status ev_counts_agree(ev_store *store, uint64_t version, bool *agree)
{
    EV_RETURN_LOCKED(store, EV_READ, compare_counts(store, version, agree));
}

ev_status ev_findings(ev_store *store, const ev_finding **findings, uint64_t *count)
{
    EV_RETURN_LOCKED(store, EV_READ,
                     (*findings = store->findings.items, *count = store->findings.count, EV_OK));
}
