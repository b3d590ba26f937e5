"""Checking a store: every checksum and reference, and values that training should never produce."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from embervault.ffi.heads import Head, read_head
from embervault.ffi.stores import FindingKind
from embervault.ffi.tables import Layout
from embervault.storage._settings import check_number
from embervault.storage.catalog import Catalog
from embervault.storage.errors import CorruptionError
from embervault.storage.folder import file_of
from embervault.storage.protocol import Ids
from embervault.storage.store import Store


@dataclass(frozen=True)
class Damage:
    """`versions` are the kept ones that it breaks. `table` and `ids` are known for records."""

    file: str
    reason: str
    table: str | None
    ids: Ids
    versions: list[int]


@dataclass(frozen=True)
class Report:
    """`odd_values` gives, by table, the ids of rows with NaN, infinity or too large a weight."""

    damage: list[Damage]
    odd_values: dict[str, Ids]
    whole_versions: list[int]
    bytes_checked: int

    @property
    def ok(self) -> bool:
        """Whether nothing was found."""
        return not self.damage and not self.odd_values


_NO_IDS = np.empty(0, np.int64)


def _damage(head: Head, findings: NDArray[np.void], names: dict[int, str]) -> Iterator[Damage]:
    for finding in findings[findings["kind"] < FindingKind.RECORD]:
        place = int(finding["segment"]), int(finding["offset"])
        what = "missing or cut short" if finding["kind"] == FindingKind.FILE else "damaged"
        hit = [version.number for version in head.versions if version.tail > place]
        reason = f"{what} at byte {place[1]} of segment {place[0]}"
        yield Damage(file_of(head.backend, place[0]), reason, None, _NO_IDS, hit)

    records = findings[findings["kind"] == FindingKind.RECORD]
    for segment, space in np.unique(records[["segment", "space"]]).tolist():
        here = records[(records["segment"] == segment) & (records["space"] == space)]
        hit = [
            version.number
            for version in head.versions
            if ((here["born"] <= version.epoch) & (version.epoch < here["died"])).any()
        ]
        table = names.get(space)
        what = "rows" if table else "attachments or dropped tables"
        reason = f"{len(here)} of its records of {what} fail their checksum"
        ids = np.unique(here["id"]) if table else _NO_IDS
        yield Damage(file_of(head.backend, segment), reason, table, ids, hit)


def _audit(
    store: Store, value_max: float, progress: Callable[[int, int], None] | None
) -> tuple[list[Damage], dict[str, Ids]]:
    engine, head = store._engine, store._engine.head()
    layouts: dict[int, Layout] = {}
    names: dict[int, str] = {}
    for version in head.versions:
        for name, entry in Catalog.decode(version.catalog, store.path).tables.items():
            layouts[entry.space] = entry.layout(name)._replace(knots=())
            names |= {entry.space: name, entry.candidate_space: name}
    done, total = 0, sum(head.segments.values())
    for segment, size in head.segments.items():
        engine.audit(segment, list(layouts.values()), value_max)
        done += size
        if progress:
            progress(done, total)

    findings = engine.findings()
    odd = findings[findings["kind"] == FindingKind.ODD_VALUE]
    odd_values: dict[str, Ids] = {}
    for space in np.unique(odd["space"]).tolist():
        ids = odd["id"][odd["space"] == space]
        odd_values[names[space]] = np.union1d(odd_values.get(names[space], _NO_IDS), ids)
    damage = list(_damage(head, findings, names))
    broken = {version for found in damage for version in found.versions}
    for version in head.versions:
        if version.number not in broken and not engine.counts_agree(version.number):
            reason = "its row counts disagree with the log"
            damage.append(Damage("HEAD", reason, None, _NO_IDS, [version.number]))
    return damage, odd_values


def verify(
    path: str | os.PathLike[str],
    *,
    value_max: float = 1e6,
    progress: Callable[[int, int], None] | None = None,
) -> Report:
    """Read all of a store, which may have a writer. `progress` gets bytes done and in all."""
    value_max = check_number("value_max", value_max, 0)
    try:
        store = Store(path, readonly=True, salvage=True)
    except CorruptionError as error:
        file = "data.mdb" if "data.mdb" in str(error) else "HEAD"
        return Report([Damage(file, str(error), None, _NO_IDS, [])], {}, [], 0)
    with store:
        damage, odd_values = _audit(store, value_max, progress)
        summary = store.summary()
    versions = [version.version for version in summary.versions]
    try:
        read_head(Path(path))
    except CorruptionError:
        damage.insert(
            0, Damage("HEAD", "missing or damaged; its spare is whole", None, _NO_IDS, versions)
        )
    broken = {version for found in damage for version in found.versions}
    return Report(damage, odd_values, [v for v in versions if v not in broken], summary.disk_bytes)
