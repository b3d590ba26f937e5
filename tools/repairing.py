"""Saving what can be saved from a damaged store."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embervault.ps.cuts import STAMP, Cut, find_cut
from embervault.ps.partition import Partition
from embervault.storage import CorruptionError, Store
from embervault.storage.damage import Damage
from embervault.storage.protocol import Ids
from embervault.tools.resharding import backend_like, replacing_store, shard_folders, write_copy
from embervault.tools.stores import FilePath, Location, VersionKey, find_folders
from embervault.tools.streams import Progress, no_progress, part_of
from embervault.tools.survey import Survey, survey
from embervault.tools.verifying import VALUE_MAX, check


@dataclass(frozen=True)
class Repair:
    """New folders that hold the original's `version` as their version 1, and what they lack.

    Attributes:
        whole: Whether that version had no damage.
        rows: Rows saved, by table.
        lost_versions: The original's newer versions, which ended at `newest_step`.
        lost_rows: How many rows each table lacks, not counting those of `lost_shards`.
        lost_ids: Their ids, as far as those could be read.
        may_be_stale: The damage hid which rows had been replaced or deleted, so some of those
            that were saved may be from an older version.
    """

    folders: list[str]
    version: int
    step: int
    whole: bool
    rows: dict[str, int]
    lost_versions: list[int]
    newest_step: int
    lost_rows: dict[str, int]
    lost_ids: dict[str, Ids]
    lost_attachments: list[str]
    lost_shards: list[int]
    may_be_stale: bool


def _choose(found: Survey, whole: list[int], version: VersionKey, salvage: bool) -> Cut:
    if not found.cuts:
        kind = CorruptionError if found.unreadable or found.stamp else ValueError
        folder = (found.unreadable + found.folders)[0]
        raise kind(f"{folder} has no version that can be found, so nothing can be saved")
    if version is not None:
        return find_cut(found.cuts, version)
    return found.cuts[-1] if salvage or not whole else find_cut(found.cuts, whole[-1])


def _salvaging(found: Survey, cut: Cut) -> Iterator[Store]:
    for folder, local in zip(found.folders, cut.local, strict=True):
        yield Store(folder, readonly=True, salvage=True, version=local)


def _readable_attachments(store: Store) -> dict[str, bytes]:
    saved = {}
    for name in store.attachments:
        with suppress(CorruptionError):
            saved[name] = store.attachments[name]
    return saved


def _lost_ids(damage: list[Damage], copy: Path) -> dict[str, Ids]:
    lost: dict[str, Ids] = {}
    for each in damage:
        if each.table is not None:
            lost[each.table] = np.union1d(lost.get(each.table, each.ids), each.ids)
    for folder in find_folders(copy) if lost else ():
        with Store(folder, readonly=True) as store:
            tables = store.tables
            lost = {n: ids[~tables[n].contains(ids)] for n, ids in lost.items() if n in tables}
    return {name: ids for name, ids in lost.items() if len(ids)}


def repair_store(
    location: Location,
    out: FilePath,
    version: VersionKey = None,
    *,
    salvage: bool = False,
    force: bool = False,
    progress: Progress = no_progress,
) -> Repair:
    """Write the newest whole version to a new store or cluster. The original is only read.

    With `salvage`, or if no version is whole, write all that can be read of the newest one.
    """
    folders, out = find_folders(location), Path(out)
    found = survey(folders)
    # One shard alone keeps its stamp, so that it can take the damaged folder's place.
    stamp = found.stamp if len(folders) > 1 else None
    layout = stamp.partition if stamp else Partition("hash", 1)
    with replacing_store(out, folders, force) as draft, ExitStack() as stack:
        report = check(found, None, VALUE_MAX, part_of(progress, 0, 1, 3))
        cut = _choose(found, report.whole_versions, version, salvage)
        sources = [stack.enter_context(store) for store in _salvaging(found, cut)]
        names = {name for store in sources for name in store.attachments} - {stamp and STAMP}
        saved = {n: v for s in sources for n, v in _readable_attachments(s).items() if n in names}
        rows = write_copy(
            sources,
            shard_folders(draft, layout.shards),
            layout,
            backend=backend_like(sources[0]),
            name=cut.name,
            attachments=saved,
            progress=part_of(progress, 1, 2, 3),
        )
        lacking = {name: sum(len(s.table(name)) for s in sources) - n for name, n in rows.items()}
        damage = [each for each in report.damage if cut.version in each.versions]
        return Repair(
            folders=list(map(str, shard_folders(out, layout.shards))),
            version=cut.version,
            step=cut.step,
            whole=not damage,
            rows=rows,
            lost_versions=[newer.version for newer in found.cuts if newer.version > cut.version],
            newest_step=found.cuts[-1].step,
            lost_rows={name: count for name, count in lacking.items() if count > 0},
            lost_ids=_lost_ids(damage, draft),
            lost_attachments=sorted(names - saved.keys()),
            lost_shards=found.missing,
            may_be_stale=any(" of segment " in each.reason for each in damage),
        )
