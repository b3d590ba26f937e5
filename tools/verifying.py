"""Checking a store, or all the shards of a cluster."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from embervault.ps.cuts import Cut, find_cut
from embervault.storage import CorruptionError, Store
from embervault.storage.damage import Damage, Report, verify
from embervault.storage.machine import default_cache_bytes
from embervault.storage.protocol import Ids
from embervault.tools.stores import Location, VersionKey, find_folders
from embervault.tools.streams import Progress, no_progress, part_of
from embervault.tools.survey import Survey, survey
from embervault.tools.wording import some

VALUE_MAX = 1e6
_NO_IDS = np.empty(0, np.int64)


def _damage(found: Survey, reports: dict[Path, Report]) -> Iterator[Damage]:
    """With whole paths, and with the cluster's version numbers in place of each shard's own."""
    every = [cut.version for cut in found.cuts]
    for folder, report in reports.items():
        for damage in report.damage:
            hit = every
            if folder in found.folders:
                shard = found.folders.index(folder)
                if report.bytes_checked or damage.versions:  # Otherwise it did not even open.
                    hit = [c.version for c in found.cuts if c.local[shard] in damage.versions]
            yield replace(damage, file=str(folder / damage.file), versions=hit)
    if found.missing:
        reason = f"no readable folder holds shard {some(found.missing)}"
        yield Damage(str(found.folders[0].parent), reason, None, _NO_IDS, every)
    elif found.stamp and found.stamp.cut > 1 and not every:
        yield Damage(str(found.folders[0].parent), "the shards share no version", None, _NO_IDS, [])


def _odd_at(folder: Path, version: int, odd: dict[str, Ids], value_max: float) -> dict[str, Ids]:
    """Those of the rows that are odd in some version, and in this one."""
    with suppress(CorruptionError), Store(folder, readonly=True, version=version) as store:
        here = {}
        for name in odd.keys() & store.tables.keys():
            table = store.table(name)
            ids, records = table.pull_records(odd[name])
            fine = (np.abs(table.spec.weights_of(records)) <= value_max).all(axis=1)
            for slot in table.spec.slots:
                fine &= np.isfinite(records[slot.name]).all(axis=1)
            here[name] = ids[~fine]
        return here
    return odd


def _fetch(path: Path) -> None:
    # A file that cannot be read is for the check itself to report.
    with suppress(OSError), path.open("rb") as file, Path(os.devnull).open("wb") as nowhere:
        middle = os.fstat(file.fileno()).st_size // 2
        with suppress(OSError):
            os.preadv(file.fileno(), [bytearray(1)], middle, os.RWF_NOWAIT)
            return  # It is in the page cache already.
        while os.sendfile(nowhere.fileno(), file.fileno(), None, 2**30):
            pass


def _read_ahead(folder: Path, progress: Progress) -> None:
    """The engine reads cold files in small scattered pieces, several times slower than this."""
    with suppress(OSError), ThreadPoolExecutor(2) as pool:
        files = sorted(filter(Path.is_file, folder.iterdir()))
        if sum(path.stat().st_size for path in files) <= default_cache_bytes():
            for done, _ in enumerate(pool.map(_fetch, files), 1):
                progress(done, len(files))


def check(found: Survey, only: Cut | None, value_max: float, progress: Progress) -> Report:
    """Read every folder of a survey. With `only`, report just what affects that version."""
    folders = found.folders + found.unreadable
    reports = {}
    for i, folder in enumerate(folders):
        _read_ahead(folder, part_of(progress, 4 * i, 3, 4 * len(folders)))
        advance = part_of(progress, 4 * i + 3, 1, 4 * len(folders))
        reports[folder] = verify(folder, value_max=value_max, progress=advance)
    odd_values: dict[str, Ids] = {}
    for shard, folder in enumerate(found.folders):
        odd = reports[folder].odd_values
        if only and odd:
            odd = _odd_at(folder, only.local[shard], odd, value_max)
        for name, ids in odd.items():
            odd_values[name] = np.union1d(odd_values.get(name, _NO_IDS), ids)
    damage = list(_damage(found, reports))
    broken = {version for each in damage for version in each.versions}
    return Report(
        [each for each in damage if not only or only.version in each.versions],
        {name: ids for name, ids in odd_values.items() if len(ids)},
        [cut.version for cut in found.cuts if cut.version not in broken],
        sum(report.bytes_checked for report in reports.values()),
    )


def verify_store(
    location: Location,
    version: VersionKey = None,
    *,
    value_max: float = VALUE_MAX,
    progress: Progress = no_progress,
) -> Report:
    """Check every checksum, reference and value. Damage is reported, not raised.

    With `version`, only what affects that version is reported.
    """
    found = survey(find_folders(location))
    only = find_cut(found.cuts, version) if version is not None and found.folders else None
    return check(found, only, value_max, progress)
