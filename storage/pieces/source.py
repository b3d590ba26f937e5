"""The checkpoint that a piece is made from, and what changed in it since an earlier one."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from embervault.storage.pieces.manifest import Cursor
from embervault.storage.pieces.places import Location
from embervault.storage.protocol import Ids, Records, Version
from embervault.storage.spec import TableSpec
from embervault.storage.store import Store

NO_IDS: Ids = np.empty(0, np.int64)

_SHARD_ATTACHMENT = "embervault.shard"


@runtime_checkable
class Shards(Protocol):
    """A cluster's folders, open at one cut, as `embervault.ps.folders.open_shards` gives them."""

    @property
    def stores(self) -> Sequence[Store]:
        """Read-only, by position."""

    @property
    def cluster(self) -> str:
        """The cluster's id."""

    @property
    def cut(self) -> Version:
        """The cluster's checkpoint."""


Sendable = Store | Location | Shards


@dataclass(frozen=True)
class Source:
    """Read-only stores at one checkpoint: a single store, or a cluster's shards in order."""

    stores: Sequence[Store]
    id: str
    version: int
    name: str | None

    @classmethod
    def of(cls, store: Store) -> Self:
        """A read-only store, at the version that it has open."""
        if _SHARD_ATTACHMENT in store.attachments:
            raise ValueError(f"{store.path} is one shard: pass open_shards(all the folders)")
        version = _open_version(store)
        return cls([store], store.id, version.version, version.name)

    @property
    def cursors(self) -> tuple[Cursor, ...]:
        """Where each store stands."""
        return tuple(Cursor(s.id, s.version, _open_version(s).time) for s in self.stores)

    @property
    def specs(self) -> dict[str, TableSpec]:
        """The tables, which are the same on every shard."""
        return {name: table.spec for name, table in self.stores[0].tables.items()}

    def keeps(self, cursors: Sequence[Cursor]) -> bool:
        """Whether every store still keeps the version in `cursors`."""
        return len(cursors) == len(self.stores) and all(
            cursor in (Cursor(store.id, kept.version, kept.time) for kept in store.versions())
            for cursor, store in zip(cursors, self.stores, strict=True)
        )


def _open_version(store: Store) -> Version:
    for version in store.versions():
        if version.version == store.version:
            return version
    raise ValueError(f"{store.path} has no checkpoint yet")


@contextmanager
def reading(store: Sendable, version: int | str | None) -> Iterator[Source]:
    """`store` at a durable version: by default a reader's own, or else the newest."""
    if isinstance(store, Shards):
        if version is not None:
            raise ValueError("open the shards at the version that you want, and pass no version")
        yield Source(store.stores, store.cluster, store.cut.version, store.cut.name)
    elif isinstance(store, Store) and store.readonly and version is None:
        yield Source.of(store)
    else:
        path = store.path if isinstance(store, Store) else store
        with Store(path, readonly=True, version=version) as reader:
            yield Source.of(reader)


class IdSet:
    """Sorted ids, at 8 bytes each."""

    def __init__(self, batches: Iterable[Ids]) -> None:
        self._ids = np.concatenate([NO_IDS, *batches])
        self._ids.sort()

    def contains(self, ids: Ids) -> NDArray[np.bool_]:
        """Which of `ids` are in the set."""
        if not len(self._ids):
            return np.zeros(len(ids), np.bool_)
        found: NDArray[np.bool_] = self._ids.take(self._ids.searchsorted(ids), mode="clip") == ids
        return found


class Changes:
    """How one table of one store differs from version `since`, or from nothing if that is None.

    Go through `written()` before `deleted()`. Both cost only what changed.
    """

    def __init__(self, store: Store, table: str, since: int | None) -> None:
        self._store, self._table, self._since = store, table, since
        self._written: list[Ids] = []

    def written(self, *, candidates: bool = False) -> Iterator[Records]:
        """The records that are new or changed."""
        for batch in self._records(self._store.version, self._since, candidates):
            if self._since is not None:
                self._written.append(batch.ids.copy())
            yield batch

    def deleted(self, *, candidates: bool = False) -> Iterator[Ids]:
        """The ids that lost their record, and were given none by `written()`."""
        if self._since is not None:
            written = IdSet(self._written)
            for ids, _ in self._records(self._since, self._store.version, candidates):
                yield ids[~written.contains(ids)]

    def unchanged(self) -> Iterator[Records]:
        """All other records, at the cost of a scan."""
        written = IdSet(self._written)
        for ids, records in self._records(self._store.version, None, False):
            same = ~written.contains(ids)
            yield Records(ids[same], records.compress(same))

    def _records(self, version: int, unless: int | None, candidates: bool) -> Iterator[Records]:
        return self._store.records_at(self._table, version, unless=unless, candidates=candidates)
