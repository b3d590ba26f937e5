/* Which records are still needed, and how many bytes those are. */
#include "log.h"

/* What a record costs beyond its bytes: an id and a CRC, and once dead, a retirement. */
#define COLUMN_BYTES 12u
#define RETIREMENT_BYTES 8u
#define RETIREMENTS_DUE 8192u

static void add_needed_bytes(ev_log *log, ev_block *block, uint64_t bytes)
{
    block->segment->needed_bytes += bytes;
    log->needed_bytes += bytes;
}

void ev_log_need(ev_log *log, ev_block *block, uint32_t rows)
{
    block->needed += rows;
    add_needed_bytes(log, block, (uint64_t)rows * (block->record_bytes + COLUMN_BYTES));
}

void ev_log_discard(ev_log *log, ev_block *block, uint32_t row)
{
    uint64_t died = ev_fates_died(&block->fates, row);
    if (died == EV_GARBAGE) return;
    if (died != EV_LIVE) log->needed_bytes -= RETIREMENT_BYTES;
    ev_fates_discard(&block->fates, row);
    block->needed--;
    add_needed_bytes(log, block, -(uint64_t)(block->record_bytes + COLUMN_BYTES));
}

/* How many pins lie before `epoch`. */
static size_t pins_before(const ev_log *log, uint64_t epoch)
{
    size_t low = 0, high = log->pins.count;
    if (high && log->pins.items[high - 1] < epoch) return high;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (log->pins.items[middle] < epoch) low = middle + 1;
        else high = middle;
    }
    return low;
}

/* The newest pin before `epoch`, or 0: it holds what died then, if any pin does. */
static uint64_t pin_before(const ev_log *log, uint64_t epoch)
{
    size_t count = pins_before(log, epoch);
    return count ? log->pins.items[count - 1] : 0;
}

ev_status ev_log_bury(ev_log *log, ev_block *block, uint32_t row, uint64_t died)
{
    uint64_t pin = pin_before(log, died);
    if (!ev_block_holds(block, row, pin)) {
        ev_log_discard(log, block, row);
        return EV_OK;
    }
    EV_TRY(ev_fates_hold(&block->fates, row, (ev_grave){died, pin}));
    log->needed_bytes += RETIREMENT_BYTES;
    return EV_OK;
}

static void prefetch_fate(const ev_log *log, const ev_block *block, ev_retirement retired)
{
    uint32_t row = ev_address_row(retired.address);
    uint64_t pin = pin_before(log, retired.epoch);
    __builtin_prefetch(block->fates.codes + row * block->fates.bits / 16, 1);
    __builtin_prefetch(block->fates.graves);
    if (block->epoch_min <= pin && pin < block->epoch_max)
        __builtin_prefetch(block->epochs + row * block->epoch_width);
}

ev_status ev_log_settle(ev_log *log)
{
    while (log->retirements.count) {
        size_t count = EV_MIN(log->retirements.count, EV_BLOCK_RUN);
        size_t first = log->retirements.count - count;
        uint64_t addresses[EV_BLOCK_RUN];
        ev_block *blocks[EV_BLOCK_RUN];
        for (size_t i = 0; i < count; i++) addresses[i] = log->retirements.items[first + i].address;
        ev_log_blocks(log, addresses, count, blocks);
        for (size_t i = 0; i < count; i++)
            prefetch_fate(log, blocks[i], log->retirements.items[first + i]);

        for (; count--; log->retirements.count--) {
            uint64_t epoch = log->retirements.items[first + count].epoch;
            uint32_t row = ev_address_row(addresses[count]);
            EV_TRY(ev_log_reserve(log, EV_RETIREMENTS, 0));
            if (ev_fates_died(&blocks[count]->fates, row) == EV_LIVE)
                EV_TRY(ev_log_bury(log, blocks[count], row, epoch));
            ev_log_append(log, (int64_t)addresses[count], epoch, NULL, 0);
        }
    }
    return EV_OK;
}

ev_status ev_log_settle_if_due(ev_log *log)
{
    return log->retirements.count < RETIREMENTS_DUE ? EV_OK : ev_log_settle(log);
}

ev_status ev_log_pin(ev_log *log, uint64_t epoch)
{
    EV_TRY(EV_RESERVE(log->pins, 1));
    size_t at = pins_before(log, epoch);
    uint64_t *pin = log->pins.items + at;
    memmove(pin + 1, pin, (log->pins.count++ - at) * sizeof *pin);
    *pin = epoch;
    return EV_OK;
}

void ev_log_unpin(ev_log *log, uint64_t epoch)
{
    size_t at = pins_before(log, epoch);
    assert(at < log->pins.count && log->pins.items[at] == epoch);
    EV_REMOVE(log->pins, at);
    log->unpinned = true;
}

size_t ev_log_review(ev_log *log, ev_block *block)
{
    ev_fates *fates = &block->fates;
    bool loosened = false;
    for (uint32_t i = 0; i < fates->grave_count; i++) {
        uint64_t pin = pin_before(log, fates->graves[i].died);
        loosened |= pin < fates->graves[i].pin && pin < block->epoch_max;
        fates->graves[i].pin = pin;
    }
    if (!loosened) return 1;

    uint16_t rows[EV_BLOCK_ROWS_MAX];
    size_t count = ev_fates_list_held(fates, rows), kept = 0;
    for (size_t i = 0; i < count; i++) {
        const ev_grave *grave = &fates->graves[ev_fates_code(fates, rows[i]) - 2];
        if (ev_block_holds(block, rows[i], grave->pin)) rows[kept++] = rows[i];
        else ev_log_discard(log, block, rows[i]);
    }
    ev_fates_tidy(fates, rows, kept);
    return count + block->count / 16;
}
