"""Changes to a store that no writer has open."""

from dataclasses import dataclass

from embervault.storage import Version
from embervault.storage._settings import check_integer
from embervault.tools.stores import Location, VersionKey, find_table, read_catalog, writing
from embervault.tools.streams import Progress, no_progress


@dataclass(frozen=True)
class Compaction:
    """Bytes on disk before and after, and the versions that `keep` let go."""

    bytes_before: int
    bytes_after: int
    dropped_versions: list[int]


@dataclass(frozen=True)
class Shrinking:
    """The new version, and the rows deleted from each table and left in it."""

    version: int
    deleted: dict[str, int]
    rows: dict[str, int]


def revert_store(location: Location, version: VersionKey) -> Version:
    """Write a new version that equals `version`, and return it."""
    number = read_catalog(location).find(version).version
    with writing(location) as store:
        store.revert(number)
        return store.versions()[-1]


def compact_store(location: Location, *, keep: int | None = None) -> Compaction:
    """Reclaim dead bytes. With `keep`, first drop all but that many unnamed versions.

    Versions go only when a newer one is durable, so dropping any adds a copy of the newest.
    """
    before = read_catalog(location)
    if keep is not None and check_integer("keep", keep, 1) >= sum(not c.name for c in before.cuts):
        keep = None
    with writing(location, keep and keep + 1) as store:
        if keep:
            store.checkpoint().wait()
        store.compact()
    after = read_catalog(location)
    sizes = (sum(summary.disk_bytes for summary in c.summaries) for c in (before, after))
    dropped = {cut.version for cut in before.cuts} - {cut.version for cut in after.cuts}
    return Compaction(next(sizes), next(sizes), sorted(dropped))


def shrink_store(
    location: Location,
    table: str | None = None,
    *,
    day: int | None = None,
    progress: Progress = no_progress,
) -> Shrinking:
    """Apply the life cycle of one table, or of all that have one, as one new version."""
    with writing(location) as store:
        tables = store.tables if table is None else {table: find_table(store.tables, table)}
        tables = {name: own for name, own in tables.items() if own.spec.lifecycle}
        if not tables:
            which = "no table has a" if table is None else f"the table {table!r} has no"
            raise ValueError(f"{which} life cycle, so no rule says which rows to delete")
        deleted: dict[str, int] = {}
        with store.atomic():
            if day is not None:
                store.set_day(day)
            for name, own in tables.items():
                progress(len(deleted), len(tables))
                deleted[name] = own.shrink()
        (checkpoint := store.checkpoint()).wait()
        return Shrinking(checkpoint.version, deleted, {n: len(t) for n, t in tables.items()})


def name_version(location: Location, name: str, version: VersionKey = None) -> int:
    """Name a version (by default the newest), which keeps it. Returns its number."""
    if name.isascii() and name.isdigit():
        raise ValueError(f"the name {name} would be taken for a version's number; add a letter")
    number = read_catalog(location).find(version).version
    with writing(location) as store:
        store.name_version(number, name)
    return number


def release_version(location: Location, version: VersionKey) -> int:
    """Take a version's name away, so that newer versions displace it. Returns its number."""
    cut = read_catalog(location).find(version)
    if cut.name is None:
        raise ValueError(f"version {cut.version} has no name to release")
    with writing(location) as store:
        store.release(cut.version)
    return cut.version
