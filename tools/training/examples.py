"""Examples as arrays, and cutting a stream of them into batches."""

import collections
import hashlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from embervault.tools.training.columns import Columns

T = TypeVar("T")
Progress = Callable[[float, float], object]


class Examples(NamedTuple):
    """Rows of a click log."""

    ids: NDArray[np.int64]  # a column for each category
    counts: NDArray[np.float32]
    labels: NDArray[np.float32]

    @property
    def size(self) -> int:
        """How many examples there are."""
        return len(self.labels)

    def cut(self, start: int, stop: int | None = None) -> "Examples":
        """Some of the examples, not copied."""
        return Examples(self.ids[start:stop], self.counts[start:stop], self.labels[start:stop])


class Source(Protocol):
    """Examples that can be read again and again, in the same order."""

    @property
    def columns(self) -> Columns:
        """What each example holds."""

    def read(self, start: int = 0, progress: Progress | None = None) -> Iterator[Examples]:
        """Every example from number `start` on, in pieces of bounded size."""


@dataclass(frozen=True)
class Survey:
    """What one pass over the data finds."""

    examples: int
    digest: str  # of the values, so that a moved or converted file is the same data

    @property
    def training(self) -> int:
        """The examples before the last tenth."""
        return self.examples - self.examples // 10


def survey(source: Source, progress: Progress | None = None) -> Survey:
    """Read everything once, so that a bad line is found before the store is touched."""
    digests = [hashlib.sha256() for _ in Examples._fields]
    examples = 0
    for piece in source.read(0, progress):
        examples += piece.size
        for digest, array in zip(digests, piece, strict=True):
            digest.update(np.asarray(array).ravel().data)
    if examples < 10:
        raise ValueError(f"the data has {examples} examples; holding out a tenth takes 10 or more")
    whole = hashlib.sha256(b"".join(digest.digest() for digest in digests))
    return Survey(examples, whole.hexdigest()[:32])


def batches(source: Source, start: int, stop: int, size: int) -> Iterator[Examples]:
    """Examples `start` to `stop`, in batches of `size` and perhaps a shorter last one."""
    pieces = source.read(start)
    held: Examples | None = None
    while start < stop:
        wanted = min(size, stop - start)
        start += wanted
        parts = []
        while wanted:
            held = held if held is not None and held.size else next(pieces)
            parts.append(held.cut(0, wanted))
            held, wanted = held.cut(wanted), wanted - parts[-1].size
        yield Examples(*map(np.concatenate, zip(*parts, strict=True)))


@contextmanager
def read_ahead(items: Iterable[T], depth: int) -> Iterator[Iterator[T]]:
    """`items`, of which another thread keeps up to `depth` ready."""
    source = iter(items)
    pool = ThreadPoolExecutor(1, "read-ahead")

    def in_order() -> Iterator[T]:
        ready = collections.deque(pool.submit(next, source, None) for _ in range(depth))
        while (item := ready.popleft().result()) is not None:
            ready.append(pool.submit(next, source, None))
            yield item

    try:
        yield in_order()
    finally:
        pool.shutdown(cancel_futures=True)
