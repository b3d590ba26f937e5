#include "head.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "crc.h"
#include "files.h"
#include "log.h"

#define MAGIC "EMBERVLT"
#define HEAD_BYTES_MAX ((uint64_t)1 << 30)
/* Far above any count that a store can reach, and far below where arithmetic on one overflows. */
#define COUNT_MAX ((uint64_t)1 << 46)

/* These fields keep their place in every format, so that a newer one is recognised. */
typedef struct {
    char magic[8];
    uint32_t crc; /* Of all that follows it. */
    uint32_t bytes;
    uint64_t format;
} preamble;

/* One walk over the fields measures (`data` is NULL), writes or reads them. */
typedef struct {
    uint8_t *data;
    uint64_t at, end;
    bool reading, overrun;
} cursor;

static void *field(cursor *cursor, const void *from, uint64_t count, uint64_t item_bytes)
{
    uint64_t bytes = ev_round_up(count * item_bytes, 8);
    cursor->overrun |= count > HEAD_BYTES_MAX || bytes > cursor->end - cursor->at;
    if (cursor->overrun) return NULL;
    uint8_t *start = cursor->data ? cursor->data + cursor->at : NULL;
    if (start && count && !cursor->reading) memcpy(start, from, count * item_bytes);
    cursor->at += bytes;
    return start;
}

static void word(cursor *cursor, uint64_t *value)
{
    const uint64_t *stored = field(cursor, value, 1, sizeof *value);
    if (cursor->reading) *value = stored ? *stored : 0;
}

static void text(cursor *cursor, const char **value)
{
    uint64_t bytes = cursor->reading ? 0 : strlen(*value) + 1;
    word(cursor, &bytes);
    const char *stored = field(cursor, *value, bytes, 1);
    if (!cursor->reading) return;
    cursor->overrun |= !stored || !bytes || stored[bytes - 1] != 0;
    *value = stored;
}

static void walk_version(cursor *cursor, ev_version *version)
{
    word(cursor, &version->number);
    word(cursor, &version->epoch);
    word(cursor, &version->tail_segment);
    word(cursor, &version->tail_bytes);
    text(cursor, &version->name);
    text(cursor, &version->catalog);
    word(cursor, &version->tally_count);
    const ev_tally *tallies =
        field(cursor, version->tallies, version->tally_count, sizeof *tallies);
    if (cursor->reading) version->tallies = tallies;
}

static ev_status walk(cursor *cursor, ev_head *head)
{
    uint64_t *words[] = {&head->backend,      &head->id[0],        &head->id[1],
                         &head->next_segment, &head->next_block,   &head->next_space,
                         &head->needed_bytes, &head->extent_count, &head->version_count};
    for (size_t i = 0; i < sizeof words / sizeof *words; i++) word(cursor, words[i]);
    const ev_extent *extents = field(cursor, head->extents, head->extent_count, sizeof *extents);
    if (cursor->reading) {
        head->extents = extents;
        cursor->overrun |= head->version_count > cursor->end / 64;
        if (cursor->overrun) return EV_OK;
        head->versions = calloc(head->version_count + 1, sizeof *head->versions);
        if (!head->versions) return ev_out_of_memory();
    }
    for (uint64_t i = 0; i < head->version_count; i++) walk_version(cursor, &head->versions[i]);
    return EV_OK;
}

static bool is_sound(const ev_head *head)
{
    bool sound = head->backend <= EV_LMDB && head->next_segment - 1 < COUNT_MAX &&
                 head->next_block - 1 < COUNT_MAX && head->next_space - 1 < UINT32_MAX;
    for (uint64_t i = 0; i < head->extent_count; i++) {
        const ev_extent *extent = &head->extents[i];
        sound &= extent->number < head->next_segment && extent->bytes <= EV_SEGMENT_BYTES_MAX &&
                 extent->number > (i ? extent[-1].number : 0);
    }
    for (uint64_t i = 0; i < head->version_count; i++) {
        const ev_version *version = &head->versions[i];
        sound &= version->number > (i ? version[-1].number : 0) && version->number < COUNT_MAX &&
                 version->epoch > (i ? version[-1].epoch : 0) && version->epoch < COUNT_MAX;
        for (uint64_t k = 0; k < version->tally_count; k++) {
            const ev_tally *tally = &version->tallies[k];
            sound &= tally->space > 0 && tally->space < head->next_space &&
                     tally->record_bytes <= EV_RECORD_BYTES_MAX && tally->pushes <= INT64_MAX &&
                     tally->rows < COUNT_MAX;
        }
    }
    return sound;
}

static uint32_t crc_of(const uint8_t *encoded, uint32_t bytes)
{
    return ev_crc(encoded + offsetof(preamble, bytes), bytes - offsetof(preamble, bytes));
}

static ev_status decode(ev_head *head, const char *path)
{
    const preamble *start = (const preamble *)head->encoded;
    if (head->encoded_bytes < sizeof *start || memcmp(start->magic, MAGIC, 8) != 0 ||
        start->bytes < sizeof *start || start->bytes > head->encoded_bytes ||
        start->crc != crc_of(head->encoded, start->bytes))
        return ev_fail(EV_CORRUPT, "%s is damaged, so no version opens", path);
    if (start->format > EV_FORMAT)
        return ev_fail(EV_REFUSED,
                       "%s is of format %" PRIu64 ", and this release reads up to format %d: "
                       "upgrade EmberVault",
                       path, start->format, EV_FORMAT);

    cursor cursor = {head->encoded, sizeof *start, start->bytes, .reading = true};
    head->encoded_bytes = start->bytes;
    EV_TRY(walk(&cursor, head));
    if (cursor.overrun || !is_sound(head))
        return ev_fail(EV_CORRUPT, "%s makes no sense, so no version opens", path);
    return EV_OK;
}

static ev_status free_on_failure(ev_head *head, ev_status status)
{
    if (status != EV_OK) ev_head_free(head);
    return status;
}

ev_status ev_head_encode(const ev_head *draft, ev_head *head)
{
    ev_head fields = *draft;
    cursor measured = {.at = sizeof(preamble), .end = HEAD_BYTES_MAX};
    walk(&measured, &fields);
    *head = (ev_head){.encoded_bytes = measured.at};
    if (measured.overrun) return ev_fail(EV_IO, "the kept versions no longer fit in the head");
    head->encoded = calloc(1, measured.at);
    if (!head->encoded) return ev_out_of_memory();

    walk(&(cursor){.data = head->encoded, .at = sizeof(preamble), .end = measured.at}, &fields);
    preamble *start = (preamble *)head->encoded;
    memcpy(start->magic, MAGIC, sizeof start->magic);
    start->bytes = (uint32_t)measured.at;
    start->format = EV_FORMAT;
    start->crc = crc_of(head->encoded, start->bytes);
    return free_on_failure(head, decode(head, "the new head"));
}

static ev_status load(int fd, const char *path, ev_head *head)
{
    struct stat file;
    if (fstat(fd, &file) != 0) return ev_fail_errno("measure", path);
    uint64_t bytes = EV_MIN((uint64_t)file.st_size, HEAD_BYTES_MAX);
    head->encoded = malloc(bytes + 1);
    if (!head->encoded) return ev_out_of_memory();
    while (head->encoded_bytes < bytes) {
        ssize_t got = read(fd, head->encoded + head->encoded_bytes, bytes - head->encoded_bytes);
        if (got == 0) break;
        if (got > 0) head->encoded_bytes += (uint64_t)got;
        else if (errno != EINTR) return ev_fail_errno("read", path);
    }
    return decode(head, path);
}

static ev_status read_file(const char *folder, const char *name, ev_head *head)
{
    ev_path path;
    *head = (ev_head){0};
    int fd = open(ev_join(path, folder, name), O_RDONLY | O_CLOEXEC);
    if (fd < 0 && errno == ENOENT)
        return ev_fail(EV_CORRUPT, "%s is missing, so no version opens", path);
    if (fd < 0) return ev_fail_errno("open", path);
    ev_status status = load(fd, path, head);
    close(fd);
    return free_on_failure(head, status);
}

ev_status ev_head_read(const char *path, bool salvage, ev_head *head)
{
    ev_failure failure = {0};
    ev_status status = ev_failure_keep(&failure, read_file(path, "HEAD", head));
    if (status == EV_CORRUPT && salvage && read_file(path, "HEAD.spare", head) == EV_OK)
        return EV_OK;
    return ev_failure_raise(&failure);
}

ev_status ev_head_write(const char *folder, const ev_head *head)
{
    ev_path next, path;
    ev_join(next, folder, "HEAD.next");
    EV_TRY(ev_write_file(next, O_TRUNC, 0, head->encoded, head->encoded_bytes));
    EV_TRY(ev_sync_path(next));
    if (rename(next, ev_join(path, folder, "HEAD")) != 0) return ev_fail_errno("replace", path);
    EV_TRY(ev_sync_path(folder));
    /* Only a repair reads the spare, and it checks it: no promise rests on this write. */
    ev_write_file(ev_join(path, folder, "HEAD.spare"), 0, 0, head->encoded, head->encoded_bytes);
    return EV_OK;
}

ev_status ev_head_create(const char *path, ev_backend backend, const uint64_t id[2])
{
    ev_head draft = {backend, {id[0], id[1]}, .next_segment = 1, .next_block = 1, .next_space = 1};
    ev_head head;
    ev_path parent;
    /* The folder's own name goes first: whoever finds a head may then rely on it. */
    EV_TRY(ev_sync_path(ev_join(parent, path, "..")));
    EV_TRY(ev_head_encode(&draft, &head));
    ev_status status = ev_head_write(path, &head);
    ev_head_free(&head);
    return status;
}

void ev_head_free(ev_head *head)
{
    free(head->versions);
    free(head->encoded);
    *head = (ev_head){0};
}

const ev_version *ev_head_find(const ev_head *head, uint64_t number)
{
    for (uint64_t i = head->version_count; i--;)
        if (!number || head->versions[i].number == number) return &head->versions[i];
    return NULL;
}

ev_status ev_head_lacks(const char *folder, uint64_t number)
{
    return ev_fail(EV_INVALID, "%s does not keep version %" PRIu64, folder, number);
}

uint64_t ev_head_epoch(const ev_head *head)
{
    return head->version_count ? head->versions[head->version_count - 1].epoch : 0;
}
