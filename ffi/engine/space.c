/* Spaces: finding them, counting them, and building their indexes from the log. */
#include "store.h"

ev_space *ev_space_find(const ev_store *store, uint64_t number)
{
    for (size_t i = 0; i < store->spaces.count; i++)
        if (store->spaces.items[i]->number == number) return store->spaces.items[i];
    return NULL;
}

static ev_status disagrees(const ev_store *store, uint64_t number)
{
    return ev_fail(EV_CORRUPT, "%s/HEAD and the log disagree about space %" PRIu64, store->path,
                   number);
}

/* Start each record on a cache line where that wastes little. */
static uint32_t stride_for(uint32_t record_bytes)
{
    uint32_t aligned = (uint32_t)ev_round_up(record_bytes, 64);
    return aligned - record_bytes <= aligned / 8 ? aligned : record_bytes;
}

ev_status ev_space_open(ev_store *store, uint64_t number, uint64_t record_bytes, ev_space **space)
{
    *space = ev_space_find(store, number);
    if (*space) return (*space)->record_bytes == record_bytes ? EV_OK : disagrees(store, number);
    if (number == EV_RETIREMENTS || number >= store->next_space || !record_bytes)
        return disagrees(store, number);

    EV_TRY(EV_RESERVE(store->spaces, 1));
    *space = malloc(sizeof **space);
    if (!*space) return ev_out_of_memory();
    **space = (ev_space){
        .number = (uint32_t)number,
        .record_bytes = (uint32_t)record_bytes,
        .stride = stride_for((uint32_t)record_bytes),
        .index = {.arena = &store->index_arena},
    };
    EV_APPEND(store->spaces) = *space;
    return EV_OK;
}

/* With its retirement lost, an old record looks live beside the one that replaced it. */
static bool is_superseded(const ev_store *store, const ev_space *space, const ev_block *block,
                          uint32_t row)
{
    const uint64_t *other = ev_index_entry(&space->index, ev_block_id(block, row));
    return other && ev_block_born(ev_log_block(&store->log, *other), ev_address_row(*other)) >
                        ev_block_born(block, row);
}

ev_status ev_space_index_block(ev_store *store, const ev_block *block, uint64_t epoch,
                               uint64_t unless)
{
    ev_space *space =
        ev_block_may_differ(block, epoch, unless) ? ev_space_find(store, block->space) : NULL;
    if (!space || !space->is_indexed) return EV_OK;
    if (block->record_bytes != space->record_bytes) return disagrees(store, space->number);

    uint16_t rows[EV_BLOCK_ROWS_MAX];
    size_t count = ev_block_select(block, epoch, unless, rows);
    for (size_t i = 0; i < count; i++) {
        ev_index_prefetch(&space->index, ev_block_id(block, rows[EV_MIN(i + 24, count - 1)]));
        if (store->options.salvage && is_superseded(store, space, block, rows[i])) continue;
        EV_TRY(
            ev_index_set(&space->index, ev_block_id(block, rows[i]), ev_address(block, rows[i])));
    }
    return EV_OK;
}

static ev_status build_index(ev_store *store, ev_space *space)
{
    EV_EACH_BLOCK (&store->log, block)
        if (block->space == space->number && !block->is_new)
            EV_TRY(ev_space_index_block(store, block, store->visible_epoch, 0));
    if (store->options.salvage) space->rows = space->index.count;
    return space->index.count == space->rows ? EV_OK : disagrees(store, space->number);
}

ev_status ev_space_index(ev_store *store, ev_space *space)
{
    if (space->is_indexed) return EV_OK;
    space->is_indexed = true;
    ev_status status = build_index(store, space);
    if (status != EV_OK) {
        space->is_indexed = false;
        ev_index_clear(&space->index);
    }
    return status;
}

void ev_spaces_prune(ev_store *store, bool all)
{
    for (size_t i = store->spaces.count; i--;) {
        ev_space *space = store->spaces.items[i];
        if (!all && (space->tables || space->rows || space->pushes)) continue;
        if (all) {
            /* The arenas are about to go whole. */
            free(space->open_slabs.items);
            free(space->index.directory);
        } else {
            ev_cache_drop_space(&store->cache, space);
        }
        free(space);
        EV_REMOVE(store->spaces, i);
    }
}

static ev_tally tally_of(const ev_space *space)
{
    return (ev_tally){space->number, space->record_bytes, space->rows, space->pushes,
                      space->largest};
}

ev_status ev_spaces_tally(const ev_store *store, ev_tally_list *tallies)
{
    EV_TRY(EV_RESERVE(*tallies, store->spaces.count));
    for (size_t i = 0; i < store->spaces.count; i++) {
        const ev_space *space = store->spaces.items[i];
        if (space->rows || space->pushes) EV_APPEND(*tallies) = tally_of(space);
    }
    return EV_OK;
}

ev_status ev_spaces_restore(ev_store *store, const ev_tally *tallies, size_t count)
{
    for (size_t i = 0; i < store->spaces.count; i++)
        store->spaces.items[i]->rows = store->spaces.items[i]->pushes = 0;
    for (const ev_tally *tally = tallies; count--; tally++) {
        ev_space *space;
        EV_TRY(ev_space_open(store, tally->space, tally->record_bytes, &space));
        space->rows = tally->rows;
        space->pushes = tally->pushes;
        space->largest = tally->largest;
    }
    for (size_t i = 0; i < store->spaces.count && !store->options.salvage; i++) {
        const ev_space *space = store->spaces.items[i];
        if (space->is_indexed && space->index.count != space->rows)
            return disagrees(store, space->number);
    }
    ev_spaces_prune(store, false);
    return EV_OK;
}

static ev_status create(ev_store *store, uint64_t *space)
{
    if (store->next_space == UINT32_MAX)
        return ev_fail(EV_REFUSED, "%s has used up its table numbers: copy it to a new store",
                       store->path);
    *space = store->next_space++;
    store->state.writes++;
    return EV_OK;
}

ev_status ev_space_create(ev_store *store, uint64_t *space)
{
    EV_RETURN_LOCKED(store, EV_WRITE, create(store, space));
}

static ev_status get_tally(const ev_store *store, uint64_t number, ev_tally *tally)
{
    const ev_space *space = ev_space_find(store, number);
    *tally = space ? tally_of(space) : (ev_tally){.space = number};
    return EV_OK;
}

ev_status ev_space_tally(ev_store *store, uint64_t space, ev_tally *tally)
{
    EV_RETURN_LOCKED(store, EV_LOOK, get_tally(store, space, tally));
}

static ev_status set_pushes(ev_store *store, uint64_t number, uint64_t pushes)
{
    ev_space *space = ev_space_find(store, number);
    if (!space) return disagrees(store, number);
    space->pushes = pushes;
    store->state.writes++;
    return EV_OK;
}

ev_status ev_space_set_pushes(ev_store *store, uint64_t space, uint64_t pushes)
{
    EV_RETURN_LOCKED(store, EV_WRITE, set_pushes(store, space, pushes));
}
