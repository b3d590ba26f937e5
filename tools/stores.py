"""Finding and opening the store that a user means: one folder, or a cluster's shard folders."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from embervault.ps.cuts import STAMP, Cut, Stamp, common_cuts, find_cut, identify
from embervault.ps.folders import ShardSet, holding_of, in_order, open_shards
from embervault.storage import Store, StoreLike, TableSpec
from embervault.storage.summary import Summary, VersionSummary, is_store, summarize
from embervault.tools.wording import some

FilePath = str | os.PathLike[str]
Location = FilePath | Sequence[FilePath]
"""A store's folder, all the shard folders of a cluster, or the folder that holds them."""
VersionKey = int | str | None

# Offline work touches each row once, so a larger cache would only be slower to fill.
CACHE_BYTES = 8 * 2**20
_KEEP_LEAST = 3
_ATTEMPTS = 5
_Table = TypeVar("_Table")


def paths_of(location: Location) -> list[Path]:
    """The folders as they were given."""
    return [Path(p) for p in ([location] if isinstance(location, str | os.PathLike) else location)]


def find_folders(location: Location) -> list[Path]:
    """The folders of the stores at `location`."""
    folders = []
    for path in paths_of(location):
        if not path.is_dir():
            raise FileNotFoundError(f"no store at {path}: there is no such folder")
        found = [path] if is_store(path) else sorted(filter(is_store, path.iterdir()))
        if not found:
            raise ValueError(f"{path} is neither a store nor a folder of shards")
        folders += found
    if not folders:
        raise ValueError("name a store's folder")
    return folders


@dataclass(frozen=True)
class Catalog:
    """What the head files say. `stamp` is the first shard's, and `None` for a plain store."""

    folders: list[Path]
    summaries: list[Summary]
    cuts: list[Cut]
    stamp: Stamp | None

    def find(self, version: VersionKey) -> Cut:
        """The version of this number or name; by default the newest."""
        if not self.cuts:
            raise ValueError(f"{self.folders[0]} has no checkpoint yet")
        return self.cuts[-1] if version is None else find_cut(self.cuts, version)

    def parts(self, cut: Cut) -> list[VersionSummary]:
        """Each shard's part of a version."""
        return [
            next(kept for kept in summary.versions if kept.version == local)
            for summary, local in zip(self.summaries, cut.local, strict=True)
        ]

    def specs(self, cut: Cut) -> dict[str, TableSpec]:
        """The tables of a version."""
        return {name: table.spec for name, table in self.parts(cut)[0].tables.items()}

    @property
    def is_lone_shard(self) -> bool:
        """Whether this is one folder of several, as each of a cluster's hosts has."""
        return self.stamp is not None and self.stamp.shards > len(self.folders)


def read_catalog(location: Location) -> Catalog:
    """It reads no rows. One shard may be looked at alone; several must be a whole cluster."""
    folders = find_folders(location)
    for _ in range(_ATTEMPTS - 1):
        with suppress(ValueError):  # A running cluster may drop a version between two looks.
            return _read_catalog(folders)
    return _read_catalog(folders)


def _read_catalog(folders: list[Path]) -> Catalog:
    summary = summarize(folders[0])
    if len(folders) == 1 and not any(STAMP in kept.attachments for kept in summary.versions):
        cuts = [Cut(v.version, v.step, v.name, v.time, "", (v.version,)) for v in summary.versions]
        return Catalog(folders, [summary], cuts, None)
    holdings = in_order([holding_of(folder) for folder in folders])
    if len(holdings) > 1:
        identify(holdings)
    folders = [Path(holding.label) for holding in holdings]
    summaries = [summarize(folder) for folder in folders]
    cuts = [cut for cut in common_cuts(holdings) if cut.version]
    return Catalog(folders, summaries, _still_kept(cuts, summaries), holdings[0].stamp)


def _still_kept(cuts: Sequence[Cut], summaries: Sequence[Summary]) -> list[Cut]:
    kept = [{version.version for version in summary.versions} for summary in summaries]
    left = [cut for cut in cuts if all(map(set.__contains__, kept, cut.local))]
    if cuts and not left:
        raise ValueError("the shards changed faster than they could be read; try again")
    return left


def catalog_of(shards: ShardSet) -> Catalog:
    """The versions that open shards can read, whatever a writer does from now on."""
    summaries = [store.summary() for store in shards.stores]
    folders, stamp = [store.path for store in shards.stores], Stamp.of(shards.stores[0].attachments)
    return Catalog(folders, summaries, _still_kept(shards.cuts, summaries), stamp)


def open_for_loading(folder: Path, cache_bytes: int = CACHE_BYTES, **options: Any) -> Store:
    """A writer for bulk work, in which only `checkpoint()` commits."""
    store = Store(folder, cache_bytes=cache_bytes, autocommit=False, **options)
    store.bypass_page_cache()
    return store


def _open_cluster(folders: Sequence[Path], **options: Any) -> StoreLike:
    from embervault.ps.local import open_cluster

    return open_cluster(folders, **options)


@contextmanager
def reading(source: Location | StoreLike, version: VersionKey = None) -> Iterator[StoreLike]:
    """One version of a store or cluster, read-only. A store that is open stands for itself."""
    if not isinstance(source, str | os.PathLike | Sequence):
        if version is not None:
            raise ValueError("to choose a version, pass the store's folder, not an open store")
        yield source
        return
    folders = find_folders(source)
    if len(folders) == 1 and read_catalog(folders).stamp is None:
        with open_shards(folders, version) as shards:
            yield shards.stores[0]
    else:
        with _open_cluster(folders, readonly=True, version=version) as store:
            yield store


@contextmanager
def writing(location: Location, keep: int | None = None) -> Iterator[StoreLike]:
    """An existing store or cluster, in which only `checkpoint()` commits.

    A store does not record the `keep` that it is trained with, so as many versions stay as it has.
    """
    catalog = read_catalog(location)
    unnamed = max(sum(v.name is None for v in summary.versions) for summary in catalog.summaries)
    options: dict[str, Any] = {"keep": keep or max(_KEEP_LEAST, unnamed)}
    options["cache_bytes"] = CACHE_BYTES // len(catalog.folders)
    if catalog.stamp is None:
        with open_for_loading(catalog.folders[0], **options) as store:
            yield store
    else:
        with _open_cluster(catalog.folders, **options) as cluster:
            yield cluster


def find_table(tables: Mapping[str, _Table], name: str) -> _Table:
    """The table of that name, or an error that lists the others."""
    if name not in tables:
        raise ValueError(f"no table {name!r}; the tables are: {some(list(tables), 30)}")
    return tables[name]
