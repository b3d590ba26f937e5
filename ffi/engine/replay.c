/* Reading the log back: headers and columns only. Records stay where they are, unread. */
#include "log.h"

static ev_status note(ev_log *log, ev_segment *segment, ev_finding_kind kind, uint64_t offset,
                      ev_finding_list *findings)
{
    if (!findings)
        return ev_fail(EV_CORRUPT, "%s is %s (segment %" PRIu64 ", byte %" PRIu64 ")",
                       ev_log_file(log, segment->number),
                       kind == EV_DAMAGED_FILE ? "missing or cut short" : "damaged",
                       segment->number, offset);
    EV_TRY(EV_RESERVE(*findings, 1));
    EV_APPEND(*findings) = (ev_finding){.kind = kind, .segment = segment->number, .offset = offset};
    return EV_OK;
}

static void advance(ev_log *log, ev_segment *segment, uint64_t bytes)
{
    segment->bytes += bytes;
    log->disk_bytes += bytes;
}

static bool read_header(const ev_log *log, const ev_segment *segment, ev_block *block,
                        const uint8_t *start, uint64_t available)
{
    return ev_block_read_header(block, log->stamp + segment->number, start, available) &&
           block->serial < log->next_block && !ev_log_block(log, block->serial << 16);
}

/* Read the block at the segment's end, of which `available` bytes are in view. */
static ev_status read_block(ev_log *log, ev_segment *segment, const uint8_t *start,
                            uint64_t available, ev_finding_list *findings)
{
    ev_block model, *block;
    if (!read_header(log, segment, &model, start, available)) {
        EV_TRY(note(log, segment, EV_DAMAGED_BLOCK, segment->bytes, findings));
        uint64_t skipped = 64;
        while (skipped < available &&
               !read_header(log, segment, &model, start + skipped, available - skipped))
            skipped += 64;
        advance(log, segment, EV_MIN(skipped, available));
        return EV_OK;
    }
    /* The columns and the next header lie together, so a cold block costs one read. */
    ev_start_reading(model.ids, EV_MIN(model.bytes + EV_BLOCK_HEADER_BYTES, available) -
                                    (size_t)(model.ids - start));
    bool intact = ev_block_columns_intact(&model);
    if (!intact) EV_TRY(note(log, segment, EV_DAMAGED_BLOCK, segment->bytes, findings));
    /* A record's own checksum covers its id, so it can be saved. Nothing vouches for an address. */
    if (intact || model.space != EV_RETIREMENTS) {
        model.offset = segment->bytes;
        model.is_new = true;
        EV_TRY(ev_log_add_block(log, segment, &model, model.count, &block));
        if (block->space != EV_RETIREMENTS) ev_log_need(log, block, block->count);
    }
    advance(log, segment, model.bytes);
    return EV_OK;
}

ev_status ev_log_read(ev_log *log, const ev_extent *extent, ev_finding_list *findings)
{
    ev_segment *segment = ev_log_segment(log, extent->number);
    if (!segment) EV_TRY(ev_log_add_segment(log, extent->number, &segment));
    segment->epoch_limit = extent->epoch_limit;

    for (bool in_gap = false; segment->bytes < extent->bytes;) {
        const uint8_t *view;
        uint64_t start = segment->bytes, bytes;
        ev_status status =
            log->device->view(log->device->context, segment->number, start, &view, &bytes);
        if (status == EV_CORRUPT) {
            if (!in_gap) EV_TRY(note(log, segment, EV_DAMAGED_FILE, start, findings));
            in_gap = true;
            advance(log, segment, EV_PAGE_BYTES - start % EV_PAGE_BYTES);
            continue;
        }
        EV_TRY(status);
        in_gap = false;
        for (uint64_t end = EV_MIN(start + bytes, extent->bytes); segment->bytes < end;)
            EV_TRY(read_block(log, segment, view + (segment->bytes - start), end - segment->bytes,
                              findings));
    }
    return EV_OK;
}

static ev_status apply_retirements(ev_log *log, const ev_block *retirements, uint64_t epoch)
{
    for (uint32_t i = 0; i < retirements->count; i++) {
        uint64_t address = (uint64_t)ev_block_id(retirements, i);
        uint64_t died = ev_block_born(retirements, i);
        ev_block *block = ev_log_block(log, address);
        uint32_t row = ev_address_row(address);
        if (died > epoch || !block || block->space == EV_RETIREMENTS || row >= block->count)
            continue;
        if (ev_fates_died(&block->fates, row) == EV_LIVE)
            EV_TRY(ev_log_bury(log, block, row, died));
    }
    return EV_OK;
}

ev_status ev_log_replay(ev_log *log, uint64_t applied, uint64_t epoch)
{
    EV_EACH_BLOCK (log, block) {
        uint64_t limit = block->segment->epoch_limit;
        if (block->space == EV_RETIREMENTS) {
            if (block->is_new || EV_MIN(block->epoch_max, limit) > applied)
                EV_TRY(apply_retirements(log, block, EV_MIN(epoch, limit)));
        } else if (block->epoch_max > limit && block->needed) {
            for (uint32_t row = 0; row < block->count; row++)
                if (ev_block_born(block, row) > limit) ev_log_discard(log, block, row);
        }
    }
    return EV_OK;
}
