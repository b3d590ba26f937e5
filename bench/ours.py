"""EmberVault as a contender, through its public Python interface."""

import shutil
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from bench import workloads
from bench.contender import Contender
from bench.formulas import FORMULAS, RATE
from bench.replay import require
from bench.workloads import Int64s
from embervault import storage


@dataclass
class Ours(Contender):
    """A new store at `path`, which leaving a `with` block deletes.

    Attributes:
        options: Arguments of `Store`.
        cache_share: The cache's size, as a share of the rows and slots.
    """

    _: KW_ONLY
    path: Path
    options: Mapping[str, Any] = field(default_factory=dict)
    cache_share: float | None = None
    lifecycle: storage.Lifecycle | None = None

    def __post_init__(self) -> None:
        formula = FORMULAS[self.optimizer]
        optimizer = getattr(storage, formula.kind)(RATE, **formula.settings)
        self.spec = storage.TableSpec(self.dim, self.dtype, optimizer, lifecycle=self.lifecycle)
        if self.cache_share is not None:
            table_bytes = self.tables * self.rows * self.spec.record_dtype.itemsize
            self.options = {**self.options, "cache_bytes": int(self.cache_share * table_bytes)}
        self.open()
        self.fill_seconds = self._fill() if self.filled else []

    def open(self) -> None:
        """Open the store and its tables."""
        self.store = storage.Store(self.path, **self.options)
        self.opened = [self.store.open_table(f"t{n}", self.spec) for n in range(self.tables)]

    def restart(self, ids: int) -> float:
        """Close; the seconds from opening again to the end of a pull. Then check the rows."""
        batch = self.ids_of(workloads.row_numbers("zipf", self.rows, 1, ids)[0])
        self.store.close()
        started = perf_counter()
        self.open()
        self.opened[0].pull(batch)
        seconds = perf_counter() - started
        require(len(self.opened[0]) == self.rows, "every row is restored")
        self.check()
        return seconds

    def _fill(self) -> list[float]:
        seconds = []
        first = workloads.initial_rows(self.dim)
        for numbers in workloads.chunks(self.rows):
            ids = self.ids_of(numbers)
            started = perf_counter()
            for table in self.opened:
                table.assign(ids, first[: len(ids)])
            seconds.append(perf_counter() - started)
        return seconds

    def ids_of(self, numbers: Int64s) -> NDArray[Any]:
        """The ids that the store is given."""
        return workloads.ids_of(numbers)

    def batch(self, numbers: Int64s, bag: int | None) -> Any:
        offsets = None if bag is None else np.arange(0, numbers.shape[1] + 1, bag)
        return list(zip(self.opened, self.ids_of(numbers), strict=True)), offsets

    def gradients(self, grads: NDArray[Any]) -> Any:
        return list(grads.astype(self.spec.compute_dtype, copy=False))

    def pull(self, batch: Any) -> tuple[Any, Any]:
        lookups, offsets = batch
        if offsets is None:
            return [table.pull(ids) for table, ids in lookups], batch
        return [table.pull_pooled(ids, offsets) for table, ids in lookups], batch

    def push(self, context: Any, grads: Any) -> None:
        lookups, offsets = context
        for (table, ids), table_grads in zip(lookups, grads, strict=True):
            if offsets is None:
                table.push(ids, table_grads)
            else:
                table.push_pooled(ids, offsets, table_grads)
        self.store.end_step()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.store.close()
        shutil.rmtree(self.path)
