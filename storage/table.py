"""A table of an embedded store. `TableLike` documents the methods that it shares."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from embervault.ffi.ports import Port
from embervault.ffi.tables import EngineTable
from embervault.storage import shrinking
from embervault.storage._settings import check_integer
from embervault.storage.batches import (
    Batch,
    Summed,
    Update,
    as_batch,
    as_ids,
    as_push,
    as_reals,
    as_records,
    check_out,
    make_update,
)
from embervault.storage.buffers import new_rows
from embervault.storage.catalog import TableEntry
from embervault.storage.errors import StorageError
from embervault.storage.lifecycle import COUNTERS
from embervault.storage.optimizers import Optimizer
from embervault.storage.protocol import Combiner, Records, Rows, TableLike, TableStats
from embervault.storage.spec import TableSpec

if TYPE_CHECKING:
    from embervault.storage.store import Store


class Table(TableLike):
    """Made by `Store.table`. Threads may share it.

    Writes take the store's lock, so that an `atomic` block never undoes another thread's. One
    object only ever has one width and type of row, since native callers size their arrays by it.
    """

    def __init__(self, store: "Store", name: str, entry: TableEntry) -> None:
        self._store, self._engine, self._name = store, store._engine, name
        self._entry, self._dropped = entry, False
        self._row_shape, self._dtype = (entry.spec.dim,), entry.spec.compute_dtype
        self._rows = self._engine.table(entry.layout(name))

    def _bind(self, entry: TableEntry | None) -> None:
        """Follow the store's catalog."""
        if entry is None or self._dropped or entry != self._entry:
            self._rows.set_layout(entry.layout(self._name) if entry else None)
        self._entry, self._dropped = entry or self._entry, entry is None

    @property
    def _live_entry(self) -> TableEntry:
        if self._dropped:
            raise StorageError(f"table {self._name!r} is no longer in its store")
        return self._entry

    @contextlib.contextmanager
    def _raw(self, layout: Any) -> Iterator[EngineTable]:
        table = self._engine.table(layout)
        try:
            yield table
        finally:
            table.set_layout(None)

    def __repr__(self) -> str:
        return f"<Table {self._name!r} of dim {self.dim}, {self.spec.dtype}>"

    @property
    def name(self) -> str:
        return self._name

    @property
    def spec(self) -> TableSpec:
        return self._entry.spec

    @property
    def port(self) -> Port:
        """The way in for native callers."""
        return self._rows.port()

    @property
    def pushes(self) -> int:
        return self._engine.tally(self._live_entry.space).pushes

    def set_pushes(self, pushes: int) -> None:
        with self._store._lock:
            self._engine.set_pushes(self._live_entry.space, check_integer("pushes", pushes))

    def __len__(self) -> int:
        return self._engine.tally(self._live_entry.space).rows

    def pull(self, ids: ArrayLike, out: Rows | None = None) -> Rows:
        ids = as_ids(ids)
        shape = ids.shape + self._row_shape
        if out is None:
            out = np.empty(shape, self._dtype) if ids.size < 256 else new_rows(shape, self._dtype)
        else:
            check_out(out, shape, self._dtype)
        with self._store._read_lock:
            self._rows.pull_ids(ids, out)
        return out

    def pull_pooled(
        self,
        ids: ArrayLike,
        offsets: ArrayLike,
        combiner: Combiner = "sum",
        *,
        weights: ArrayLike | None = None,
        padding_id: int | None = None,
    ) -> Rows:
        batch = as_batch(self.spec, ids, np.asarray(offsets), combiner, weights, padding_id)
        out = new_rows(batch.shape + self._row_shape, self._dtype)
        with self._store._read_lock:
            self._rows.pull(batch, out)
        return out

    def _push(self, batch: Batch, update: Update, check_only: bool = False) -> None:
        with self._store._lock:
            self._rows.push(batch, update, check_only)

    def push(
        self,
        ids: ArrayLike,
        grads: ArrayLike,
        learning_rate: float | None = None,
        *,
        shows: ArrayLike | None = None,
        clicks: ArrayLike | None = None,
    ) -> None:
        spec = self._entry.spec
        batch = as_batch(spec, ids)
        self._push(batch, make_update(spec, batch, grads, learning_rate, shows, clicks))

    def push_pooled(
        self,
        ids: ArrayLike,
        offsets: ArrayLike,
        grads: ArrayLike,
        combiner: Combiner = "sum",
        *,
        weights: ArrayLike | None = None,
        padding_id: int | None = None,
        learning_rate: float | None = None,
        shows: ArrayLike | None = None,
        clicks: ArrayLike | None = None,
    ) -> None:
        batch = as_batch(self.spec, ids, np.asarray(offsets), combiner, weights, padding_id)
        self._push(batch, make_update(self.spec, batch, grads, learning_rate, shows, clicks))

    def push_summed(
        self, summed: Summed, learning_rate: float | None = None, *, check_only: bool = False
    ) -> None:
        """Push what `batches.sum_duplicates` gave; with `check_only`, only raise as that would."""
        self._push(*as_push(self.spec, summed, learning_rate), check_only)

    def assign(self, ids: ArrayLike, rows: ArrayLike, *, check_only: bool = False) -> None:
        ids = as_ids(ids)
        values = as_reals("rows", rows, ids.shape + self._row_shape, self._dtype)
        with self._store._lock:
            self._rows.assign(ids, values, check_only)

    def assign_records(
        self, ids: ArrayLike, records: NDArray[np.void], *, check_only: bool = False
    ) -> None:
        ids = as_ids(ids)
        with self._store._lock:
            entry = self._live_entry
            if getattr(records, "dtype", None) != COUNTERS:
                self._rows.assign(
                    ids, as_records(ids, records, entry.spec.record_dtype), check_only
                )
                return
            if not entry.candidate_space:
                raise ValueError(f"table {self._name!r} has no min_count, and so no candidates")
            records, waiting = as_records(ids, records, COUNTERS), ~self._rows.find(ids)
            with self._raw(entry.candidate_layout(self._name)) as candidates:
                candidates.assign(ids[waiting], records[waiting], check_only)

    def delete(self, ids: ArrayLike) -> None:
        with self._store._lock:
            self._rows.delete(as_ids(ids))

    def contains(self, ids: ArrayLike) -> NDArray[np.bool_]:
        with self._store._read_lock:
            return self._rows.find(as_ids(ids))

    def prefetch(self, ids: ArrayLike) -> None:
        self._store._prefetcher.submit(self._rows, as_ids(ids).copy())

    def pull_records(self, ids: ArrayLike) -> Records:
        ids = as_ids(ids).reshape(-1)
        with self._store._lock:
            records = np.empty(len(ids), self.spec.record_dtype)
            found = ids[self._rows.find(ids, records)]
        return Records(found, records[: len(found)])

    def scan_records(self, *, candidates: bool = False) -> Iterator[Records]:
        with self._store._lock:
            return self._store._scan(self._live_entry, candidates=candidates)

    def set_optimizer(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be an embervault.storage.Optimizer, not {optimizer!r}")
        with self._store._lock:
            old = self._live_entry
            if optimizer == old.spec.optimizer:
                return
            self._engine.check_writable()
            new = dataclasses.replace(old, spec=dataclasses.replace(old.spec, optimizer=optimizer))
            same_kind = type(optimizer) is type(old.spec.optimizer)
            if same_kind and new.spec.record_dtype == old.spec.record_dtype:
                self._store._set_entry(self._name, new)
                return
            with self._store.atomic() if len(self) else contextlib.nullcontext():
                new = dataclasses.replace(new, space=self._engine.create_space())
                self._rewrite(new, same_kind)
                self._store._set_entry(self._name, new)
                self._engine.clear_space(old.space)

    def _rewrite(self, new: TableEntry, same_kind: bool) -> None:
        """Copy the table into the space of `new`, whose records have other slots."""
        old_slots = {slot.name for slot in self.spec.slots}
        fresh = {
            s.name: s.initial for s in new.spec.slots if not (same_kind and s.name in old_slots)
        }
        dtype = new.spec.record_dtype
        with self._raw(new.layout(self._name)._replace(candidate_space=0)) as target:
            for ids, records in self.scan_records():
                copies = np.zeros(len(ids), dtype)
                for name in dtype.names or ():
                    copies[name] = fresh[name] if name in fresh else records[name]
                target.assign(ids, copies)
            self._engine.set_pushes(new.space, self.pushes if same_kind else 0)

    def shrink(self) -> int:
        with self._store._lock:
            return shrinking.shrink(
                self._store, self, shrinking.lifecycle_of(self.spec).max_rows, None
            )

    def shrink_to(self, cutoff: shrinking.Cutoff) -> int:
        """`shrink` for one shard of a table, with the cap that `shrinking.find_cutoff` found."""
        with self._store._lock:
            return shrinking.shrink(self._store, self, None, cutoff)

    def coldest(self, limit: int) -> tuple[int, shrinking.Keys]:
        """What `shrinking.find_cutoff` asks of each shard."""
        return shrinking.coldest(self._store, self, check_integer("limit", limit))

    def clear(self) -> None:
        with self._store._lock:
            entry = self._live_entry
            with self._store.atomic() if entry.candidate_space else contextlib.nullcontext():
                self._engine.clear_space(entry.candidate_space)
                self._engine.clear_space(entry.space)

    def stats(self) -> TableStats:
        entry = self._live_entry
        spaces = [space for space in (entry.space, entry.candidate_space) if space]
        figures = [self._engine.stats(space) for space in spaces]
        return TableStats(
            rows=len(self),
            candidates=self._engine.tally(entry.candidate_space).rows,
            **{name: figures[0][name] for name in ("cached_rows", "hits", "misses")},
            **{
                name: sum(space[name] for space in figures)
                for name in ("cache_bytes", "index_bytes", "log_bytes")
            },
        )
