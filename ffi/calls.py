"""The arguments of pulls and pushes. Arrays are contiguous, and of the right type and length."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from embervault.ffi._engine import ffi, lib

Reals = NDArray[np.floating[Any]]
COMBINERS = ("sum", "mean", "sqrtn")  # in the order of `ev_combiner`
BATCH_MAX: int = lib.EV_BATCH_MAX


class Batch(NamedTuple):
    """Flat ids, and the bags that they form, if any. `shape` is the result's, without `dim`."""

    ids: NDArray[np.int64]
    shape: tuple[int, ...]
    offsets: NDArray[np.int64] | None = None
    combiner: str = "sum"
    weights: Reals | None = None
    padding_id: int | None = None


class Update(NamedTuple):
    """One gradient for each row of a batch's result, and the rest for each id."""

    grads: Reals
    learning_rate: float | None = None
    shows: NDArray[np.float32] | None = None
    clicks: NDArray[np.float32] | None = None
    counts: NDArray[np.uint32] | None = None


def pointer(kind: str, array: NDArray[Any] | None) -> Any:
    """The array's address. It does not keep the array alive once it is stored in a struct."""
    return ffi.NULL if array is None else ffi.from_buffer(kind, array)


def batch_struct(batch: Batch) -> Any:
    """An `ev_batch` that is valid while `batch` lives."""
    struct = ffi.new("ev_batch *", (ffi.from_buffer("int64_t[]", batch.ids), batch.ids.size))
    if batch.offsets is not None:
        struct.offsets, struct.bags = pointer("int64_t[]", batch.offsets), len(batch.offsets) - 1
        struct.combiner = COMBINERS.index(batch.combiner)
        struct.weights = pointer("char[]", batch.weights)
        struct.has_padding, struct.padding_id = batch.padding_id is not None, batch.padding_id or 0
    return struct


def update_struct(update: Update, check_only: bool = False) -> Any:
    """An `ev_update` that is valid while `update` lives."""
    return ffi.new(
        "ev_update *",
        (
            ffi.from_buffer(update.grads),
            update.learning_rate or 0.0,
            update.learning_rate is not None,
            pointer("float[]", update.shows),
            pointer("float[]", update.clicks),
            pointer("uint32_t[]", update.counts),
            check_only,
        ),
    )
