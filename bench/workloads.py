"""Which rows a training step touches.

Patterns give row numbers. A hash table gets `ids_of(row_numbers)`; a plain array gets the numbers.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

Int64s = NDArray[np.int64]

EXAMPLES, FEATURES = 4096, 26
STEP_IDS = EXAMPLES * FEATURES
TRAINING_PATTERNS = ("retail", "zipf", "uniform")

# (share of accesses, share of rows that get them): Chen et al., ICDE 2023, Table II.
_RETAIL = np.array([(0, 0), (0.857, 0.0005), (0.895, 0.001), (0.957, 0.01), (1, 1)])

# From a uniform draw in [0, 1) to a rank by popularity.
_RANKS: dict[str, Callable[[NDArray[np.float64], int], NDArray[np.float64]]] = {
    "retail": lambda draw, rows: rows * np.interp(draw, _RETAIL[:, 0], _RETAIL[:, 1]),
    "zipf": lambda draw, rows: (rows + 1.0) ** draw - 1,
    "uniform": lambda draw, rows: rows * draw,
    "single-hot": lambda draw, rows: 0 * draw,
}
_STRIDES = {"sequential": 1, "strided": 1021}
_SCATTERING_PRIME = 2**31 - 1


def each_step(pattern: str, rows: int, steps: int, ids: int, seed: int) -> Iterator[Int64s]:
    """The row numbers of one step after another. Popular rows lie scattered over the table."""
    random = np.random.default_rng(seed)
    for step in range(steps):
        if pattern in _STRIDES:
            yield (np.arange(ids) + (seed * steps + step) * ids) * _STRIDES[pattern] % rows
        else:
            ranks = _RANKS[pattern](random.random(ids), rows).astype(np.int64)
            yield ranks.clip(max=rows - 1) * _SCATTERING_PRIME % rows


def row_numbers(pattern: str, rows: int, steps: int, ids: int = STEP_IDS, seed: int = 0) -> Int64s:
    """All of `each_step`, in an array of shape `(steps, ids)`."""
    return np.stack(list(each_step(pattern, rows, steps, ids, seed)))


def ids_of(numbers: Int64s) -> Int64s:
    """A distinct id for each row number, spread over all of int64 as hashed features are."""
    bits = (numbers + 1).astype(np.uint64)
    for multiplier in 0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53:  # MurmurHash3's finaliser
        bits ^= bits >> np.uint64(33)
        bits *= np.uint64(multiplier)
    return (bits ^ bits >> np.uint64(33)).view(np.int64)


def chunks(rows: int) -> Iterator[Int64s]:
    """Every row number in order, `STEP_IDS` at a time."""
    return (np.arange(first, min(first + STEP_IDS, rows)) for first in range(0, rows, STEP_IDS))


@functools.lru_cache(maxsize=1)
def initial_rows(dim: int) -> NDArray[np.float32]:
    """Row `n` of a filled table starts as row `n % STEP_IDS` of this."""
    return (np.random.default_rng(1).random((STEP_IDS, dim), np.float32) - 0.5) / 10


@functools.lru_cache(maxsize=1)
def gradients(count: int, dim: int) -> NDArray[np.float32]:
    """The gradients that every step pushes."""
    return np.random.default_rng(2).random((count, dim), np.float32) * 2 - 1
