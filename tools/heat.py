"""Which rows training has used most."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from embervault.storage import TableSpec


class Heat(NamedTuple):
    """A measure of use: its name, and how to get it from records."""

    name: str
    of: Callable[[NDArray[np.void]], NDArray[Any]]


def heat_of(spec: TableSpec) -> Heat | None:
    """The life cycle's score; or else an accumulator, which grows with every push."""
    if spec.lifecycle is not None:
        return Heat("score", spec.scores_of)
    if any(slot.name == "accumulator" for slot in spec.slots):
        return Heat("mean accumulator", lambda r: r["accumulator"].mean(axis=1, dtype=np.float64))
    return None
