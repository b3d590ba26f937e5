import numpy as np
import pytest
from support.model import to_bfloat16

from embervault.storage import SGD, Constant


def test_float16_rounds_as_numpy_does(store):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    middles = (halves[:-1] + halves[1:]) / 2
    values = np.concatenate(
        [halves[1:], middles, np.nextafter(middles, 0), np.nextafter(middles, 9e9)]
    )
    rows = np.stack([values, -values]).reshape(8, -1).T
    table = store.table("t", initializer=rows, dtype=np.float16)
    pulled = table.pull(np.arange(len(rows)))
    assert pulled.dtype == np.float32
    assert np.array_equal(pulled, rows.astype(np.float16))


def test_bfloat16_rounds_to_nearest(store):
    rows = np.random.default_rng(0).normal(size=(100, 7)).astype(np.float32) * 1e20
    table = store.table("t", initializer=rows, dtype="bfloat16")
    assert np.array_equal(table.pull(np.arange(100)), to_bfloat16(rows))


def test_float64_keeps_every_bit(store):
    table = store.table("t", 1, dtype="float64", optimizer=SGD(1.0), initializer=Constant(0.1))
    table.push([1], [[1e-12]])
    assert table.pull([1, 2]).tolist() == [[0.1 - 1e-12], [0.1]]


@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [("float16", 1.0, 2**-10), ("float16", 2**-20, 2**-24), ("bfloat16", 1.0, 2**-7)],
)
def test_steps_too_small_for_the_type_add_up_on_average(store, dtype, start, spacing):
    table = store.table("t", 64, dtype=dtype, optimizer=SGD(1.0), initializer=Constant(start))
    ids = np.arange(100)
    for _ in range(20):
        table.push(ids, np.full((100, 64), -spacing / 8))
    moved = (table.pull(ids).astype(np.float64) - start) / spacing
    assert np.array_equal(moved, moved.round())
    # Each column moves as a binomial of 20 tries at 1/8, whatever its neighbours do.
    assert moved.mean() == pytest.approx(2.5, abs=0.08)
    assert moved.var() == pytest.approx(20 / 8 * 7 / 8, rel=0.1)
    assert moved.mean(axis=0).std() < 0.25
    assert moved.mean(axis=1).std() < 0.3


@pytest.mark.parametrize(("dtype", "largest"), [("float16", 65504.0), ("bfloat16", 255 * 2.0**120)])
def test_a_value_too_large_for_its_type_is_an_error(store, dtype, largest):
    table = store.table("t", 1, dtype=dtype, optimizer=SGD(1.0))
    table.assign([1], [[largest]])
    with pytest.raises(ValueError, match=r"id 2 .*too large"):
        table.assign([2], [[largest * 1.002]])
    with pytest.raises(ValueError, match=r"id 1 .*too large"):
        table.push([1], [[-largest * 0.002]])
    assert table.pull([1]).tolist() == [[largest]]
