"""The bare device: how fast it serves small random reads."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter

import numpy as np

from bench.machine import THREADS

_BATCH = 256


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def drop_from_page_cache(folder: Path) -> None:
    """Evict the files under `folder`, except pages that are dirty or mapped."""
    for path in _files(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def random_read_rate(folder: Path, size: int, count: int) -> float:
    """Cold reads of `size` bytes a second, from the files under `folder`."""
    paths = _files(folder)
    lengths = np.array([path.stat().st_size for path in paths])
    random = np.random.default_rng(0)
    chosen = random.choice(len(paths), count, p=lengths / lengths.sum())
    offsets = random.integers(np.maximum(lengths[chosen] - size, 1)).tolist()

    def read(batch: list[tuple[int, int]]) -> None:
        for descriptor, offset in batch:
            os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)
        for descriptor, offset in batch:
            os.pread(descriptor, size, offset)

    rates = []
    with ExitStack() as stack:
        descriptors = [stack.enter_context(path.open("rb")).fileno() for path in paths]
        reads = [(descriptors[file], offset) for file, offset in zip(chosen, offsets, strict=True)]
        batches = [reads[first : first + _BATCH] for first in range(0, count, _BATCH)]
        for threads in {1, THREADS}:
            drop_from_page_cache(folder)
            started = perf_counter()
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(read, batches))
            rates.append(count / (perf_counter() - started))
    return max(rates)
