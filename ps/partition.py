"""Which shard owns an id."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from embervault.storage._settings import check_integer
from embervault.storage.batches import mix64
from embervault.storage.protocol import Ids

PartitionKind = Literal["hash", "range"]
SHARDS_MAX = 4096

# Keeps the choice of shard unrelated to the hash by which a shard's own index places the id.
_SALT = np.uint64(0x5348415244534C54)


@dataclass(frozen=True)
class Partition:
    """Spreads every table over `shards` shards.

    `hash` gives an id to shard `((mix(id ^ salt) >> 32) * shards) >> 32`. `range` gives shard `i`
    the ids from `i * vocabulary_size // shards` on, and hashes a table that has no vocabulary.
    """

    kind: PartitionKind
    shards: int

    def __post_init__(self) -> None:
        if self.kind not in ("hash", "range"):
            raise ValueError(f"partition must be 'hash' or 'range', not {self.kind!r}")
        check_integer("the number of shards", self.shards, 1, SHARDS_MAX)

    def owners(self, ids: Ids, vocabulary_size: int | None = None) -> NDArray[np.uint16]:
        """The position of the shard that owns each id of a table."""
        if self.kind == "range" and vocabulary_size is not None:
            starts = [i * vocabulary_size // self.shards for i in range(1, self.shards)]
            return np.searchsorted(np.array(starts, np.int64), ids, "right").astype(np.uint16)
        mixed = mix64(ids.view(np.uint64) ^ _SALT)
        mixed >>= np.uint64(32)
        mixed *= np.uint64(self.shards)
        mixed >>= np.uint64(32)
        return mixed.astype(np.uint16)

    def arrange(
        self, ids: Ids, vocabulary_size: int | None = None
    ) -> tuple[NDArray[np.intp], list[int]]:
        """A stable order of the flat `ids` by shard, and the bounds of each shard's run in it."""
        owners = self.owners(ids, vocabulary_size)
        order = np.argsort(owners, kind="stable")
        bounds = np.searchsorted(owners.take(order), np.arange(self.shards + 1, dtype=np.uint16))
        return order, bounds.tolist()

    def split(self, ids: Ids, vocabulary_size: int | None = None) -> list[NDArray[np.intp]]:
        """For each shard, the ascending positions in the flat `ids` of those that it owns."""
        order, bounds = self.arrange(ids, vocabulary_size)
        return np.split(order, bounds[1:-1])
