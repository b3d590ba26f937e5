"""What differs between two kept versions, at the cost of the rows that were written between."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from embervault.ps.cuts import Cut
from embervault.ps.folders import ShardSet, open_shards
from embervault.storage import Records, TableSpec
from embervault.storage.protocol import Ids
from embervault.tools.stores import (
    Catalog,
    Location,
    VersionKey,
    catalog_of,
    find_folders,
    find_table,
)
from embervault.tools.streams import Leaders, Progress, no_progress, positions
from embervault.tools.words import words_for


class Ranked(NamedTuple):
    """An id, its word if it has one, and the value that it is ranked by."""

    id: int
    word: str | None
    value: float


@dataclass(frozen=True)
class TableDiff:
    """Sorted ids, by what happened to them. Distances are Euclidean.

    Attributes:
        changed: Rows whose weights differ.
        state_only: Rows with the same weights, whose slots or counters differ.
        mean_distance: How far the `changed` rows moved.
        movers: The rows that moved furthest.
    """

    added: Ids
    changed: Ids
    deleted: Ids
    state_only: Ids
    mean_distance: float
    movers: list[Ranked]


@dataclass(frozen=True)
class Diff:
    """From version `first` to version `second`."""

    first: int
    second: int
    tables: dict[str, TableDiff]


def norms(rows: NDArray[Any]) -> NDArray[np.float64]:
    """The length of each row."""
    with np.errstate(over="ignore", invalid="ignore"):
        squares = np.einsum("ij,ij->i", rows, rows).astype(np.float64)
        # float32 squares overflow and vanish long before the lengths do.
        doubtful = ~((squares > 1e-30) & (squares < 1e30))
        squares[doubtful] = np.square(rows[doubtful], dtype=np.float64).sum(axis=1)
    lengths: NDArray[np.float64] = np.sqrt(squares)
    return lengths


def ranked(leaders: Leaders, shards: ShardSet, table: str) -> list[Ranked]:
    """The leaders, with their words."""
    ids, values = leaders.result()
    words = words_for(shards.stores[0].attachments, table, ids)
    return list(map(Ranked, ids.tolist(), words, values.tolist()))


def _spill(batches: Iterable[Records]) -> Records:
    """All the records. They may be a whole table's, so they lie in a scratch file."""
    parts = [np.empty(0, np.int64)]
    records: NDArray[np.void] = np.empty(0, "V1")
    with tempfile.TemporaryFile() as scratch:
        for ids, records in batches:
            parts.append(ids.copy())
            scratch.write(records.view(np.uint8).data)
        if scratch.tell():
            scratch.flush()
            records = np.asarray(np.memmap(scratch, records.dtype, "r"))
    return Records(np.concatenate(parts), records)


class _Comparison:
    """One table's differences, gathered shard by shard."""

    def __init__(self, old: TableSpec | None, new: TableSpec | None, top: int) -> None:
        self._old, self._new = old, new
        self._ids = {kind: [np.empty(0, np.int64)] for kind in TableDiff.__match_args__[:4]}
        self._distance = 0.0
        self.movers = Leaders(top)

    def add_shard(self, replaced: Iterable[Records], written: Iterable[Records]) -> None:
        before = _spill(replaced)
        order = np.argsort(before.ids)
        ordered, left = before.ids[order], np.ones(len(order), bool)
        for ids, records in written:
            at = positions(ids, ordered)
            known = at < len(ordered)
            known[known] = ordered[at[known]] == ids[known]
            self._ids["added"].append(ids[~known])
            left[at[known]] = False
            if known.any():
                after = records if known.all() else records[known]
                self._compare(ids[known], before.records.take(order[at[known]]), after)
        self._ids["deleted"].append(ordered[left])

    def _compare(self, ids: Ids, before: NDArray[np.void], after: NDArray[np.void]) -> None:
        assert self._old and self._new
        if self._old.dim != self._new.dim:  # The table was dropped, and made anew.
            self._ids["changed"].append(ids)
            return
        with np.errstate(over="ignore"):
            distances = norms(self._new.weights_of(after) - self._old.weights_of(before))
        moved = distances != 0
        self._ids["changed"].append(ids[moved])
        self._distance += float(distances.sum())
        self.movers.add(ids[moved], distances[moved])
        still = ids[~moved]
        if before.dtype == after.dtype:
            still = still[before[~moved] != after[~moved]]
        self._ids["state_only"].append(still)

    def result(self, movers: list[Ranked]) -> TableDiff:
        added, changed, deleted, still = (np.sort(np.concatenate(p)) for p in self._ids.values())
        return TableDiff(
            added, changed, deleted, still, self._distance / (len(changed) or 1), movers
        )


def diff_table(
    shards: ShardSet, catalog: Catalog, table: str, first: Cut, second: Cut, top: int
) -> TableDiff:
    """One table's differences between two versions in the `catalog_of(shards)`."""
    specs = catalog.specs(first).get(table), catalog.specs(second).get(table)
    comparison = _Comparison(*specs, top)
    for store, old, new in zip(shards.stores, first.local, second.local, strict=True):
        comparison.add_shard(
            store.records_at(table, old, unless=new), store.records_at(table, new, unless=old)
        )
    return comparison.result(ranked(comparison.movers, shards, table))


def diff_versions(
    location: Location,
    first: VersionKey,
    second: VersionKey = None,
    *,
    table: str | None = None,
    top: int = 10,
    progress: Progress = no_progress,
) -> Diff:
    """Compare two kept versions, in either order. By default `second` is the newest.

    `top` is the number of movers to list for each table.
    """
    with open_shards(find_folders(location)) as shards:
        catalog = catalog_of(shards)
        old, new = catalog.find(first), catalog.find(second)
        specs = catalog.specs(old) | catalog.specs(new)
        if table is not None:
            specs = {table: find_table(specs, table)}
        tables: dict[str, TableDiff] = {}
        for name in specs:
            progress(len(tables), len(specs))
            tables[name] = diff_table(shards, catalog, name, old, new, top)
    return Diff(old.version, new.version, tables)
