"""Which versions a store's folders hold, as far as damage lets that be read."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from embervault.ps.cuts import STAMP, Cut, Holding, Stamp, common_cuts, identify
from embervault.ps.errors import ClusterError
from embervault.storage import CorruptionError, Store
from embervault.storage.folder import head_of
from embervault.storage.summary import VersionSummary, summary_of


@dataclass(frozen=True)
class Survey:
    """`folders` are those that can be read, by position. `cuts` are the versions that all hold.

    `stamp` describes the cluster, if the folders belong to one.
    """

    folders: list[Path]
    unreadable: list[Path]
    cuts: list[Cut]
    stamp: Stamp | None
    missing: list[int]  # the positions of a cluster for which no folder can be read


def _stamp(folder: Path, version: VersionSummary) -> Stamp | None:
    if STAMP in version.attachments:
        # A live writer may have dropped the version, which is a ValueError.
        with (
            suppress(CorruptionError, ValueError),
            Store(folder, readonly=True, salvage=True, version=version.version) as store,
        ):
            return Stamp.of(store.attachments)
    return None


def _holding(folder: Path) -> Holding | None:
    try:
        summary = summary_of(head_of(folder, salvage=True), folder)
        versions = [(kept, _stamp(folder, kept)) for kept in summary.versions]
        if any(STAMP in kept.attachments and not stamp for kept, stamp in versions):
            Store(folder, readonly=True, salvage=True).close()  # Is all of the shard lost?
    except CorruptionError:
        return None
    return Holding(str(folder), summary.id, versions)


def _restamped(holding: Holding, by_step: dict[int, Stamp]) -> Holding:
    """A version with a damaged stamp belongs to the cut that other shards have at its step."""
    versions = [(kept, stamp or by_step.get(kept.step)) for kept, stamp in holding.versions]
    return Holding(holding.label, holding.store_id, [pair for pair in versions if pair[1]])


def survey(folders: list[Path]) -> Survey:
    """It refuses folders of different stores, but not a cluster that lacks some."""
    found = {folder: _holding(folder) for folder in folders}
    holdings = [holding for holding in found.values() if holding]
    own = {h.label: next((s for _, s in reversed(h.versions) if s), None) for h in holdings}
    stamps = [stamp for stamp in own.values() if stamp]
    positions = {label: stamp.position for label, stamp in own.items() if stamp}
    if len({s.cluster for s in stamps}) > 1 or len(set(positions.values())) < len(positions):
        raise ClusterError("the folders are not the shards of one cluster, each given once")
    if len(folders) > (stamps[0].shards if stamps else 1) and holdings:
        identify(holdings)  # says what is wrong
    missing = []
    if stamps:
        holdings.sort(key=lambda holding: positions.get(holding.label, len(folders)))
        by_step = {kept.step: stamp for h in holdings for kept, stamp in h.versions if stamp}
        holdings = [_restamped(holding, by_step) for holding in holdings]
        if len(folders) > 1 and len(holdings) < stamps[0].shards:
            missing = sorted(set(range(stamps[0].shards)) - set(positions.values()))
    return Survey(
        folders=[Path(holding.label) for holding in holdings],
        unreadable=[folder for folder, holding in found.items() if not holding],
        cuts=[cut for cut in common_cuts(holdings) if cut.version] if holdings else [],
        stamp=stamps[0] if stamps else None,
        missing=missing,
    )
