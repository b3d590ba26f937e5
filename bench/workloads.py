"""Which rows a training step touches.

Patterns give row numbers. A hash table gets `ids_of(row_numbers)`; a plain array gets the numbers.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Int64s = NDArray[np.int64]

EXAMPLES, FEATURES = 4096, 26
STEP_IDS = EXAMPLES * FEATURES
TRAINING_PATTERNS = ("retail", "zipf", "uniform")

# (share of accesses, share of rows that get them) in an online retailer's trace: Chen et al.,
# "OpenEmbedding", ICDE 2023, Table II.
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


def row_numbers(pattern: str, rows: int, steps: int, ids: int = STEP_IDS, seed: int = 0) -> Int64s:
    """An array of shape `(steps, ids)`. Popular rows lie scattered over the table."""
    if pattern in _STRIDES:
        return np.arange(steps * ids).reshape(steps, ids) * _STRIDES[pattern] % rows
    draws = np.random.default_rng(seed).random((steps, ids))
    ranks = _RANKS[pattern](draws, rows).astype(np.int64).clip(max=rows - 1)
    scattered: Int64s = ranks * _SCATTERING_PRIME % rows
    return scattered


def ids_of(numbers: Int64s) -> Int64s:
    """A distinct id for each row number, spread over all of int64 as hashed features are."""
    bits = (numbers + 1).astype(np.uint64)
    for multiplier in 0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53:  # MurmurHash3's finaliser
        bits ^= bits >> np.uint64(33)
        bits *= np.uint64(multiplier)
    return (bits ^ bits >> np.uint64(33)).view(np.int64)
