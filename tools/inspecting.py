"""What a store holds, from its head files alone."""

from dataclasses import dataclass
from typing import Any

from embervault.ps.cuts import STAMP, Cut
from embervault.storage import COUNTERS, TableSpec
from embervault.tools.stores import Catalog, Location, VersionKey, read_catalog


@dataclass(frozen=True)
class TableInfo:
    """One table at one version. `live_bytes` counts its ids, weights, slots and counters."""

    spec: TableSpec
    rows: int
    candidates: int
    pushes: int
    live_bytes: int

    def to_json(self) -> dict[str, Any]:
        """The spec's fields beside the counts."""
        counts = {name: value for name, value in vars(self).items() if name != "spec"}
        return {**counts, **self.spec.to_json()}


@dataclass(frozen=True)
class VersionInfo:
    """A kept version. `rows` is by table."""

    version: int
    step: int
    name: str | None
    time: float
    rows: dict[str, int]


@dataclass(frozen=True)
class Inspection:
    """A store, and the tables and attachments (with their sizes) of one `version` of it.

    Attributes:
        shards: The size of the cluster, which `folders` may be just one shard of.
        live_bytes: The part of `disk_bytes` that the kept versions need.
        dead_bytes: The rest, which compaction reclaims.
    """

    id: str
    folders: list[str]
    backend: str
    format: int
    shards: int
    partition: str | None
    disk_bytes: int
    live_bytes: int
    dead_bytes: int
    version: int | None
    step: int
    day: int
    tables: dict[str, TableInfo]
    attachments: dict[str, int]
    versions: list[VersionInfo]


def tables_at(catalog: Catalog, cut: Cut) -> dict[str, TableInfo]:
    """The tables of a version, summed over its shards."""
    parts = catalog.parts(cut)
    tables = {}
    for name, first in parts[0].tables.items():
        rows = sum(part.tables[name].rows for part in parts)
        candidates = sum(part.tables[name].candidates for part in parts)
        size = rows * (8 + first.spec.record_dtype.itemsize) + candidates * (8 + COUNTERS.itemsize)
        tables[name] = TableInfo(first.spec, rows, candidates, first.pushes, size)
    return tables


def inspect_store(location: Location, version: VersionKey = None) -> Inspection:
    """Describe a store. It takes the same time whatever the store's size."""
    return describe(read_catalog(location), version)


def describe(catalog: Catalog, version: VersionKey) -> Inspection:
    """`inspect_store`, for head files that have been read."""
    cut = catalog.find(version) if catalog.cuts or version is not None else None
    first = catalog.parts(cut)[0] if cut else None
    disk = sum(summary.disk_bytes for summary in catalog.summaries)
    live = sum(summary.needed_bytes for summary in catalog.summaries)
    rows = [{name: t.rows for name, t in tables_at(catalog, c).items()} for c in catalog.cuts]
    return Inspection(
        id=catalog.stamp.cluster if catalog.stamp else catalog.summaries[0].id,
        folders=[str(folder) for folder in catalog.folders],
        backend=", ".join(sorted({summary.backend for summary in catalog.summaries})),
        format=catalog.summaries[0].format,
        shards=catalog.stamp.shards if catalog.stamp else 1,
        partition=catalog.stamp.kind if catalog.stamp else None,
        disk_bytes=disk,
        live_bytes=live,
        dead_bytes=disk - live,
        version=cut.version if cut else None,
        step=first.step if first else 0,
        day=first.day if first else 0,
        tables=tables_at(catalog, cut) if cut else {},
        attachments={n: size for n, size in first.attachments.items() if n != STAMP}
        if first
        else {},
        versions=[
            VersionInfo(c.version, c.step, c.name, c.time, counts)
            for c, counts in zip(catalog.cuts, rows, strict=True)
        ],
    )
