import numpy as np
import pytest

from embervault.storage import SGD, Ones

PADDING = -1


def pooling_matrix(ids, offsets, weights, combiner, vocabulary):
    """Bags by rows, in float64: a pull is this times the table, and a push is its transpose."""
    matrix = np.zeros((len(offsets) - 1, vocabulary))
    for bag in range(len(matrix)):
        members = [i for i in range(offsets[bag], offsets[bag + 1]) if ids[i] != PADDING]
        w = np.ones(len(members)) if weights is None else weights[members]
        divisor = {"sum": 1, "mean": w.sum(), "sqrtn": np.sqrt((w * w).sum())}[combiner]
        np.add.at(matrix[bag], ids[members], w / divisor if members else [])
    return matrix


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize(("dtype", "weighted"), [("float32", False), ("float64", True)])
def test_pooling_is_a_matrix_product(store, combiner, dtype, weighted):
    rng = np.random.default_rng(0)
    start = rng.normal(size=(50, 17))
    table = store.table("t", initializer=start, optimizer=SGD(1.0), dtype=dtype)
    # Empty bags at both ends, and one longer than any run that the engine works in.
    offsets = np.cumsum([0, 0, *rng.integers(0, 6, 1500), 2000, 3, 0, 0])
    ids = rng.integers(PADDING, 50, offsets[-1])
    weights = rng.uniform(0.5, 2, len(ids)) if weighted else None
    matrix = pooling_matrix(ids, offsets, weights, combiner, 50)
    bags = {"combiner": combiner, "weights": weights, "padding_id": PADDING}
    tolerance = 1e-4 if dtype == "float32" else 1e-10

    pooled = table.pull_pooled(ids, offsets, **bags)
    np.testing.assert_allclose(pooled, matrix @ start, rtol=tolerance, atol=tolerance)
    grads = rng.normal(size=pooled.shape)
    table.push_pooled(ids, offsets, grads, **bags)
    np.testing.assert_allclose(
        table.pull(np.arange(50)), start - matrix.T @ grads, rtol=tolerance, atol=tolerance
    )
    assert len(table) == 50


def test_empty_bags_are_rows_of_zeros(store):
    table = store.table("t", 2, initializer=Ones())
    pooled = table.pull_pooled([1], [0, 0, 0, 1, 1], "mean")
    assert pooled.tolist() == [[0, 0], [0, 0], [1, 1], [0, 0]]
    assert table.pull_pooled([], [0]).shape == (0, 2)
    assert table.pull_pooled([], [0, 0]).tolist() == [[0, 0]]
