"""Copying a store or cluster into new folders: other shards, partition or backend."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from embervault.ps.cuts import new_stamps
from embervault.ps.folders import open_shards
from embervault.ps.partition import Partition, PartitionKind
from embervault.storage import Records, Store, Table
from embervault.storage.folder import WriterLock, is_store
from embervault.tools.output import is_vacant, new_folder
from embervault.tools.stores import (
    CACHE_BYTES,
    FilePath,
    Location,
    VersionKey,
    find_folders,
    open_for_loading,
)
from embervault.tools.streams import Progress, ahead, no_progress


@dataclass(frozen=True)
class Copy:
    """New folders that hold the source's `version` as their version 1. `rows` is by table."""

    folders: list[str]
    version: int
    step: int
    rows: dict[str, int]


@contextmanager
def replacing_store(out: Path, sources: Sequence[Path], force: bool) -> Iterator[Path]:
    """`new_folder`, for a store. `force` replaces only stores, and none that is in use."""
    target = out.resolve()
    for source in map(Path.resolve, sources):
        if source.is_relative_to(target) or target.is_relative_to(source):
            raise ValueError(f"{out} overlaps the original, {source}; choose a folder elsewhere")
    with ExitStack() as locks:
        if not is_vacant(out):
            if not force:
                raise FileExistsError(f"{out} exists; pass --force to replace it")
            old = [out] if out.is_file() or is_store(out) else list(out.iterdir())
            if not all(map(is_store, old)):
                raise ValueError(f"{out} holds something other than a store, so it stays")
            for folder in old:
                locks.callback(WriterLock(folder).release)
        with new_folder(out, replace=force) as draft:
            yield draft


def shard_folders(parent: Path, shards: int) -> list[Path]:
    """One shard is a plain store, in `parent` itself."""
    return [parent] if shards == 1 else [parent / f"shard-{i}" for i in range(shards)]


def _place(batch: Records, tables: Sequence[Table], partition: Partition) -> None:
    if len(tables) == 1:
        tables[0].assign_records(*batch)
        return
    parts = partition.split(batch.ids, tables[0].spec.vocabulary_size)
    for table, part in zip(tables, parts, strict=True):
        table.assign_records(batch.ids[part], batch.records.take(part))


def _copy_rows(
    sources: Sequence[Store],
    targets: Sequence[Store],
    partition: Partition,
    advance: Callable[[int], object],
) -> None:
    """Copy every table with its slots, counters, candidates and `t`, and the step and the day."""
    for name, first in sources[0].tables.items():
        tables = [target.open_table(name, first.spec) for target in targets]
        for source in sources:
            for candidates in (False, True) if first.spec.lifecycle else (False,):
                for batch in ahead(source.table(name).scan_records(candidates=candidates)):
                    _place(batch, tables, partition)
                    advance(0 if candidates else len(batch.ids))
        for table in tables:
            table.set_pushes(first.pushes)
    for target in targets:
        target.set_step(sources[0].step)
        target.set_day(sources[0].day)


def write_copy(
    sources: Sequence[Store],
    folders: Sequence[Path],
    partition: Partition,
    *,
    backend: str,
    name: str | None,
    attachments: Mapping[str, bytes],
    progress: Progress,
) -> dict[str, int]:
    """Fill empty folders from the shards `sources`. Returns the rows written, by table."""
    total, done = sum(len(table) for store in sources for table in store.tables.values()), 0

    def advance(rows: int) -> None:
        nonlocal done
        progress(done := done + rows, total)

    options: dict[str, Any] = {"backend": backend, "cache_bytes": CACHE_BYTES // len(folders)}
    with ExitStack() as stack:
        targets = [stack.enter_context(open_for_loading(f, **options)) for f in folders]
        _copy_rows(sources, targets, partition, advance)
        stamps = new_stamps([target.id for target in targets], partition.kind, cut=1)
        marks = [stamp.attachment() if len(targets) > 1 else {} for stamp in stamps]
        marks[0] |= attachments
        for checkpoint in [
            t.checkpoint(name, mark) for t, mark in zip(targets, marks, strict=True)
        ]:
            checkpoint.wait()
        return {table: sum(len(t.table(table)) for t in targets) for table in targets[0].tables}


def reshard_store(
    location: Location,
    out: FilePath,
    shards: int,
    *,
    partition: PartitionKind | None = None,
    backend: str | None = None,
    version: VersionKey = None,
    force: bool = False,
    progress: Progress = no_progress,
) -> Copy:
    """Write one version, with all its state, to `out/shard-0` and so on; one shard, to `out`.

    The partition and the backend stay as they are unless given. The original is only read.
    """
    folders, out = find_folders(location), Path(out)
    with open_shards(folders, version) as source:
        layout = Partition(partition or source.partition.kind, shards)
        with replacing_store(out, folders, force) as draft:
            rows = write_copy(
                source.stores,
                shard_folders(draft, shards),
                layout,
                backend=backend or backend_like(source.stores[0]),
                name=source.cut.name,
                attachments=source.attachments,
                progress=progress,
            )
    return Copy(
        list(map(str, shard_folders(out, shards))), source.cut.version, source.cut.step, rows
    )


def backend_like(store: Store) -> str:
    """`pmem` and `mmap` share a format, so the new folder's device chooses between them."""
    return "lmdb" if store.backend == "lmdb" else "auto"
