"""A table whose rows are spread over a cluster's shards."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from embervault.ps.routing import Route
from embervault.ps.scanning import Scan
from embervault.ps.wire import Message, pack_records
from embervault.ps.worker import Worker
from embervault.storage import (
    COUNTERS,
    Optimizer,
    Records,
    StorageError,
    TableLike,
    TableSpec,
    batches,
)
from embervault.storage._settings import check_integer
from embervault.storage.protocol import Combiner, Ids, Rows, TableStats
from embervault.storage.shrinking import Keys, find_cutoff


class ClusterTable(TableLike):
    """It checks and sums with the engine's own code, and so gives an embedded table's bits."""

    def __init__(self, worker: Worker, name: str, spec: TableSpec) -> None:
        self._worker, self._name, self._spec = worker, name, spec

    def __repr__(self) -> str:
        return f"<ClusterTable {self._name!r}>"

    @property
    def name(self) -> str:
        return self._name

    @property
    def spec(self) -> TableSpec:
        with suppress(StorageError):
            return self._live_spec()
        return self._spec

    def _live_spec(self) -> TableSpec:
        self._worker.session.check_open()
        spec = self._worker.specs.get(self._name)
        # Native callers size their arrays by this object, so it never changes width or type.
        if spec is None or (spec.dim, spec.dtype) != (self._spec.dim, self._spec.dtype):
            raise StorageError(f"table {self._name!r} is no longer in its store")
        self._spec = spec
        return spec

    @property
    def pushes(self) -> int:
        return int(self._read_all("count")[0].fields["pushes"])

    def set_pushes(self, pushes: int) -> None:
        self._change("set_pushes", pushes=check_integer("pushes", pushes))

    def __len__(self) -> int:
        return _total(self._read_all("count"))

    def pull(self, ids: ArrayLike, out: Rows | None = None) -> Rows:
        spec = self._live_spec()
        batch = batches.make_batch(spec, ids)
        if out is None:
            return self._pull(batch)
        batches.check_out(out, (*batch.shape, spec.dim), spec.compute_dtype)
        out[...] = self._pull(batch)
        return out

    def push(
        self,
        ids: ArrayLike,
        grads: ArrayLike,
        learning_rate: float | None = None,
        *,
        shows: ArrayLike | None = None,
        clicks: ArrayLike | None = None,
    ) -> None:
        self._push(batches.make_batch(self._live_spec(), ids), grads, learning_rate, shows, clicks)

    def pull_pooled(
        self,
        ids: ArrayLike,
        offsets: ArrayLike,
        combiner: Combiner = "sum",
        *,
        weights: ArrayLike | None = None,
        padding_id: int | None = None,
    ) -> Rows:
        batch = batches.make_batch(self._live_spec(), ids, offsets, combiner, weights, padding_id)
        return self._pull(batch)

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
        batch = batches.make_batch(self._live_spec(), ids, offsets, combiner, weights, padding_id)
        self._push(batch, grads, learning_rate, shows, clicks)

    def assign(self, ids: ArrayLike, rows: ArrayLike) -> None:
        spec, ids = self._live_spec(), batches.as_ids(ids)
        rows = batches.as_reals("rows", rows, (*ids.shape, spec.dim), spec.compute_dtype)
        route = self._route(ids)
        shares = zip(route.ids, route.scatter(rows.reshape(-1, spec.dim)), strict=True)
        self._scatter("assign", shares)

    def delete(self, ids: ArrayLike) -> None:
        self._scatter("delete", zip(self._route(ids).ids), check=False)

    def contains(self, ids: ArrayLike) -> NDArray[np.bool_]:
        checked = batches.as_ids(ids)
        distinct, inverse = batches.unique(checked.ravel())
        route = self._route(distinct)
        shares = [reply.arrays[0] for reply in self._read("contains", route)]
        found, places = route.join(shares or [np.empty(0, bool)], inverse)
        return np.asarray(found.take(places)).reshape(checked.shape)

    def prefetch(self, ids: ArrayLike) -> None:
        self._read("prefetch", self._route(batches.unique(batches.as_ids(ids).ravel())[0]))

    def pull_records(self, ids: ArrayLike) -> Records:
        wanted, dtype = batches.as_ids(ids).ravel(), self._live_spec().record_dtype
        replies = self._read("pull_records", self._route(batches.unique(wanted)[0]))
        found = np.concatenate([np.empty(0, np.int64), *(reply.arrays[0] for reply in replies)])
        data = np.concatenate([np.empty(0, np.uint8), *(reply.arrays[1] for reply in replies)])
        wanted, order = wanted[np.isin(wanted, found)], np.argsort(found)
        places = order[np.searchsorted(found, wanted, sorter=order)]
        return Records(wanted, data.reshape(-1, dtype.itemsize)[places].ravel().view(dtype))

    def assign_records(self, ids: ArrayLike, records: NDArray[np.void]) -> None:
        ids, candidates = batches.as_ids(ids), getattr(records, "dtype", None) == COUNTERS
        dtype = COUNTERS if candidates else self._live_spec().record_dtype
        data = pack_records(batches.as_records(ids, records, dtype).ravel())
        route = self._route(ids)
        shares = [share.ravel() for share in route.scatter(data.reshape(-1, dtype.itemsize))]
        self._scatter("assign_records", zip(route.ids, shares, strict=True), candidates=candidates)

    def scan_records(self, *, candidates: bool = False) -> Iterator[Records]:
        self._worker.pushes.before_read()
        dtype = COUNTERS if candidates else self._live_spec().record_dtype
        return Scan(self._worker.session, self._name, dtype, candidates=candidates)

    def set_optimizer(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError("optimizer must be an embervault.storage.Optimizer")
        with self._worker.session.lock:
            if optimizer != self._live_spec().optimizer:
                self._change("set_optimizer", optimizer=optimizer.to_json())
                self._worker.describe()

    def shrink(self) -> int:
        with self._worker.session.lock:
            self._worker.change("meet")  # no worker's push may fall inside the search
            sizes = [reply.fields["count"] for reply in self._read_all("count")]
            shards = [_Shard(self, position, size) for position, size in enumerate(sizes)]
            return _total(self._change("shrink", cutoff=find_cutoff(shards)))

    def count_above(self, score: float) -> int:
        return _total(self._read_all("count_above", score=float(score)))

    def clear(self) -> None:
        self._change("clear")

    def stats(self) -> TableStats:
        shards = [reply.fields for reply in self._read_all("table_stats")]
        return TableStats(**{name: sum(shard[name] for shard in shards) for name in shards[0]})

    def _pull(self, batch: batches.Batch) -> Rows:
        return self._worker.pull({self._name: (self._live_spec(), batch)})[self._name]

    def _push(
        self,
        batch: batches.Batch,
        grads: ArrayLike,
        learning_rate: float | None,
        shows: ArrayLike | None,
        clicks: ArrayLike | None,
    ) -> None:
        spec = self._live_spec()
        update = batches.make_update(spec, batch, grads, learning_rate, shows, clicks)
        if spec.optimizer is None:
            raise ValueError(f"table {self._name!r} has no optimizer: call set_optimizer() first")
        summed = batches.sum_duplicates(spec, batch, update)
        self._worker.push(self._name, spec, summed, update.learning_rate)

    def _route(self, ids: ArrayLike) -> Route:
        flat: Ids = batches.as_ids(ids).ravel()
        return Route(self._worker.session.partition, self._live_spec(), flat)

    def _read(self, op: str, route: Route) -> list[Message]:
        self._worker.pushes.before_read()
        fields = {"table": self._name}
        requests = {i: Message(op, fields, [ids]) for i, ids in enumerate(route.ids) if ids.size}
        return list(self._worker.session.read(requests).values())

    def _read_all(self, op: str, **fields: Any) -> list[Message]:
        self._live_spec()
        return self._worker.read_all(op, table=self._name, **fields)

    def _change(self, op: str, **args: Any) -> list[Message]:
        self._live_spec()
        return self._worker.change(op, table=self._name, **args)

    def _scatter(
        self, op: str, shares: Iterator[Sequence[NDArray[Any]]], *, check: bool = True, **args: Any
    ) -> None:
        fields = {"args": {"table": self._name, **args}}
        self._worker.write([Message(op, fields, arrays) for arrays in shares], check=check)


class _Shard:
    """One shard of a table, as `find_cutoff` sees it."""

    def __init__(self, table: ClusterTable, position: int, size: int) -> None:
        self.spec, self._table, self._position, self._size = table.spec, table, position, size

    def __len__(self) -> int:
        return self._size

    def coldest(self, limit: int) -> tuple[int, Keys]:
        request = Message("coldest", {"table": self._table.name, "limit": limit})
        (reply,) = self._table._worker.session.read({self._position: request}).values()
        return reply.fields["count"], reply.arrays[0]


def _total(replies: Sequence[Message]) -> int:
    return sum(reply.fields["count"] for reply in replies)
