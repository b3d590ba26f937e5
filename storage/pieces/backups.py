"""Full and incremental backups, with all that training needs to resume."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from embervault.storage.pieces.destination import Destination
from embervault.storage.pieces.manifest import Piece, PieceError
from embervault.storage.pieces.parts import (
    Change,
    PartWriter,
    Progress,
    copy_state,
    scratch_store,
    stored_changes,
)
from embervault.storage.pieces.places import Location, sync_folder
from embervault.storage.pieces.sending import Sender
from embervault.storage.pieces.source import Changes, Sendable, reading
from embervault.storage.store import Store


def backup(
    store: Sendable,
    url: Location,
    *,
    version: int | str | None = None,
    full: bool = False,
    keep: int | None = None,
    model_id: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Piece | None:
    """Add a checkpoint to the backups at `url`. Returns None if it is the newest there already.

    The backup is incremental if the store still keeps the version of the last one. With `keep`,
    only that many full backups stay, each with its incremental ones. The store is only read.
    """
    destination = Destination(url, storage_options)
    with reading(store, version) as source:
        model = model_id or source.id
        sender = Sender(destination, source, "backup", model, source.specs, keep=keep)
        reason = "it was asked for" if full else sender.reason_for_base()
        if reason is None and sender.up_to_date:
            return None

        def write(piece: Piece, since: Sequence[int | None]) -> list[PartWriter]:
            with PartWriter(destination, piece, "rows", piece.tables, progress) as writer:
                for shard, shard_since in zip(source.stores, since, strict=True):
                    _write_shard(shard, shard_since, writer)
            return [writer]

        return sender.send(reason, write)


def _write_shard(store: Store, since: int | None, writer: PartWriter) -> None:
    for name, table in store.tables.items():
        changes = Changes(store, name, since)
        kinds = (False, True) if table.spec.has_admission else (False,)
        for candidates in kinds:
            for ids, records in changes.written(candidates=candidates):
                writer.add(Change(name, ids, records))
        for candidates in kinds:
            for ids in changes.deleted(candidates=candidates):
                writer.add(Change(name, ids, None))
    writer.end_shard(store)


def restore(
    url: Location,
    path: Location,
    *,
    version: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Piece:
    """Write a new store at `path` from the backups, or the published model, at `url`.

    `version` is a number or name in the original store; the default is the newest piece. A
    cluster's backup gives the folders `shard-0`, `shard-1`... in `path`. It appears whole or not
    at all. Returns the last piece that was applied.
    """
    path = Path(path).resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{path} already exists: restore to a new or empty folder")
    destination = Destination(url, storage_options)
    destination.look()
    last = _find(destination, version)
    path.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=".restoring-", dir=path.parent))
    try:
        _replay(destination, last, staging / "store", progress)
        sync_folder(staging / "store")
        (staging / "store").rename(path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    sync_folder(path.parent)
    return last


def _find(destination: Destination, version: int | str | None) -> Piece:
    model = destination.owner().model
    if version is None:
        try:
            return destination.piece(destination.numbers[-1])
        except PieceError as error:
            raise _with_alternative(error, destination, destination.numbers[-1]) from error
    pieces = [piece for piece in destination.readable() if piece.model == model]
    for piece in pieces:
        if version in (piece.version, piece.name):
            return piece
    held = [str(piece.name or piece.version) for piece in pieces]
    raise ValueError(
        f"{destination} has no version {version!r}; its newest: {', '.join(held[:20])}"
    )


def _replay(destination: Destination, last: Piece, path: Path, progress: Progress | None) -> None:
    shards = len(last.cursors) if last.purpose == "backup" else 1
    reached = last.number
    try:
        base = destination.base_of(last)
        chain = [base, *destination.after(base, last.number)]
        for shard in range(shards):
            with scratch_store(path if shards == 1 else path / f"shard-{shard}") as store:
                store.bypass_page_cache()
                for name, spec in last.tables.items():
                    store.open_table(name, spec)
                for piece in chain:
                    reached = piece.number
                    wanted = shard if shards > 1 else None
                    attachments = _apply(destination, piece, wanted, store, progress)
                store.set_step(last.step)
                store.set_day(last.day)
                store.checkpoint(last.name, attachments).wait()
    except PieceError as error:
        raise _with_alternative(error, destination, reached) from error


def _apply(
    destination: Destination,
    piece: Piece,
    shard: int | None,
    store: Store,
    progress: Progress | None,
) -> dict[str, bytes]:
    """Apply one shard's parts, or all if `shard` is None. Returns the attachments."""
    attachments: dict[str, bytes] = {}
    for part in piece.parts:
        if part.role == "rows" and shard in (None, part.shard):
            with destination.opening(piece, part) as opened:
                for change in stored_changes(opened, piece):
                    change.apply(store.tables[change.table])
                    if progress:
                        progress(len(change.ids))
                attachments = copy_state(opened, store)
    return attachments


def _with_alternative(error: PieceError, destination: Destination, broken: int) -> PieceError:
    """`error`, and the newest version before piece `broken` that has all its manifests."""
    whole: Piece | None = None
    for number in destination.numbers:
        with suppress(PieceError):
            piece = destination.piece(number)
            if number < broken and piece.parent in (None, whole and whole.id):
                whole = piece
    hint = f"the newest earlier backup is version {whole.version}" if whole else "none is earlier"
    return PieceError(f"{error}; nothing was restored, and {hint}")
