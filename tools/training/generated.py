"""Learnable examples in the shape of Criteo's, for trying things without a file."""

from collections.abc import Iterator

import numpy as np

from embervault.storage.batches import mix64
from embervault.tools.training.columns import Columns
from embervault.tools.training.examples import Examples, Progress

_PIECE = 8192


class Generated:
    """Clicks that follow from a hidden weight for each category value and each count.

    Columns range from 4 to a million values, of which a few are common and most are rare.
    """

    columns = Columns()

    def __init__(self, examples: int, seed: int) -> None:
        self._examples, self._seed = examples, seed

    def read(self, start: int = 0, progress: Progress | None = None) -> Iterator[Examples]:
        """Every example from number `start` on."""
        for first in range(start - start % _PIECE, self._examples, _PIECE):
            if progress:
                progress(first, self._examples)
            yield self._piece(first).cut(max(0, start - first), self._examples - first)

    def _piece(self, first: int) -> Examples:
        random = np.random.default_rng([self._seed, first])
        categories, numbers = len(self.columns.categories), len(self.columns.counts)
        bits = np.linspace(2, 20, categories).astype(np.int64)
        # Each power of two is equally likely, which is Zipf's law in whole numbers.
        magnitudes = 1 << random.integers(1, bits + 1, (_PIECE, categories))
        values = random.integers(0, 2**20, magnitudes.shape) % magnitudes
        ids = mix64((values + (np.arange(categories) << 32)).astype(np.uint64)).view(np.int64)
        scales = random.integers(0, 8, (_PIECE, numbers))
        counts = random.integers(0, 2**8, scales.shape) % (1 << scales)
        weights = (ids % 2001 - 1000) / 1000
        logits = (
            0.6 * weights.sum(axis=1)
            + weights[:, 0] * weights[:, 1]
            + 0.1 * (scales[:, ::2] - 3.5).sum(axis=1)
            - 1.5
        )
        labels = logits > random.logistic(size=_PIECE)
        return Examples(ids, counts.astype(np.float32), labels.astype(np.float32))
