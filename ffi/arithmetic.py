"""The engine's grouping, summing, pooling and hashing, without a store."""

import os
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from embervault.ffi._engine import ffi, lib
from embervault.ffi.calls import Batch, Reals, Update, batch_struct, pointer, update_struct
from embervault.ffi.status import check

Ids = NDArray[np.int64]


class Summed(NamedTuple):
    """Distinct ids, and for each the sum of what a push gave for it."""

    ids: Ids
    grads: Reals
    counts: NDArray[np.uint32] | None = None
    shows: NDArray[np.float32] | None = None
    clicks: NDArray[np.float32] | None = None


def usable_cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0))


def check_batch(batch: Batch, vocabulary_size: int | None, is_double: bool) -> None:
    """Refuse what a table would."""
    check(lib.ev_check_batch(batch_struct(batch), vocabulary_size or 0, is_double))


def unique(ids: Ids) -> tuple[Ids, Ids]:
    """The distinct values of flat `ids`, as they first appear, and each id's position there."""
    distinct, inverse, count = np.empty_like(ids), np.empty_like(ids), ffi.new("uint64_t *")
    outputs = pointer("int64_t[]", distinct), pointer("int64_t[]", inverse)
    check(lib.ev_unique(pointer("int64_t[]", ids), len(ids), *outputs, count))
    return distinct[: count[0]], inverse


def sum_duplicates(batch: Batch, update: Update, grads: Reals) -> Summed:
    """Sum as a push does, into `grads`, which has a row for each id."""
    size, dim = grads.shape
    kinds = {"int64_t[]": np.int64, "uint32_t[]": np.uint32, "float[]": np.float32}
    names = ("int64_t[]", "uint32_t[]", "float[]", "float[]")
    arrays = [np.empty(size, kinds[name]) for name in names]
    ids, *counters = map(pointer, names, arrays)
    sums = ffi.new("ev_sums *", (ids, ffi.from_buffer(grads), *counters))
    structs = batch_struct(batch), update_struct(update)
    check(lib.ev_sum_duplicates(*structs, dim, grads.itemsize == 8, usable_cores(), sums))
    distinct, counts, shows, clicks = (array[: sums.count] for array in arrays)
    return Summed(distinct, grads[: sums.count], counts, shows, clicks)


def pool_rows(batch: Batch, rows: Reals, inverse: Ids, out: Reals) -> None:
    """Fill `out` as a pull does, with the row of id `i` at `rows[inverse[i]]`."""
    sources = ffi.from_buffer(rows), pointer("int64_t[]", inverse)
    layout = rows.shape[1], rows.itemsize == 8
    check(
        lib.ev_pool_rows(
            batch_struct(batch), *sources, *layout, usable_cores(), ffi.from_buffer(out)
        )
    )


def hash_text(offsets: Ids, data: NDArray[np.uint8], key: int) -> Ids:
    """Hash each `data[offsets[i]:offsets[i + 1]]`. The offsets rise, and stay within `data`."""
    hashes = np.empty(len(offsets) - 1, np.int64)
    text = pointer("uint8_t[]", data)
    lib.ev_hash_text(
        pointer("int64_t[]", offsets), len(hashes), text, key, pointer("int64_t[]", hashes)
    )
    return hashes
