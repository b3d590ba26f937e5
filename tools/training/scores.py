"""AUC and log loss over any number of predictions, in fixed memory."""

import numpy as np
from numpy.typing import NDArray

_BINS = 2**18
_LOGIT_MAX = 16.0


class Scores:
    """Counts each label's logits in bins 0.0001 wide; two logits in one bin count as a tie."""

    def __init__(self) -> None:
        self._counts = np.zeros((2, _BINS))
        self._loss = 0.0

    def add(self, labels: NDArray[np.float32], logits: NDArray[np.float32]) -> None:
        """Count a batch of predictions."""
        if not np.isfinite(logits).all():
            raise ValueError("the model has diverged; start again with a lower --learning-rate")
        wide = logits.astype(np.float64)
        self._loss += float(np.sum(np.logaddexp(0, wide) - labels * wide))
        bins = np.clip((wide / _LOGIT_MAX + 1) * (_BINS / 2), 0, _BINS - 1).astype(np.intp)
        np.add.at(self._counts, (labels.astype(np.intp), bins), 1)

    @property
    def logloss(self) -> float:
        """The mean cross-entropy."""
        return self._loss / float(self._counts.sum())

    @property
    def auc(self) -> float | None:
        """The chance that a click outscores a non-click; `None` unless there are both."""
        negatives, positives = self._counts
        pairs = negatives.sum() * positives.sum()
        beaten = np.cumsum(negatives) - negatives / 2
        return float(np.sum(positives * beaten) / pairs) if pairs else None
