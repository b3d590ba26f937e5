"""When ids gain and lose their rows."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embervault.storage._settings import Settings, check_integer

COUNTERS = np.dtype(
    [("last_step", "<i8"), ("last_day", "<i4"), ("count", "<u4"), ("show", "<f4"), ("click", "<f4")]
)
"""What a table with a life cycle tracks for each id. `count` counts pushes that held the id."""


@dataclass(frozen=True)
class Score(Settings):
    """A row's worth: `show_weight * (show - click) + click_weight * click`.

    `shrink()` multiplies shows and clicks by `decay`, then deletes rows under `threshold`.
    """

    show_weight: float = 0.1
    click_weight: float = 1.0
    decay: float = 0.98
    threshold: float = 0.8

    def __post_init__(self) -> None:
        self._number("show_weight", 0)
        self._number("click_weight", 0)
        self._number("decay", 0, math.nextafter(1, 2))
        self._number("threshold")

    def of(self, records: NDArray[Any]) -> NDArray[np.float64]:
        """The score of each record."""
        show, click = records["show"].astype(np.float64), records["click"].astype(np.float64)
        return self.show_weight * (show - click) + self.click_weight * click


@dataclass(frozen=True)
class Lifecycle(Settings):
    """Turns on per-row counters. Rows are deleted only by `shrink()`.

    Attributes:
        min_count: An id gets a row at its `min_count`-th push; earlier gradients are dropped.
        max_steps_unseen: Delete rows last pushed more than this many steps ago.
        max_days_unseen: The same in days, by `store.day`, which the caller sets.
        max_rows: Keep this many rows at most. The longest unseen go first, then the lowest ids.
        score: Decay shows and clicks, and delete rows that score too low.
    """

    min_count: int = 1
    max_steps_unseen: int | None = None
    max_days_unseen: int | None = 30
    max_rows: int | None = None
    score: Score | None = None

    def __post_init__(self) -> None:
        min_count = check_integer("min_count", self.min_count, 1, 2**32 - 1)
        object.__setattr__(self, "min_count", min_count)
        for name in ("max_steps_unseen", "max_days_unseen", "max_rows"):
            self._optional_integer(name, 0)
        if not isinstance(self.score, Score | None):
            raise TypeError(f"score must be a Score or None, not {type(self.score).__name__}")
