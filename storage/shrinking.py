"""Applying a life cycle: decay, expiry, and the cap on rows.

A row's *key* is (step of its last push, id). A cap deletes the rows with the least keys, so a
cluster's shards agree on one cutoff key, and each deletes what lies below it.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from embervault.storage.lifecycle import Lifecycle
from embervault.storage.protocol import Ids, StoreLike, TableLike
from embervault.storage.spec import TableSpec

Cutoff = tuple[int, int] | None
"""The greatest key that the cap deletes."""
Keys = NDArray[np.int64]
"""Of shape (n, 2)."""


class Shard(Protocol):
    """A table, or one shard of it."""

    @property
    def spec(self) -> TableSpec: ...

    def __len__(self) -> int: ...

    def coldest(self, limit: int) -> tuple[int, Keys]:
        """How many rows would survive decay and expiry, and the `limit` least keys of those."""


def lifecycle_of(spec: TableSpec) -> Lifecycle:
    """The table's life cycle, which it must have."""
    if spec.lifecycle is None:
        raise ValueError("shrink() needs a table that was created with lifecycle=Lifecycle(...)")
    return spec.lifecycle


class _Coldest:
    """Counts the keys that it is shown, and keeps the `limit` least."""

    def __init__(self, limit: int) -> None:
        self.count, self._limit = 0, limit
        self._batches, self._held = [np.empty((0, 2), np.int64)], 0

    def add(self, keys: Keys) -> None:
        self.count += len(keys)
        if self._limit:
            self._batches.append(keys)
            self._held += len(keys)
            if self._held > 2 * self._limit:
                self._batches, self._held = [self.least(self._limit)], self._limit

    def least(self, count: int) -> Keys:
        """In no order."""
        keys = np.concatenate(self._batches)
        if not 0 < count < len(keys):
            return keys[: max(count, 0)]
        steps = keys[:, 0]
        last_step = np.partition(steps, count - 1)[count - 1]
        earlier, tied = keys[steps < last_step], keys[steps == last_step]
        wanted = count - len(earlier)
        return np.concatenate([earlier, tied[np.argpartition(tied[:, 1], wanted - 1)[:wanted]]])


def _judged(
    store: StoreLike, table: TableLike, *, candidates: bool = False
) -> Iterator[tuple[Ids, NDArray[np.void], NDArray[np.bool_]]]:
    """Batches of ids, their decayed records, and which of them survive."""
    lifecycle = lifecycle_of(table.spec)
    for ids, records in table.scan_records(candidates=candidates):
        survives = np.ones(len(ids), np.bool_)
        if lifecycle.max_steps_unseen is not None:
            survives &= records["last_step"] >= store.step - lifecycle.max_steps_unseen
        if lifecycle.max_days_unseen is not None:
            survives &= records["last_day"] >= np.float64(store.day - lifecycle.max_days_unseen)
        if lifecycle.score:
            for counter in ("show", "click"):
                records[counter] *= np.float32(lifecycle.score.decay)
            survives &= lifecycle.score.of(records) >= lifecycle.score.threshold
        yield ids, records, survives


def _keys(ids: Ids, records: NDArray[np.void], chosen: NDArray[np.bool_]) -> Keys:
    return np.stack([records["last_step"][chosen], ids[chosen]], axis=1)


def coldest(store: StoreLike, table: TableLike, limit: int) -> tuple[int, Keys]:
    """`Shard.coldest`, for a table of `store`."""
    found = _Coldest(limit)
    for batch in _judged(store, table):
        found.add(_keys(*batch))
    return found.count, found.least(limit)


def find_cutoff(shards: Sequence[Shard]) -> Cutoff:
    """What the cap deletes across the shards of one table. It only reads."""
    max_rows = lifecycle_of(shards[0].spec).max_rows
    if max_rows is None or (limit := sum(map(len, shards)) - max_rows) <= 0:
        return None
    merged, survivors = _Coldest(limit), 0
    for shard in shards:
        count, keys = shard.coldest(limit)
        merged.add(keys)
        survivors += count
    doomed = merged.least(survivors - max_rows)
    if not len(doomed):
        return None
    step = doomed[:, 0].max()
    return int(step), int(doomed[doomed[:, 0] == step, 1].max())


def shrink(store: StoreLike, table: TableLike, max_rows: int | None, cutoff: Cutoff) -> int:
    """Decay, expire and cap in one pass. Returns the number of rows deleted."""
    score, before = lifecycle_of(table.spec).score, len(table)
    found = _Coldest(0 if max_rows is None else max(before - max_rows, 0))
    with store.atomic():
        for candidates in (False, True):
            for ids, records, survives in _judged(store, table, candidates=candidates):
                if cutoff and not candidates:
                    steps = records["last_step"]
                    survives &= (steps > cutoff[0]) | ((steps == cutoff[0]) & (ids > cutoff[1]))
                table.delete(ids[~survives])
                if score and score.decay != 1:
                    # As plain bytes, NumPy copies records many times faster.
                    kept = records.view(f"V{records.itemsize}")[survives].view(records.dtype)
                    table.assign_records(ids[survives], kept)
                if not candidates:
                    found.add(_keys(ids, records, survives))
        if max_rows is not None:
            table.delete(found.least(found.count - max_rows)[:, 1])
    return before - len(table)
