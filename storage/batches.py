"""Checking the arguments of pulls and pushes, and the engine's arithmetic on whole batches.

An embedded table and a cluster's client both go through here, so they refuse the same calls and
compute the same bits.
"""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from embervault.ffi import arithmetic
from embervault.ffi.arithmetic import Ids, Summed
from embervault.ffi.calls import BATCH_MAX, COMBINERS, Batch, Reals, Update
from embervault.storage._settings import check_integer, check_number
from embervault.storage.buffers import new_rows
from embervault.storage.spec import TableSpec

__all__ = ["Batch", "Summed", "Update"]

_INT64 = np.dtype(np.int64)


def _signed(value: object) -> int:
    return (check_integer("an id", value, -(2**63), 2**64 - 1) + 2**63) % 2**64 - 2**63


def as_ids(ids: ArrayLike) -> Ids:
    """A contiguous int64 array of the same shape. uint64 maps by its bits; floats are refused."""
    array = np.asarray(ids)
    if array.dtype is _INT64 and array.flags.c_contiguous and array.flags.aligned:
        return array
    if array.size > BATCH_MAX:
        raise ValueError(f"a call takes at most {BATCH_MAX} ids, not {array.size}")
    if array.dtype.kind in "iu" or (not array.size and not isinstance(ids, np.ndarray)):
        return array.astype(np.int64, order="C")
    # NumPy turns a list with both -1 and 2**63 into floats.
    if array.dtype.kind == "O" or (array.dtype.kind == "f" and isinstance(ids, list | tuple)):
        exact = np.array(ids, dtype=object)
        if all(isinstance(value, Integral) for value in exact.flat):
            return np.array([_signed(value) for value in exact.flat], np.int64).reshape(exact.shape)
    hint = "hash_text turns text into ids" if array.dtype.kind in "SUT" else "floats round them"
    raise TypeError(f"ids must be integers, not {array.dtype}: {hint}")


def as_reals(name: str, values: ArrayLike, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """A contiguous array of exactly this shape and type."""
    array = np.asarray(values)
    if array.shape != shape and (array.size or math.prod(shape)):
        raise ValueError(f"{name} has shape {array.shape}, but the ids call for {shape}")
    if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
        return array
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    with np.errstate(over="ignore"):  # the engine refuses the infinity, and names its id
        return array.astype(dtype, order="C")


def as_records(ids: Ids, records: NDArray[np.void], dtype: np.dtype[np.void]) -> NDArray[np.void]:
    """`records`, contiguous, if there is one of type `dtype` for each id."""
    if not isinstance(records, np.ndarray) or records.dtype != dtype:
        raise TypeError(f"records must be an array of the table's record_dtype, {dtype}")
    if records.shape != ids.shape:
        raise ValueError(f"records has shape {records.shape}, but the ids call for {ids.shape}")
    records = np.ascontiguousarray(records)
    if dtype.itemsize == sum(dtype[name].itemsize for name in dtype.names or ()):
        return records
    # NumPy leaves the padding of what it copies undefined, and that must not reach the log.
    padded = np.zeros(records.shape, dtype)
    for name in dtype.names or ():
        padded[name] = records[name]
    return padded


def check_out(out: object, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    """Refuse an `out` that a pull cannot fill in place."""
    if not isinstance(out, np.ndarray) or out.dtype != dtype:
        raise TypeError(f"out must be a NumPy array of {dtype}")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the ids call for {shape}")
    if not out.flags.carray:
        raise ValueError("out must be contiguous and writable")


def as_batch(
    spec: TableSpec,
    ids: ArrayLike,
    offsets: ArrayLike | None = None,
    combiner: str = "sum",
    weights: ArrayLike | None = None,
    padding_id: int | None = None,
) -> Batch:
    """Check types and shapes. The engine checks the values."""
    array = as_ids(ids)
    if offsets is None:
        return Batch(array.reshape(-1), array.shape)
    if combiner not in COMBINERS:
        raise ValueError(f"combiner must be one of {', '.join(COMBINERS)}, not {combiner!r}")
    if array.ndim != 1:
        raise ValueError(f"ids must be flat when offsets form the bags, not of shape {array.shape}")
    bounds = np.asarray(offsets)
    if bounds.ndim != 1 or not bounds.size or bounds.dtype.kind not in "iu":
        raise ValueError("offsets must be a flat array of integers, one more than there are bags")
    return Batch(
        array,
        (len(bounds) - 1,),
        as_ids(bounds),
        combiner,
        None if weights is None else as_reals("weights", weights, array.shape, spec.compute_dtype),
        None if padding_id is None else _signed(padding_id),
    )


def make_batch(
    spec: TableSpec,
    ids: ArrayLike,
    offsets: ArrayLike | None = None,
    combiner: str = "sum",
    weights: ArrayLike | None = None,
    padding_id: int | None = None,
) -> Batch:
    """`as_batch`, with the values checked too: offsets, weights and the vocabulary."""
    batch = as_batch(spec, ids, offsets, combiner, weights, padding_id)
    arithmetic.check_batch(batch, spec.vocabulary_size, spec.dtype == "float64")
    return batch


def make_update(
    spec: TableSpec,
    batch: Batch,
    grads: ArrayLike,
    learning_rate: float | None = None,
    shows: ArrayLike | None = None,
    clicks: ArrayLike | None = None,
) -> Update:
    """Check the rest of a push's arguments against its batch."""
    update = Update(
        as_reals("grads", grads, (*batch.shape, spec.dim), spec.compute_dtype),
        None if learning_rate is None else check_number("learning_rate", learning_rate, 0),
    )
    if shows is None and clicks is None:
        return update
    if spec.lifecycle is None:
        raise ValueError("shows and clicks need a table with a lifecycle")
    shape = batch.shape if batch.offsets is None else batch.ids.shape
    return update._replace(
        shows=None if shows is None else as_reals("shows", shows, shape, np.float32),
        clicks=None if clicks is None else as_reals("clicks", clicks, shape, np.float32),
    )


def unique(ids: ArrayLike) -> tuple[Ids, Ids]:
    """The distinct ids, as they first appear, and the position there of each of the flat ids."""
    return arithmetic.unique(as_ids(ids).reshape(-1))


def pool(spec: TableSpec, batch: Batch, rows: Reals, inverse: Ids) -> Reals:
    """What a pull of `batch` gives, if the row of its id `i` is `rows[inverse[i]]`."""
    rows = as_reals("rows", rows, (len(rows), spec.dim), spec.compute_dtype)
    inverse = as_ids(inverse)
    if inverse.size != batch.ids.size or (
        inverse.size and inverse.view(np.uint64).max() >= len(rows)
    ):
        raise ValueError("inverse must give one of the rows for each id")
    out = new_rows((*batch.shape, spec.dim), spec.compute_dtype)
    arithmetic.pool_rows(batch, rows.reshape(-1, spec.dim), inverse, out)
    return out


def sum_duplicates(spec: TableSpec, batch: Batch, update: Update) -> Summed:
    """Sum each id's entries in input order, as a push does."""
    grads = new_rows((batch.ids.size, spec.dim), spec.compute_dtype)
    summed = arithmetic.sum_duplicates(batch, update, grads)
    if spec.lifecycle is None:
        summed = summed._replace(shows=None, clicks=None)
    return summed if spec.average_duplicates else summed._replace(counts=None)


def as_push(spec: TableSpec, summed: Summed, learning_rate: float | None) -> tuple[Batch, Update]:
    """The push that applies `summed`."""
    batch = as_batch(spec, summed.ids)
    update = make_update(spec, batch, summed.grads, learning_rate, summed.shows, summed.clicks)
    if summed.counts is None:
        return batch, update
    return batch, update._replace(counts=as_reals("counts", summed.counts, batch.shape, np.uint32))


def merge_sums(spec: TableSpec, sums: Sequence[Summed]) -> Summed:
    """Sum several workers' sums, in the order given."""
    if len(sums) == 1:
        return sums[0]
    joined: Any = [
        None if field[0] is None else np.concatenate(field) for field in zip(*sums, strict=True)
    ]
    return sum_duplicates(spec, *as_push(spec, Summed(*joined), None))


def mix64(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)
