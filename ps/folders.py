"""A cluster's shard folders, read without servers."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Self

from embervault.ps.cuts import (
    STAMP,
    Cut,
    Holding,
    Stamp,
    common_cuts,
    find_cut,
    identify,
    newest_cut,
)
from embervault.ps.errors import ClusterError
from embervault.ps.partition import Partition
from embervault.ps.security import FilePath
from embervault.storage import Store, Version
from embervault.storage.summary import summarize

_ATTEMPTS = 5


def holding_of(folder: FilePath) -> Holding:
    """The versions in a folder, with their stamps. It builds no index."""
    summary = summarize(folder)
    versions = []
    for kept in summary.versions:
        stamp = None
        if STAMP in kept.attachments:
            with Store(folder, readonly=True, version=kept.version) as reader:
                stamp = Stamp.of(reader.attachments)
        versions.append((Version(kept.version, kept.step, kept.name, kept.time), stamp))
    return Holding(str(folder), summary.id, versions)


def in_order(holdings: Sequence[Holding]) -> list[Holding]:
    """Shards by position, since a shell puts `shard-10` before `shard-2`."""
    if not all(holding.stamp for holding in holdings):
        return list(holdings)
    return sorted(holdings, key=lambda holding: holding.stamp.position if holding.stamp else 0)


@dataclass(frozen=True)
class ShardSet:
    """Read-only stores, by position, all at `cut`. `cuts` are the kept versions, oldest first."""

    stores: Sequence[Store]
    cluster: str
    partition: Partition
    cuts: Sequence[Cut]
    cut: Cut

    @property
    def attachments(self) -> dict[str, bytes]:
        """The user's attachments at `cut`."""
        return {name: data for name, data in self.stores[0].attachments.items() if name != STAMP}

    def close(self) -> None:
        """Close every store."""
        for store in self.stores:
            store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_shards(
    folders: Sequence[FilePath], version: int | str | None = None, **options: Any
) -> ShardSet:
    """Open all of a cluster's folders, in any order, at one cut: by default the newest.

    It works beside running servers, and on one ordinary store. `options` go to `Store`.
    """
    for _ in range(_ATTEMPTS - 1):
        # A running cluster may move on, and drop a version, between two of our looks.
        with suppress(ValueError, ClusterError):
            return _open_once(folders, version, options)
    return _open_once(folders, version, options)


def _open_once(
    folders: Sequence[FilePath], version: int | str | None, options: dict[str, Any]
) -> ShardSet:
    holdings = in_order([holding_of(folder) for folder in folders])
    place = identify(holdings)[0]
    cuts = [cut for cut in common_cuts(holdings) if cut.version]
    cut = newest_cut(holdings) if version is None else find_cut(cuts, version)
    if cut is None:
        raise ValueError(f"{holdings[0].label} has no checkpoint yet")
    with ExitStack() as stack:
        stores = [
            stack.enter_context(Store(holding.label, readonly=True, version=local, **options))
            for holding, local in zip(holdings, cut.local, strict=True)
        ]
        stack.pop_all()
    return ShardSet(stores, place.cluster, place.partition, cuts, cut)
