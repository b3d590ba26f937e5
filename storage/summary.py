"""What a store holds, from its head alone: the cost does not depend on its size."""

import os
from dataclasses import dataclass
from pathlib import Path

from embervault.ffi.heads import FORMAT, Head, StoredVersion, Tally
from embervault.storage.catalog import Catalog
from embervault.storage.folder import file_of, head_of, is_store
from embervault.storage.protocol import Version
from embervault.storage.spec import TableSpec

__all__ = ["Summary", "TableSummary", "VersionSummary", "is_store", "summarize"]


@dataclass(frozen=True)
class TableSummary:
    """A table in one version."""

    spec: TableSpec
    rows: int
    candidates: int
    pushes: int


@dataclass(frozen=True)
class VersionSummary(Version):
    """A kept version. `attachments` gives each one's size."""

    day: int
    tables: dict[str, TableSummary]
    attachments: dict[str, int]


@dataclass(frozen=True)
class Summary:
    """`files` gives the committed bytes of each; `needed_bytes` are those that are not garbage."""

    id: str
    backend: str
    format: int
    disk_bytes: int
    needed_bytes: int
    files: dict[str, int]
    versions: list[VersionSummary]


def find_version(head: Head, version: int | str, folder: Path) -> StoredVersion:
    """A kept version, by number or by name."""
    if isinstance(version, bool) or not (isinstance(version, str) or hasattr(version, "__index__")):
        raise TypeError(f"version must be a number or a name, not {type(version).__name__}")
    for stored in head.versions:
        if version == (stored.name if isinstance(version, str) else stored.number):
            return stored
    kept = ", ".join(f"{v.number} ({v.name!r})" if v.name else str(v.number) for v in head.versions)
    raise ValueError(f"{folder} does not keep version {version!r}; it keeps {kept or 'none'}")


def _version_summary(stored: StoredVersion, folder: Path) -> VersionSummary:
    catalog = Catalog.decode(stored.catalog, folder)
    tables = {}
    for name, entry in catalog.tables.items():
        rows, pushes = stored.tallies.get(entry.space, Tally())
        candidates = stored.tallies.get(entry.candidate_space, Tally()).rows
        tables[name] = TableSummary(entry.spec, rows, candidates, pushes)
    sizes = {name: size for name, (_, size) in catalog.attachments.items()}
    return VersionSummary(
        stored.number, catalog.step, stored.name, catalog.time, catalog.day, tables, sizes
    )


def summary_of(head: Head, folder: Path) -> Summary:
    """The summary of a head that was read from `folder`."""
    files: dict[str, int] = {}
    for segment, size in head.segments.items():
        name = file_of(head.backend, segment)
        files[name] = files.get(name, 0) + size
    versions = [_version_summary(stored, folder) for stored in head.versions]
    disk_bytes = sum(files.values())
    return Summary(head.id, head.backend, FORMAT, disk_bytes, head.needed_bytes, files, versions)


def summarize(path: str | os.PathLike[str]) -> Summary:
    """Summarize a store without opening it. It may have a writer."""
    return summary_of(head_of(Path(path)), Path(path))
