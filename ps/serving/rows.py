"""One shard of one model, as a replica holds it: the newest rows, and the way back.

A first pass over a delta checks it, and copies the rows that it will replace into undo tables.
A lookup at a version reads the tables and lays the later undos over the result. So the second pass
is invisible until the switch, and a client can ask every shard for the same recent version.
"""

import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from embervault.ps.partition import Partition
from embervault.ps.wire import check_call_size
from embervault.storage.machine import default_cache_bytes
from embervault.storage.pieces import Piece
from embervault.storage.pieces.parts import ID_SET, Change, add_ids, scratch_store
from embervault.storage.protocol import Ids, TableLike
from embervault.storage.spec import TableSpec

VERSIONS_MAX = 16
HISTORY_SECONDS = 30.0
"""A version that is not the newest goes when nobody has asked for it for this long."""

_CHUNK_BYTES = 2**18  # A lookup waits for one chunk at most.


class Share(NamedTuple):
    """Which of a model's rows a replica holds: those that hash to `shard` of `shards`."""

    shard: int = 0
    shards: int = 1

    def check(self) -> "Share":
        """Return the share if it is a possible one."""
        Partition("hash", self.shards)
        if type(self.shard) is not int or not 0 <= self.shard < self.shards:
            raise ValueError(f"shard must be from 0 to {self.shards - 1}, not {self.shard}")
        return self


class _Undo(NamedTuple):
    touched: TableLike
    before: TableLike


@dataclass
class _Held:
    """A version that can be read, and the undos of the delta that follows it."""

    piece: Piece
    undos: dict[str, _Undo] = field(default_factory=dict)
    used: float = field(default_factory=time.monotonic)


def spec_of(specs: Mapping[str, TableSpec], name: str) -> TableSpec:
    """The spec of a table that a caller names."""
    if name not in specs:
        raise ValueError(f"there is no table {name!r}; the model has {sorted(specs)}")
    return specs[name]


class _Scratch:
    """A store that nobody will open again."""

    def __init__(self, stack: ExitStack, folder: Path | None, cache_bytes: int) -> None:
        path = tempfile.TemporaryDirectory(prefix="embervault-replica-", dir=folder)
        self.store = stack.enter_context(
            scratch_store(Path(stack.enter_context(path)), cache_bytes)
        )
        self._written_bytes = 0

    def reclaim(self) -> None:
        """Rows reach the disk only if the cache is too small; then commits let the log shrink."""
        if self.store.stats().written_bytes > self._written_bytes:
            self.store.checkpoint().wait()
            self._written_bytes = self.store.stats().written_bytes


class ModelRows:
    """A base and its deltas. One thread applies pieces; any number look up.

    If `spoiled`, a delta failed half way: the versions still read right, but none can follow.
    """

    def __init__(
        self, base: Piece, share: Share, scratch: Path | None, cache_bytes: int | None
    ) -> None:
        self.base, self.specs = base, base.tables
        self.rows: dict[str, int] = {}
        self.versions: tuple[Piece, ...] = ()
        self.sharded, self.spoiled = share.shards > 1, False
        self._share, self._partition = share, Partition("hash", share.shards)
        self._lock = threading.Lock()
        self._held: list[_Held] = []
        cache_bytes = default_cache_bytes() if cache_bytes is None else cache_bytes
        with ExitStack() as stack:
            # Two stores, so that no lookup waits while an undo takes fresh memory.
            self._undos = _Scratch(stack, scratch, cache_bytes // 8)
            self._newest = _Scratch(stack, scratch, cache_bytes - cache_bytes // 8)
            # With the seed fixed, an undo table gives the same unseen rows as its own table.
            self._tables = {
                name: self._newest.store.open_table(str(index), spec.with_seed(spec.seed(name)))
                for index, (name, spec) in enumerate(self.specs.items())
            }
            self._resources = stack.pop_all()

    def lookup(
        self, method: str, wanted: Sequence[tuple[str, Ids]], version: str | None
    ) -> tuple[Piece, list[NDArray[Any]]] | None:
        """`pull` or `contains` on each (table, ids), at the piece of id `version` or the newest.

        Returns None if that version is not held.
        """
        with self._lock:
            for at in reversed(range(len(self._held))):
                held = self._held[at]
                if version is None or version == held.piece.id:
                    check_call_size(sum(ids.size * self._row_bytes(name) for name, ids in wanted))
                    held.used = time.monotonic()
                    later = self._held[at:][::-1]
                    return held.piece, [self._read(method, *one, later) for one in wanted]
        return None

    def _row_bytes(self, name: str) -> int:
        spec = spec_of(self.specs, name)
        return spec.dim * spec.compute_dtype.itemsize

    def _read(self, method: str, name: str, ids: Ids, later: list[_Held]) -> NDArray[Any]:
        result: NDArray[Any] = getattr(self._tables[name], method)(ids)
        for held in later:
            if (undo := held.undos.get(name)) and (hit := undo.touched.contains(ids)).any():
                result[hit] = getattr(undo.before, method)(ids[hit])
        return result

    def load(self, changes: Iterable[Change]) -> None:
        """Fill the tables from the base."""
        for change in map(self._own, changes):
            change.apply(self._tables[change.table])
        self._switch(self.base)

    def apply(self, piece: Piece, read: Callable[[], Iterable[Change]]) -> None:
        """Switch to a delta, which is read twice. If this raises, lookups see none of it."""
        undos: dict[str, _Undo] = {}
        try:
            for change in self._chunks(read()):
                self._save(change, undos)
        except BaseException:
            self._drop(undos)
            raise
        self._held[-1].undos, self.spoiled = undos, True
        for change in self._chunks(read()):
            with self._lock:
                change.apply(self._tables[change.table])
        self.spoiled = False
        self._switch(piece)

    def _own(self, change: Change) -> Change:
        if not self.sharded:
            return change
        name, ids, records = change
        own = self._partition.owners(ids) == self._share.shard
        return Change(name, ids[own], None if records is None else records.compress(own))

    def _chunks(self, changes: Iterable[Change]) -> Iterator[Change]:
        for name, ids, records in map(self._own, changes):
            size = max(256, _CHUNK_BYTES // self.specs[name].record_dtype.itemsize)
            for some in (slice(at, at + size) for at in range(0, len(ids), size)):
                yield Change(name, ids[some], None if records is None else records[some])
                time.sleep(0)  # A lookup that waits for the core or the lock goes first.

    def _save(self, change: Change, undos: dict[str, _Undo]) -> None:
        table, store = self._tables[change.table], self._undos.store
        if change.table not in undos:
            label = f"{table.name}@{self._held[-1].piece.number}"
            touched = store.open_table(f"{label}-ids", ID_SET)
            undos[change.table] = _Undo(touched, store.open_table(label, table.spec))
        undo = undos[change.table]
        undo.before.assign_records(*table.pull_records(change.ids))
        add_ids(undo.touched, change.ids)

    def _switch(self, piece: Piece) -> None:
        self.rows = {name: len(table) for name, table in self._tables.items()}
        with self._lock:
            self.touch()
            self._held.append(_Held(piece))
            self.versions = (*self.versions, piece)
        self.tidy()

    def tidy(self) -> None:
        """Let old versions go, and reclaim the space of what was replaced."""
        while len(self._held) > 1 and (len(self._held) > VERSIONS_MAX or self._idle(self._held[0])):
            with self._lock:
                gone = self._held.pop(0)
                self.versions = self.versions[1:]
            self._drop(gone.undos)
        self._newest.reclaim()
        self._undos.reclaim()

    @property
    def idle(self) -> bool:
        """Whether nobody has asked for any version lately."""
        return all(map(self._idle, self._held))

    def touch(self) -> None:
        """Count the newest version as just used."""
        for held in self._held[-1:]:
            held.used = time.monotonic()

    @staticmethod
    def _idle(held: _Held) -> bool:
        return time.monotonic() - held.used > HISTORY_SECONDS

    def _drop(self, undos: Mapping[str, _Undo]) -> None:
        for undo in undos.values():
            for table in undo:
                self._undos.store.drop(table.name)

    def close(self) -> None:
        """Free the memory and the scratch folder. Lookups find no version after this."""
        with self._lock:
            self._held, self.versions = [], ()
        self._resources.close()
