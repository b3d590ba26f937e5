"""Working through tables a batch at a time."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Progress = Callable[[int, int], object]
"""Called with the work done so far, and the whole of it."""

_BATCH_BYTES = 2**22
_Item = TypeVar("_Item")


def no_progress(done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


def part_of(progress: Progress, start: int, size: int, whole: int) -> Callable[[int, int], None]:
    """The `Progress` of a piece of work that is `size` long and begins at `start`."""

    def advance(done: int, total: int) -> None:
        progress(1000 * start + 1000 * size * done // (total or 1), 1000 * whole)

    return advance


def batch_rows(row_bytes: int) -> int:
    """How many rows of that size make a batch."""
    return max(1, _BATCH_BYTES // max(row_bytes, 32))


def ahead(items: Iterable[_Item]) -> Generator[_Item, None, None]:
    """The same items, each made on another thread while the last one is in use."""
    iterator = iter(items)
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, iterator, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, iterator, None)
            yield item


def is_among(ids: NDArray[np.int64], ordered: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Which of `ids` are in the sorted array `ordered`."""
    if not len(ordered):
        return np.zeros(len(ids), bool)
    found: NDArray[np.bool_] = ordered.take(positions(ids, ordered), mode="clip") == ids
    return found


def positions(ids: NDArray[np.int64], ordered: NDArray[np.int64]) -> NDArray[np.intp]:
    """`searchsorted`, which is several times faster when its keys come in order."""
    order = np.argsort(ids)
    found = np.empty(len(ids), np.intp)
    found[order] = np.searchsorted(ordered, ids[order])
    return found


class Leaders:
    """The `count` ids with the largest values of all that it is shown. Ties go to the lower id."""

    def __init__(self, count: int) -> None:
        self._count, self._held = count, 0
        self._ids = [np.empty(0, np.int64)]
        self._values = [np.empty(0, np.float64)]
        self._floor = -np.inf

    def add(self, ids: NDArray[np.int64], values: NDArray[Any]) -> None:
        """Consider a batch. NaN counts as the largest value."""
        values = np.where(np.isnan(values), np.inf, values)
        contending = values >= self._floor
        self._ids.append(ids[contending])
        self._values.append(values[contending])
        self._held += len(self._ids[-1])
        if self._held > 2 * self._count:
            self.result()

    def result(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The ids and their values, largest first."""
        ids, values = np.concatenate(self._ids), np.concatenate(self._values)
        order = np.lexsort((ids, -values))[: self._count]
        self._ids, self._values, self._held = [ids[order]], [values[order]], len(order)
        if self._held == self._count:
            self._floor = self._values[0].min(initial=np.inf)
        return self._ids[0], self._values[0]
