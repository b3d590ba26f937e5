import numpy as np
import pytest

from embervault.storage import SGD, Adagrad


@pytest.mark.parametrize("shape", [(), (5,), (3, 4), (2, 3, 5), (2, 5000)])
def test_a_dense_table_is_one_array(store, shape):
    rng = np.random.default_rng(0)
    start, grads = rng.normal(size=shape), rng.normal(size=shape)
    dense = store.dense("d", shape, optimizer=Adagrad(0.5))
    assert np.array_equal(dense.pull(), np.zeros(shape))
    dense.assign(start)
    dense.push(grads)
    dense.decay(0.5)
    expected = 0.5 * (start - 0.5 * grads / np.sqrt(0.1 + grads**2 + 1e-7))
    np.testing.assert_allclose(store.dense("d").pull(), expected, atol=1e-6)


def test_it_is_checkpointed_with_the_rest(store):
    start = np.arange(6.0).reshape(2, 3)
    dense = store.dense("d", initializer=start, optimizer=SGD(1.0))
    store.checkpoint("start").wait()
    dense.push(np.ones((2, 3)), learning_rate=2)
    assert np.array_equal(dense.pull(), start - 2)
    store.revert("start")
    assert np.array_equal(dense.pull(), start)


def test_wrong_shapes_are_refused(store):
    dense = store.dense("d", (2, 3), optimizer=SGD())
    store.table("sparse", 3)
    for call in (lambda: dense.push(np.ones((3, 2))), lambda: store.dense("d", (1, 2, 3))):
        with pytest.raises(ValueError, match="shape"):
            call()
    with pytest.raises(ValueError, match="not dense"):
        store.dense("sparse")
