"""Rows to and from the shards that own them."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embervault.ps.partition import Partition
from embervault.ps.wire import Message
from embervault.storage import TableSpec, batches
from embervault.storage.buffers import new_rows
from embervault.storage.protocol import Ids, Rows

Ask = Callable[[Mapping[int, Message]], Mapping[int, Message]]
"""Sends requests to the shards at these positions, and returns their replies."""


class Route:
    """Where each of a table's flat `ids` belongs."""

    def __init__(self, partition: Partition, spec: TableSpec, ids: Ids) -> None:
        self._order = None
        if partition.shards > 1:
            self._order, self._bounds = partition.arrange(ids, spec.vocabulary_size)
        self.ids = self.scatter(ids)

    def scatter(self, values: NDArray[Any]) -> list[NDArray[Any]]:
        """Each shard's share of `values`, which has one entry an id."""
        if self._order is None:
            return [values]
        # The default mode would fill a fresh array first. Every index is in range.
        ordered = values.take(self._order, 0, new_rows(values.shape, values.dtype), "clip")
        return [ordered[start:end] for start, end in pairwise(self._bounds)]

    def join(self, shares: Sequence[NDArray[Any]], index: NDArray[Any]) -> tuple[Any, Any]:
        """The shards' answers end to end, and where in them the ids at `index` are."""
        if self._order is None:
            return shares[0], index
        moved = np.empty(len(self._order), index.dtype)
        moved[self._order] = np.arange(len(moved))
        joined = new_rows((len(moved), *shares[0].shape[1:]), shares[0].dtype)
        return np.concatenate(shares, out=joined), moved.take(index)


def pull_many(
    ask: Ask, partition: Partition, wanted: Mapping[str, tuple[TableSpec, batches.Batch]]
) -> dict[str, Rows]:
    """The rows, or pooled bags, of several tables. Each id travels once, in one message a shard."""
    routes, inverses = {}, {}
    for name, (spec, batch) in wanted.items():
        ids, inverses[name] = batches.unique(batch.ids)
        if batch.padding_id is not None:
            ids[ids == batch.padding_id] = 0  # its row is never used, and may not exist
        routes[name] = Route(partition, spec, ids)
    requests = {}
    for shard in range(partition.shards):
        asked = {name: route.ids[shard] for name, route in routes.items() if route.ids[shard].size}
        if asked:
            size = sum(len(ids) * _row_bytes(wanted[name][0]) for name, ids in asked.items())
            fields = {"tables": list(asked), "reply_bytes": size}
            requests[shard] = Message("pull", fields, list(asked.values()))
    shares: dict[str, list[Rows]] = {name: [] for name in wanted}
    for shard, reply in sorted(ask(requests).items()):
        for name, rows in zip(requests[shard].fields["tables"], reply.arrays, strict=True):
            shares[name].append(rows)
    pulled = {}
    for name, (spec, batch) in wanted.items():
        found = shares.pop(name) or [np.empty((0, spec.dim), spec.compute_dtype)]
        pulled[name] = batches.pool(spec, batch, *routes[name].join(found, inverses[name]))
    return pulled


def _row_bytes(spec: TableSpec) -> int:
    return spec.dim * spec.compute_dtype.itemsize
