"""The timing loop that EmberVault and every peer go through."""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bench import workloads
from bench.replay import Replay, sample_of
from bench.workloads import STEP_IDS, Int64s

WARM_UP_STEPS = 2


class Plan(NamedTuple):
    """The inputs of some steps, in a contender's own types."""

    batches: list[Any]
    grads: Any


@dataclass
class Contender(ABC):
    """`tables` tables of `rows` rows each, which start as `workloads.initial_rows` if `filled`."""

    rows: int
    dim: int
    optimizer: str = "adagrad"
    dtype: str = "float32"
    tables: int = 1
    filled: bool = True

    @abstractmethod
    def batch(self, numbers: Int64s, bag: int | None) -> Any:
        """The input of `pull` for row numbers of shape `(tables, ids)`, pooled `bag` at a time."""

    @abstractmethod
    def pull(self, batch: Any) -> tuple[Any, Any]:
        """The rows, and whatever `push` needs to know of the batch."""

    @abstractmethod
    def push(self, context: Any, grads: Any) -> None:
        """Sum each id's gradients, and apply the optimizer."""

    def gradients(self, grads: NDArray[Any]) -> Any:
        """The input of `push` for gradients of shape `(tables, ids or bags, dim)`."""
        return grads

    def as_array(self, pulled: Any) -> NDArray[Any]:
        """The rows from `pull`, table after table."""
        return np.asarray(pulled)

    @functools.cached_property
    def replay(self) -> Replay:
        """What the sampled rows should hold."""
        shape = self.tables, len(sample_of(self.rows)), self.dim
        if self.filled:
            first = workloads.initial_rows(self.dim)[sample_of(self.rows) % STEP_IDS]
        else:
            first = self._pull_sample(None).reshape(shape)
        return Replay(np.broadcast_to(first, shape), self.optimizer, self.dtype)

    def plan(
        self, pattern: str, steps: int, ids: int = STEP_IDS, bag: int | None = None, seed: int = 0
    ) -> Plan:
        """Prepare steps of `ids` ids over all tables, and tell the replay that they will be run."""
        bags = ids // self.tables // (bag or 1)
        grads = workloads.gradients(self.tables * bags, self.dim).reshape(self.tables, bags, -1)
        ids = self.tables * bags * (bag or 1)
        batches = []
        for step in workloads.each_step(pattern, self.rows, WARM_UP_STEPS + steps, ids, seed):
            numbers = step.reshape(self.tables, -1)
            self.replay.push(numbers, grads)
            batches.append(self.batch(numbers, bag))
        return Plan(batches, self.gradients(grads))

    def execute(self, plan: Plan) -> list[float]:
        """The seconds of each pull and push after the warm-up, run back to back."""
        seconds = []
        for batch in plan.batches:
            started = perf_counter()
            self.push(self.pull(batch)[1], plan.grads)
            seconds.append(perf_counter() - started)
        return seconds[WARM_UP_STEPS:]

    def check(self, bag: int | None = None) -> None:
        """Raise unless the pull that is timed gives what the replay holds."""
        self.replay.check(self._pull_sample(bag), bag or 1)

    def time(self, *, bag: int | None = None, **workload: Any) -> list[float]:
        """`plan`, `execute` and `check`."""
        seconds = self.execute(self.plan(bag=bag, **workload))
        self.check(bag)
        return seconds

    def _pull_sample(self, bag: int | None) -> NDArray[Any]:
        sample = sample_of(self.rows)
        numbers = np.tile(sample[: len(sample) - len(sample) % (bag or 1)], (self.tables, 1))
        return self.as_array(self.pull(self.batch(numbers, bag))[0])
