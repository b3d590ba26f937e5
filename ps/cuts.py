"""How shards record their cluster, and which cluster checkpoints ("cuts") they share.

Every version of a shard carries a `Stamp` as an attachment. A cut counts once every shard holds
a version stamped with it. Cut `n + 1` starts only when cut `n` counts, and a shard keeps at
least two versions, so none ever drops the newest cut that counts. Cut 0 is the empty cluster.
The user's own attachments are on shard 0.
"""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from embervault.ps.errors import ClusterError
from embervault.ps.partition import Partition, PartitionKind
from embervault.storage.protocol import Version

STAMP = "embervault.shard"
"""The name of the attachment."""


@dataclass(frozen=True)
class Stamp:
    """A shard's place in its cluster, and the cut that one of its versions belongs to."""

    cluster: str
    position: int
    shards: int
    kind: PartitionKind
    cut: int = 0
    epoch: str = ""  # tells apart two attempts at a cut of the same number

    @property
    def partition(self) -> Partition:
        """How the cluster spreads its rows."""
        return Partition(self.kind, self.shards)

    def attachment(self) -> dict[str, bytes]:
        """What to pass to `checkpoint()` as attachments."""
        return {STAMP: json.dumps(dataclasses.asdict(self)).encode()}

    @classmethod
    def of(cls, attachments: Mapping[str, bytes]) -> Self | None:
        """The stamp among a version's attachments. A store that is no shard has none."""
        return cls(**json.loads(attachments[STAMP])) if STAMP in attachments else None


@dataclass(frozen=True)
class Holding:
    """The durable versions of one shard, oldest first. `label` is its address or folder."""

    label: str
    store_id: str
    versions: Sequence[tuple[Version, Stamp | None]]

    @property
    def stamp(self) -> Stamp | None:
        """The stamp of the newest version."""
        return self.versions[-1][1] if self.versions else None

    def by_cut(self) -> dict[tuple[int, str], list[Version]]:
        """The versions that hold each cut. Returning to a cut copies it, so it may be several."""
        held: dict[tuple[int, str], list[Version]] = {}
        for version, stamp in self.versions:
            key = (stamp.cut, stamp.epoch) if stamp else (version.version, "")
            held.setdefault(key, []).append(version)
        return held

    def to_json(self) -> dict[str, Any]:
        """Plain data that `from_json` reads."""
        versions = [(vars(version), stamp and vars(stamp)) for version, stamp in self.versions]
        return {"store_id": self.store_id, "versions": versions}

    @classmethod
    def from_json(cls, label: str, stored: Mapping[str, Any]) -> Self:
        """The inverse of `to_json`."""
        versions = [(Version(**v), stamp and Stamp(**stamp)) for v, stamp in stored["versions"]]
        return cls(label, stored["store_id"], versions)


@dataclass(frozen=True)
class Cut(Version):
    """A version of a cluster. `local` is the number that it has in each shard's own store."""

    epoch: str
    local: tuple[int, ...]


def new_stamps(store_ids: Sequence[str], kind: PartitionKind, cut: int = 0) -> list[Stamp]:
    """Stamps that make a new cluster of the stores with these ids, in this order."""
    partition = Partition(kind, len(store_ids))
    digest = hashlib.sha256(" ".join(store_ids).encode()).hexdigest()[:32]
    cluster = digest if len(store_ids) > 1 else store_ids[0]
    return [Stamp(cluster, i, partition.shards, kind, cut) for i in range(partition.shards)]


def identify(holdings: Sequence[Holding], kind: PartitionKind | None = None) -> list[Stamp]:
    """Each shard's place, at cut 0. Refuses shards that are not one whole cluster, in order.

    Empty stores form a new cluster, and any one store is a cluster of one shard.
    """
    fresh = new_stamps([holding.store_id for holding in holdings], kind or "hash")
    known = next((holding.stamp for holding in holdings if holding.stamp), fresh[0])
    # A crash may have stopped the stamping of a new cluster half-way.
    forming = known.cluster == fresh[0].cluster and known.cut == 0
    seen: dict[str, str] = {}
    for position, holding in enumerate(holdings):
        if holding.stamp:
            _check_place(holding.label, holding.stamp, known.cluster, position, len(holdings))
        elif holding.store_id in seen:
            raise ClusterError(f"{seen[holding.store_id]} and {holding.label} are the same store")
        elif holding.versions and len(holdings) > 1:
            raise ClusterError(
                f"{holding.label} holds a whole store, not a shard: split it with `reshard`"
            )
        elif not forming:
            raise ClusterError(
                f"{holding.label} is empty, but shard {position} of cluster {known.cluster[:8]} "
                "belongs in its place: check the list, and the folder that it was started on"
            )
        seen[holding.store_id] = holding.label
    if kind not in (None, known.kind):
        raise ClusterError(f"the cluster has partition={known.kind!r}, not {kind!r}")
    return [Stamp(known.cluster, i, known.shards, known.kind) for i in range(known.shards)]


def _check_place(label: str, stamp: Stamp, cluster: str, position: int, shards: int) -> None:
    if stamp.cluster != cluster:
        raise ClusterError(f"{label} belongs to cluster {stamp.cluster[:8]}, not {cluster[:8]}")
    if (stamp.position, stamp.shards) != (position, shards):
        raise ClusterError(
            f"{label} is shard {stamp.position} of {stamp.shards}, but was given as shard "
            f"{position} of {shards}: list every shard once, in order"
        )


def common_cuts(holdings: Sequence[Holding]) -> list[Cut]:
    """The cuts that every shard holds, oldest first. It includes cut 0 while that is kept."""
    held = [holding.by_cut() for holding in holdings]
    cuts = []
    for key in sorted(set(held[0]).intersection(*held)):
        # A name stays with one of a shard's copies, and counts only if every shard has one.
        chosen = [next((v for v in shard[key] if v.name), shard[key][-1]) for shard in held]
        name = chosen[0].name if all(version.name for version in chosen) else None
        first = held[0][key][0]
        local = tuple(version.version for version in chosen)
        cuts.append(Cut(key[0], first.step, name, first.time, key[1], local))
    return cuts


def newest_cut(holdings: Sequence[Holding], *, allow_older: bool = False) -> Cut | None:
    """The cut to return to; None for a cluster with none. Refuses a shard that has lost cuts."""
    cuts = common_cuts(holdings)
    reached = [holding.stamp.cut if holding.stamp else 0 for holding in holdings]
    number = cuts[-1].version if cuts else -1
    if max(reached) > number + 1 and not (allow_older and cuts):
        behind = holdings[reached.index(min(reached))].label
        advice = f", or accept version {number} with allow_older=True" if cuts else ""
        raise ClusterError(
            f"{behind} is at version {min(reached)}, but the cluster had reached "
            f"{max(reached)}: put back that shard's own folder{advice}"
        )
    return cuts[-1] if cuts else None


def find_cut(cuts: Sequence[Cut], version: int | str) -> Cut:
    """The cut with this number or name."""
    kept = [cut for cut in cuts if cut.version]
    for cut in kept:
        if version in (cut.version, cut.name):
            return cut
    numbers = ", ".join(str(cut.version) for cut in kept) or "none"
    raise ValueError(f"no version {version!r}; the kept versions are: {numbers}")
