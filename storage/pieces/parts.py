"""The stores inside a piece.

A part holds the written rows in tables of their own names, and the deleted ids as the rows of one
more table for each. No id is in both, so parts and batches apply in any order.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from embervault.storage.initializers import Zeros
from embervault.storage.lifecycle import COUNTERS
from embervault.storage.pieces.destination import STAMP, Destination
from embervault.storage.pieces.manifest import Part, Piece, Role
from embervault.storage.pieces.places import sizes_in
from embervault.storage.protocol import Ids, StoreLike, TableLike
from embervault.storage.spec import TableSpec
from embervault.storage.store import Store

PART_BYTES = 2**30
"""A part ends at about this size, which bounds the memory and scratch space on both sides."""

ID_SET = TableSpec(1, initializer=Zeros())
"""A table that matters only for which ids it has."""

Progress = Callable[[int], None]
"""Is told how many more rows are done."""

_CACHE_BYTES = 32 * 2**20
_INDEX_BYTES = 32


class Change(NamedTuple):
    """A batch of written records, or of deleted ids if `records` is None."""

    table: str
    ids: Ids
    records: NDArray[np.void] | None

    def apply(self, table: TableLike) -> None:
        """Make the change."""
        if self.records is None or self.records.dtype == COUNTERS:
            table.delete(self.ids)  # A candidate may have been a row before.
        if self.records is not None:
            table.assign_records(self.ids, self.records)


def scratch_store(path: Path, cache_bytes: int | None = _CACHE_BYTES) -> Store:
    """A store in the portable format that commits only when it is told to."""
    return Store(path, cache_bytes=cache_bytes, backend="mmap", keep=1, autocommit=False, threads=1)


def add_ids(table: TableLike, ids: Ids) -> None:
    """Add to a table of spec `ID_SET`."""
    table.assign_records(ids, np.zeros(len(ids), ID_SET.record_dtype))


def _deletion_tables(tables: Mapping[str, TableSpec]) -> dict[str, str]:
    prefix = "deleted-"
    while any(name.startswith(prefix) for name in tables):
        prefix = "_" + prefix
    return {name: f"{prefix}{index}" for index, name in enumerate(sorted(tables))}


def changes_in(destination: Destination, piece: Piece, part: Part) -> Iterator[Change]:
    """All that a part holds. Each row's checksum is checked as it is read."""
    with destination.opening(piece, part) as store:
        yield from stored_changes(store, piece)


def stored_changes(store: Store, piece: Piece) -> Iterator[Change]:
    """The same, from a part that is already open."""
    for name, deletions in _deletion_tables(piece.tables).items():
        for ids, _ in store.records_at(deletions, store.version):
            yield Change(name, ids, None)
        for candidates in (False, True) if piece.tables[name].has_admission else (False,):
            for ids, records in store.records_at(name, store.version, candidates=candidates):
                yield Change(name, ids, records)


def copy_state(source: StoreLike, target: StoreLike) -> dict[str, bytes]:
    """Copy the step, the day and each table's `t`. Returns the attachments to commit with them."""
    target.set_step(source.step)
    target.set_day(source.day)
    for name, table in target.tables.items():
        if name in source.tables:
            table.set_pushes(source.tables[name].pushes)
    return {name: data for name, data in source.attachments.items() if name != STAMP}


class PartWriter(ExitStack):
    """Writes the parts of one role. Leaving its block drops a part that was not ended."""

    def __init__(
        self,
        destination: Destination,
        piece: Piece,
        role: Role,
        tables: Mapping[str, TableSpec],
        progress: Progress | None = None,
    ) -> None:
        super().__init__()
        self.parts: list[Part] = []
        self.rows = self.deleted = 0
        self._destination, self._piece, self._tables = destination, piece, tables
        self._role: Role = role
        self._progress = progress
        self._deletions = _deletion_tables(piece.tables)
        self._store: Store | None = None
        self._shard = self._bytes = 0

    def add(self, change: Change) -> None:
        """Write a batch of the current shard."""
        name, ids, records = change
        if not len(ids):
            return
        store = self._open()
        if records is None:
            add_ids(store.open_table(self._deletions[name], ID_SET), ids)
            self.deleted += len(ids)
        else:
            store.tables[name].assign_records(ids, records)
            self.rows += 0 if records.dtype == COUNTERS else len(ids)
            self._bytes += records.nbytes
        self._bytes += _INDEX_BYTES * len(ids)
        if self._progress:
            self._progress(len(ids))
        if self._bytes >= PART_BYTES:
            self._end_part(None)

    def end_shard(self, state: StoreLike | None = None) -> None:
        """Move on to the next shard. The last part of this one also holds all else of `state`."""
        # Even a base with no rows is a store.
        needed = self._piece.parent is None and self._role == "rows" and not self.parts
        if self._store is not None or state is not None or needed:
            self._end_part(state)
        self._shard += 1

    @property
    def _folder(self) -> str:
        return f"{self._role}-{len(self.parts)}"

    def _open(self) -> Store:
        if self._store is None:
            building = self._destination.place.building(f"{self._piece.folder}/{self._folder}")
            self._store = self.enter_context(scratch_store(self.enter_context(building)))
            if self._piece.purpose == "backup":  # Replicas read a published piece at once.
                self._store.bypass_page_cache()
            for name, spec in self._tables.items():
                self._store.open_table(name, spec)
            self._store.set_step(self._piece.step)
        return self._store

    def _end_part(self, state: StoreLike | None) -> None:
        store = self._open()
        attachments = {} if state is None else copy_state(state, store)
        attachments[STAMP] = self._piece.stamp(self._folder)
        store.checkpoint(attachments=attachments).wait()
        store.close()
        files = sizes_in(Path(store.path))
        self.close()
        self.parts.append(Part(self._folder, self._shard, self._role, files))
        self._store, self._bytes = None, 0
