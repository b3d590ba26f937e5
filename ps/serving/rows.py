"""One shard of one model, as a replica holds it: the newest rows, and the way back.

Before a delta touches a row, the row goes into the delta's undo tables. A lookup at a version
reads the tables and lays the later undos over the result. So a delta is invisible until the
switch, which copies nothing, and a client can ask every shard for the same recent version.
"""

import tempfile
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from embervault.ps.partition import Partition
from embervault.ps.wire import check_call_size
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


class ModelRows:
    """A base and its deltas. One thread applies pieces; any number look up."""

    def __init__(
        self, base: Piece, share: Share, scratch: Path | None, cache_bytes: int | None
    ) -> None:
        self.base, self.specs = base, base.tables
        self.rows: dict[str, int] = {}
        self.versions: tuple[Piece, ...] = ()
        self._share, self._partition = share, Partition("hash", share.shards)
        self.sharded = share.shards > 1
        self._lock = threading.Lock()
        self._held: list[_Held] = []
        self._written_bytes = 0
        with ExitStack() as stack:
            folder = tempfile.TemporaryDirectory(prefix="embervault-replica-", dir=scratch)
            path = Path(stack.enter_context(folder))
            self._store = stack.enter_context(scratch_store(path, cache_bytes))
            # With the seed fixed, an undo table gives the same unseen rows as its own table.
            self._tables = {
                name: self._store.open_table(str(index), spec.with_seed(spec.seed(name)))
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

    def apply(self, piece: Piece, changes: Iterable[Change]) -> None:
        """Switch to `piece`. If this raises, lookups and the next `apply` see none of it."""
        self._roll_back()
        for change in changes:
            name, ids, records = change
            if self.sharded:
                own = self._partition.owners(ids) == self._share.shard
                ids, records = ids[own], None if records is None else records.compress(own)
            if not self._held:
                Change(name, ids, records).apply(self._tables[name])
                continue
            size = max(256, _CHUNK_BYTES // self.specs[name].record_dtype.itemsize)
            for at in range(0, len(ids), size):
                some = slice(at, at + size)
                self._change(Change(name, ids[some], None if records is None else records[some]))
        self.rows = {name: len(table) for name, table in self._tables.items()}
        with self._lock:
            if self._held:
                self._held[-1].used = time.monotonic()
            self._held.append(_Held(piece))
            self.versions = (*self.versions, piece)
        self.tidy()

    def _change(self, change: Change) -> None:
        name, ids, _ = change
        table, undos = self._tables[name], self._held[-1].undos
        if name not in undos:
            label = f"{table.name}@{self._held[-1].piece.number}"
            touched = self._store.open_table(f"{label}-ids", ID_SET)
            undos[name] = _Undo(touched, self._store.open_table(label, table.spec))
        # Until the table changes, these two writes make no difference to any lookup.
        undos[name].before.assign_records(*table.pull_records(ids))
        add_ids(undos[name].touched, ids)
        with self._lock:
            change.apply(table)

    def _roll_back(self) -> None:
        """Take back what a delta that failed half way had done."""
        if not self._held:
            return
        undos = self._held[-1].undos
        for name, undo in list(undos.items()):
            for ids, _ in undo.touched.scan_records():
                with self._lock:
                    self._tables[name].delete(ids)
                    self._tables[name].assign_records(*undo.before.pull_records(ids))
            with self._lock:
                del undos[name]
            self._drop({name: undo})

    def tidy(self) -> None:
        """Let old versions go, and reclaim the space of what was replaced."""
        while len(self._held) > 1 and (len(self._held) > VERSIONS_MAX or self._idle(self._held[0])):
            with self._lock:
                gone = self._held.pop(0)
                self.versions = self.versions[1:]
            self._drop(gone.undos)
        # Rows reach the disk only when the cache is too small; then commits let the log shrink.
        if self._store.stats().written_bytes > self._written_bytes:
            self._store.checkpoint().wait()
            self._written_bytes = self._store.stats().written_bytes

    @property
    def idle(self) -> bool:
        """Whether nobody has asked for any version lately."""
        return all(map(self._idle, self._held))

    def touch(self) -> None:
        """Count the newest version as just used."""
        self._held[-1].used = time.monotonic()

    @staticmethod
    def _idle(held: _Held) -> bool:
        return time.monotonic() - held.used > HISTORY_SECONDS

    def _drop(self, undos: Mapping[str, _Undo]) -> None:
        for undo in undos.values():
            for table in undo:
                self._store.drop(table.name)

    def close(self) -> None:
        """Free the memory and the scratch folder. Lookups find no version after this."""
        with self._lock:
            self._held, self.versions = [], ()
        self._resources.close()
