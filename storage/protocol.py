"""The interface that an embedded store and a cluster of servers share.

Layers above use only this. Members that are not abstract are written once, here, on the rest.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from embervault.storage.dense import DenseTable, open_dense
from embervault.storage.initializers import Initializer
from embervault.storage.lifecycle import Lifecycle
from embervault.storage.opening import open_or_create
from embervault.storage.optimizers import Optimizer
from embervault.storage.spec import TableSpec

Ids = NDArray[np.int64]
Rows = NDArray[np.floating[Any]]
Combiner = Literal["sum", "mean", "sqrtn"]
AttachmentProvider = Callable[[], Mapping[str, bytes | None] | None]
"""Gives the attachments of a commit, or `None` if their state is in the middle of a step."""


class Records(NamedTuple):
    """Whole stored rows: weights, optimizer slots and counters, as `spec.record_dtype`."""

    ids: Ids
    records: NDArray[np.void]


@dataclass(frozen=True)
class Version:
    """A durable checkpoint."""

    version: int
    step: int
    name: str | None
    time: float  # seconds since 1970


@dataclass(frozen=True)
class TableStats:
    """`hits` and `misses` count pulled ids that have a row, since the store was opened."""

    rows: int
    candidates: int  # ids that are counted, but not yet admitted
    cached_rows: int
    cache_bytes: int
    index_bytes: int
    log_bytes: int  # of this table's records, on the device
    hits: int
    misses: int

    @property
    def hit_rate(self) -> float:
        """The share of pulled rows that the cache held."""
        return self.hits / (self.hits + self.misses) if self.misses else 1.0


@dataclass(frozen=True)
class StoreStats(TableStats):
    """Totals over all tables. Counts of work start at 0 when the store is opened."""

    backend: str
    emulated: bool  # `pmem` on something other than persistent memory
    cache_bytes_max: int
    disk_bytes: int
    needed_bytes: int  # of `disk_bytes`, what the live tables and kept versions need
    written_bytes: int  # all that went to the device, compaction included
    compacted_bytes: int
    checkpoints: int
    checkpoint_seconds: float  # from request to durable, summed
    checkpoint_blocked_seconds: float  # of that, spent in the caller


class CheckpointLike(Protocol):
    """A checkpoint on its way to the device."""

    @property
    def version(self) -> int:
        """The number it has in `versions()`."""

    def done(self) -> bool:
        """Whether it is durable. Raises `StorageError` if it failed."""

    def wait(self) -> None:
        """Block until it is durable. Raises `StorageError` if it failed."""


class TableLike(Protocol):
    """Rows by int64 id. A call that raises changed nothing."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The table's name in its store."""

    @property
    @abstractmethod
    def spec(self) -> TableSpec:
        """What the table was created with, and its present optimizer."""

    @property
    @abstractmethod
    def pushes(self) -> int:
        """The optimizer's `t`: pushes so far, empty ones included."""

    @abstractmethod
    def set_pushes(self, pushes: int) -> None:
        """Set `t`, as a load of saved optimizer state must."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def pull(self, ids: ArrayLike, out: Rows | None = None) -> Rows:
        """The rows of `ids`, of shape `ids.shape + (dim,)`. An unseen id stores nothing."""

    @abstractmethod
    def push(
        self,
        ids: ArrayLike,
        grads: ArrayLike,
        learning_rate: float | None = None,
        *,
        shows: ArrayLike | None = None,
        clicks: ArrayLike | None = None,
    ) -> None:
        """Sum each id's gradients in input order, then apply the optimizer once.

        `shows` (default 1) and `clicks` (default 0) have the shape of `ids`, and need a life cycle.
        """

    @abstractmethod
    def pull_pooled(
        self,
        ids: ArrayLike,
        offsets: ArrayLike,
        combiner: Combiner = "sum",
        *,
        weights: ArrayLike | None = None,
        padding_id: int | None = None,
    ) -> Rows:
        """One row for each bag `ids[offsets[i]:offsets[i + 1]]`; zeros for an empty bag.

        `mean` divides by the sum of the weights, `sqrtn` by the root of the sum of their squares.
        """

    @abstractmethod
    def push_pooled(
        self,
        ids: ArrayLike,
        offsets: ArrayLike,
        grads: ArrayLike,
        combiner: Combiner = "sum",
        *,
        weights: ArrayLike | None = None,
        padding_id: int | None = None,
        learning_rate: float | None = None,
        shows: ArrayLike | None = None,
        clicks: ArrayLike | None = None,
    ) -> None:
        """The push that matches `pull_pooled`: one gradient a bag, shows and clicks one an id."""

    @abstractmethod
    def assign(self, ids: ArrayLike, rows: ArrayLike) -> None:
        """Store weights; the last of duplicates wins. Existing rows keep slots and counters."""

    @abstractmethod
    def delete(self, ids: ArrayLike) -> None:
        """Forget ids, so that they read as unseen again."""

    @abstractmethod
    def contains(self, ids: ArrayLike) -> NDArray[np.bool_]:
        """Which ids have a row."""

    @abstractmethod
    def prefetch(self, ids: ArrayLike) -> None:
        """Start loading cold rows into the cache, and return at once. It changes no result."""

    @abstractmethod
    def pull_records(self, ids: ArrayLike) -> Records:
        """The whole records of those of `ids` that have a row, in input order."""

    @abstractmethod
    def assign_records(self, ids: ArrayLike, records: NDArray[np.void]) -> None:
        """Store whole records, of `spec.record_dtype`; or candidates, of `COUNTERS`."""

    @abstractmethod
    def scan_records(self, *, candidates: bool = False) -> Iterator[Records]:
        """Batches of every record as it stood when the scan began, in no stated order.

        With `candidates`, the counters of the ids that await admission instead.
        """

    @abstractmethod
    def set_optimizer(self, optimizer: Optimizer) -> None:
        """Keep the weights. The same kind also keeps its slots and `t`; another starts afresh."""

    @abstractmethod
    def shrink(self) -> int:
        """Apply the life cycle's decay, expiry and cap. Returns the number of rows deleted."""

    @abstractmethod
    def clear(self) -> None:
        """Delete every row, and set `t` to 0."""

    @abstractmethod
    def stats(self) -> TableStats:
        """Rows, bytes in each tier, and cache hits."""

    @property
    def dim(self) -> int:
        """Columns in a row."""
        return self.spec.dim

    def scan(self) -> Iterator[tuple[Ids, Rows]]:
        """Batches of ids and their weights: `scan_records` without the rest."""
        spec = self.spec
        return ((ids, spec.weights_of(records)) for ids, records in self.scan_records())

    def count_above(self, score: float) -> int:
        """How many rows score more than `score`."""
        scores = (self.spec.scores_of(records) for _, records in self.scan_records())
        return sum(int(np.count_nonzero(batch > score)) for batch in scores)


class StoreLike(Protocol):
    """Named tables under one history of checkpoints."""

    @property
    @abstractmethod
    def id(self) -> str:
        """Tells this store, and its copies, from every other."""

    @property
    @abstractmethod
    def step(self) -> int:
        """Calls of `end_step()` so far. It is checkpointed."""

    @abstractmethod
    def set_step(self, step: int) -> None:
        """Set the step, as a load of saved state must."""

    @property
    @abstractmethod
    def day(self) -> int:
        """The date that pushes stamp on rows with a life cycle. It is checkpointed."""

    @abstractmethod
    def set_day(self, day: int) -> None:
        """Set the date, as a count of days from any origin. It starts at 0."""

    @property
    @abstractmethod
    def tables(self) -> Mapping[str, TableLike]:
        """The tables by name."""

    @property
    @abstractmethod
    def attachments(self) -> Mapping[str, bytes]:
        """The attachments of the checkpoint that was last restored or started."""

    @abstractmethod
    def open_table(self, name: str, spec: TableSpec) -> TableLike:
        """Create a table from `spec`, or open it if its stored spec agrees."""

    @abstractmethod
    def drop(self, name: str) -> None:
        """Remove a table. Kept versions still hold it."""

    @abstractmethod
    def end_step(self) -> None:
        """Count a step, and start a checkpoint if one is due."""

    @abstractmethod
    def checkpoint(
        self, name: str | None = None, attachments: Mapping[str, bytes | None] | None = None
    ) -> CheckpointLike:
        """Start a checkpoint. Attachments carry forward until replaced, or removed by `None`."""

    @abstractmethod
    def set_attachment_provider(self, provider: AttachmentProvider | None) -> None:
        """Have `provider` called at every commit, on the thread that causes the commit."""

    @abstractmethod
    def versions(self) -> list[Version]:
        """The durable versions that are kept, oldest first."""

    @abstractmethod
    def name_version(self, version: int | str, name: str) -> None:
        """Name a kept version, durably, so that it stays until it is released."""

    @abstractmethod
    def release(self, version: int | str) -> None:
        """Take a version's name away, durably, so that `keep` applies to it again."""

    @abstractmethod
    def revert(self, version: int | str) -> None:
        """Durably write a new version that equals `version`. Uncommitted changes are dropped."""

    @abstractmethod
    def atomic(self) -> AbstractContextManager[None]:
        """A block whose changes are all undone if it raises. No checkpoint falls inside it."""

    @abstractmethod
    def compact(self) -> None:
        """Reclaim now all the space that nothing needs."""

    @abstractmethod
    def stats(self) -> StoreStats:
        """Totals over the tables, and figures of the device and the checkpoints."""

    @abstractmethod
    def close(self, *, failed: bool = False) -> None:
        """Commit what is pending and close. If `failed`, half a step is not committed."""

    def table(
        self,
        name: str,
        dim: int | None = None,
        *,
        optimizer: Optimizer | None = None,
        initializer: Initializer | NDArray[Any] | None = None,
        dtype: DTypeLike | None = None,
        vocabulary_size: int | None = None,
        average_duplicates: bool | None = None,
        lifecycle: Lifecycle | None = None,
    ) -> TableLike:
        """Open a table, or create it (which needs `dim`, or an array as `initializer`).

        An argument that disagrees with an existing table is an error, except `optimizer`, which
        is set. An array gives rows 0 to `len(array) - 1` of a new table, and its vocabulary size.
        """
        return open_or_create(
            self,
            name,
            dim=dim,
            optimizer=optimizer,
            initializer=initializer,
            dtype=dtype,
            vocabulary_size=vocabulary_size,
            average_duplicates=average_duplicates,
            lifecycle=lifecycle,
        )

    def dense(
        self,
        name: str,
        shape: Sequence[int] | None = None,
        *,
        optimizer: Optimizer | None = None,
        initializer: Initializer | NDArray[Any] | None = None,
        dtype: DTypeLike | None = None,
    ) -> DenseTable:
        """Open or create one array of a fixed shape, which starts as zeros by default."""
        return open_dense(self, name, shape, initializer, optimizer=optimizer, dtype=dtype)

    def pull_many(self, ids: Mapping[str, ArrayLike]) -> dict[str, Rows]:
        """Pull from several tables; a cluster sends one message to each shard."""
        return {name: self.table(name).pull(table_ids) for name, table_ids in ids.items()}

    def clear(self) -> None:
        """Delete every row of every table."""
        with self.atomic():
            for table in self.tables.values():
                table.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close(failed=error is not None)
