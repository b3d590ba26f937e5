"""The numbers behind the report."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from embervault.ps.folders import ShardSet
from embervault.tools.diffing import Ranked, diff_table, norms, ranked
from embervault.tools.heat import heat_of
from embervault.tools.stores import Catalog
from embervault.tools.streams import Leaders, Progress

TOP = 10
DRIFT_VERSIONS = 12
_BINS = 40
_SHOWN_QUANTILE = 0.999  # A few runaway rows would squeeze all the others into one bar.


@dataclass(frozen=True)
class Histogram:
    """The norms of a table's rows. `beyond` rows lie past the last edge."""

    edges: NDArray[np.float64]
    counts: NDArray[np.intp]
    beyond: int
    logarithmic: bool
    median: float
    high: float  # the 99th percentile


class Drift(NamedTuple):
    """What happened to a table on the way to `version`, from the kept version before it."""

    version: int
    added: int
    changed: int
    deleted: int
    mean_distance: float


@dataclass(frozen=True)
class TableFigures:
    """`heat` names the measure by which `hot` is ranked, if the table has one."""

    histogram: Histogram | None
    largest: list[Ranked]
    heat: str | None
    hot: list[Ranked]
    drift: list[Drift]
    movers: list[Ranked]


def _histogram(lengths: NDArray[np.float32]) -> Histogram | None:
    if not len(lengths):
        return None
    quantiles = 0, 0.5, 0.99, _SHOWN_QUANTILE
    low, median, high, end = np.quantile(lengths, quantiles, method="higher", overwrite_input=True)
    low, end = float(low), max(float(end), float(low) * 1.01 or 1.0)
    # Trained norms often have a long tail, which a linear axis would spend all its width on.
    logarithmic = low > 0 and end > 5 * float(median)
    edges = (np.geomspace if logarithmic else np.linspace)(low, end, _BINS + 1)
    counts, _ = np.histogram(lengths, edges)
    beyond = len(lengths) - int(counts.sum())
    return Histogram(edges, counts, beyond, logarithmic, float(median), float(high))


def table_figures(
    shards: ShardSet, catalog: Catalog, name: str, progress: Progress
) -> TableFigures:
    """One scan of the table, and one diff for each pair of neighbouring versions."""
    tables = [store.table(name) for store in shards.stores]
    spec = tables[0].spec
    cuts = [cut for cut in catalog.cuts if cut.version <= shards.cut.version][-DRIFT_VERSIONS - 1 :]
    heat, hot, largest = heat_of(spec), Leaders(TOP), Leaders(TOP)
    lengths, done = np.empty(sum(map(len, tables)), np.float32), 0
    for ids, records in itertools.chain.from_iterable(table.scan_records() for table in tables):
        largest.add(ids, batch := norms(spec.weights_of(records)))
        lengths[done : (done := done + len(ids))] = batch.clip(max=np.finfo(np.float32).max)
        if heat:
            hot.add(ids, heat.of(records))
        progress(done, len(lengths) * len(cuts))
    drift, movers = [], []
    for number, (old, new) in enumerate(itertools.pairwise(cuts), 2):
        diff = diff_table(shards, catalog, name, old, new, TOP)
        counts = len(diff.added), len(diff.changed), len(diff.deleted)
        drift.append(Drift(new.version, *counts, diff.mean_distance))
        movers = diff.movers
        progress(number, len(cuts))
    return TableFigures(
        _histogram(lengths),
        ranked(largest, shards, name),
        heat.name if heat else None,
        ranked(hot, shards, name),
        drift,
        movers,
    )
