"""Follows a sample of rows through every step in float64, to check whatever was timed."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bench.formulas import FORMULAS
from bench.workloads import Int64s

SPACING = 251
"""The sample holds each row whose number is a multiple of this. The most popular row is one."""

# The error allowed, as a share of the distance that a row has travelled.
_TOLERANCES = {"float64": 1e-6, "float32": 2e-3, "float16": 1e-2, "bfloat16": 5e-2}


class WrongResultError(Exception):
    """What was timed did not do its job."""


def require(condition: object, what: str) -> None:
    """Raise unless `what` holds."""
    if not condition:
        raise WrongResultError(f"it is not true that {what}")


def sample_of(rows: int) -> Int64s:
    """The row numbers that a replay follows."""
    return np.arange(0, rows, SPACING)


class Replay:
    """`weights` has the shape `(tables, sampled rows, dim)`."""

    def __init__(self, weights: ArrayLike, optimizer: str = "adagrad", dtype: str = "float32"):
        first = np.array(weights, np.float64)
        self._shape = first.shape
        first = first.reshape(-1, first.shape[-1])
        self._formula = FORMULAS[optimizer]
        slot_shape = len(first), self._formula.slot_width(first.shape[1])
        self._state = [first, *(np.full(slot_shape, x, np.float64) for x in self._formula.slots)]
        self._travelled = np.abs(first).max(axis=1) + 1e-3
        self._tolerance = _TOLERANCES[dtype]
        self._pushes = 0

    def push(self, numbers: Int64s, grads: NDArray[Any]) -> None:
        """One push to each table: `numbers` is `(tables, ids)`, `grads` `(tables, bags, dim)`."""
        self._pushes += 1
        tables, positions = np.nonzero(numbers % SPACING == 0)
        if not len(positions):
            return
        followed = tables * self._shape[1] + numbers[tables, positions] // SPACING
        touched, groups = np.unique(followed, return_inverse=True)
        summed = np.zeros((len(touched), grads.shape[2]))
        bags = positions // (numbers.shape[1] // grads.shape[1])
        np.add.at(summed, groups, grads[tables, bags].astype(np.float64))
        old = [part[touched] for part in self._state]
        new = self._formula.update(np, self._pushes, summed, *old)
        self._travelled[touched] += np.abs(new[0] - old[0]).max(axis=1)
        for part, values in zip(self._state, new, strict=True):
            part[touched] = values

    def check(self, pulled: ArrayLike, bag: int = 1) -> None:
        """Raise unless `pulled` holds the sample's rows, summed `bag` at a time (whole bags)."""
        tables, count, dim = self._shape
        whole = count - count % bag

        def pooled(values: NDArray[np.float64]) -> Any:
            values = values.reshape(tables, count, -1)[:, :whole]
            return values.reshape(tables, whole // bag, bag, -1).sum(axis=2)

        errors = np.abs(np.reshape(pulled, (tables, -1, dim)) - pooled(self._state[0]))
        right = (errors <= self._tolerance * pooled(self._travelled)).all(axis=2)
        if not right.all():
            raise WrongResultError(
                f"{np.count_nonzero(~right)} of {right.size} sampled rows differ from the replay, "
                f"by up to {errors.max():.3g}"
            )
