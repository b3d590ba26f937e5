import numpy as np
import pytest
from support.model import EDGE_IDS, ModelTable, assert_same_records, contents, uniform_row

from embervault.storage import SGD, Adagrad, Adam, RandomUniform, StorageError, Zeros


def test_an_unseen_id_is_a_function_of_seed_and_id_and_stores_nothing(store):
    table = store.table("t", 5, initializer=RandomUniform(seed=3))
    expected = np.array([uniform_row(3, i, 5) for i in EDGE_IDS], np.float32)
    assert np.array_equal(table.pull(EDGE_IDS), expected)
    assert np.array_equal(table.pull(EDGE_IDS[::-1]), expected[::-1])
    assert len(table) == 0
    assert not table.contains(EDGE_IDS).any()


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 0), (2, 3, 4)])
def test_results_take_the_shape_of_the_ids(store, shape):
    table = store.table("t", 2, optimizer=SGD(1.0), initializer=Zeros())
    ids = np.arange(int(np.prod(shape))).reshape(shape)
    table.push(ids, np.ones((*shape, 2)))
    rows = table.pull(ids)
    assert (rows.shape, rows.dtype) == ((*shape, 2), np.float32)
    assert (rows == -1).all()
    assert table.contains(ids).shape == shape
    assert table.pushes == 1


def test_every_spelling_of_an_id_is_the_same_row(store):
    table = store.table("t", 1)
    table.assign([-1, 7], [[1], [2]])
    spellings = [
        np.array([2**64 - 1, 7], np.uint64),
        np.array([-1, 7], np.int32),
        np.array([-1, 7], ">i8"),
        np.array([-1, 0, 7])[::2],
        [2**64 - 1, 7],
    ]
    for ids in spellings:
        assert table.pull(ids).tolist() == [[1], [2]]
    assert table.pull([-1, 2**64 - 1]).tolist() == [[1], [1]]


def test_edge_ids_survive_training_and_deletion(store):
    table = store.table("t", 2, optimizer=SGD(1.0), initializer=Zeros())
    grads = np.arange(12.0).reshape(6, 2)
    table.push(EDGE_IDS, grads)
    table.delete(EDGE_IDS[:3])
    assert table.contains(EDGE_IDS).tolist() == [False] * 3 + [True] * 3
    assert np.array_equal(table.pull(EDGE_IDS[3:]), -grads[3:])
    assert sorted(contents(table)) == sorted(EDGE_IDS[3:])


@pytest.mark.parametrize("optimizer", [SGD(0.1, momentum=0.9), Adagrad(0.05), Adam(0.01)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_training_gives_the_models_bits(store, optimizer, dtype):
    table = store.table("t", 9, optimizer=optimizer, dtype=dtype, initializer=RandomUniform(seed=1))
    model, rng = ModelTable(9, dtype, optimizer, 1), np.random.default_rng(0)
    for size in (300, 0, 1, 4000, 300):
        ids, grads = rng.integers(-200, 200, size), rng.normal(size=(size, 9)).astype(np.float32)
        table.push(ids, grads)
        model.push(ids.tolist(), grads)
    assert_same_records(table.spec, table.scan_records(), model.rows)


def test_duplicates_add_up_in_input_order(store):
    table = store.table("t", 1, optimizer=SGD(1.0), initializer=Zeros())
    table.push([1, 2, 1, 2, 1, 2], [[1e8], [1e8], [1], [-1e8], [-1e8], [1]])
    assert table.pull([1, 2]).tolist() == [[0], [-1]]


def test_duplicates_can_be_averaged(store):
    table = store.table("t", 1, optimizer=SGD(1.0), initializer=Zeros(), average_duplicates=True)
    table.push([1, 2, 1, 1], [[1], [5], [2], [6]])
    assert table.pull([1, 2]).tolist() == [[-3], [-5]]


def test_the_learning_rate_may_change_at_every_push(store):
    table = store.table("t", 1, optimizer=SGD(1.0), initializer=Zeros())
    for rate in (0.5, 0.0, None, 0.25):
        table.push([1], [[1]], learning_rate=rate)
    assert table.pull(1).tolist() == [-1.75]


def test_assign_keeps_slots_and_gives_new_rows_initial_ones(store):
    table = store.table("t", 1, optimizer=Adagrad(initial_accumulator_value=0.5))
    table.push([1], [[2]])
    table.assign([1, 2, 2], [[10], [20], [30]])
    ids, records = table.pull_records([2, 9, 1])
    assert ids.tolist() == [2, 1]
    assert records["weights"].tolist() == [[30], [10]]
    assert records["accumulator"].tolist() == [[0.5], [4.5]]


def test_pull_fills_out(store):
    table, out = store.table("t", 3), np.empty((2, 3), np.float32)
    assert table.pull([4, 5], out=out) is out
    assert np.array_equal(out, table.pull([4, 5]))


def test_a_large_result_is_not_reused_while_a_view_of_it_lives(store):
    table = store.table("t", 64)
    ids = np.arange(8192)
    corner = table.pull(ids)[:2, :2]
    expected = corner.copy()
    for shift in (1, 2, 3):
        table.pull(ids + shift)
    assert np.array_equal(corner, expected)


def test_another_optimizer_keeps_the_weights_and_the_same_kind_keeps_all(store):
    table = store.table("t", 2)
    table.assign([1], [[1, 2]])
    table.set_optimizer(SGD(0.5))
    table.set_optimizer(Adam(0.1))
    assert table.pull(1).tolist() == [1, 2]
    table.push([1], [[1, 1]])
    before = table.pull_records([1]).records
    store.table("t", optimizer=Adam(0.2, amsgrad=True))
    after = table.pull_records([1]).records
    assert all(np.array_equal(before[name], after[name]) for name in before.dtype.names)
    assert (table.pushes, after["velocity_hat"].tolist()) == (1, [[0, 0]])
    table.set_optimizer(Adagrad())
    assert table.pushes == 0
    assert np.array_equal(table.pull([1]), before["weights"])


def test_prefetch_changes_no_result(store):
    table = store.table("t", 4)
    rows = np.arange(4000.0).reshape(1000, 4)
    table.assign(np.arange(1000), rows)
    table.prefetch(np.arange(-500, 500))
    assert np.array_equal(table.pull(np.arange(1000)), rows)
    assert len(table) == 1000


def test_clear_and_drop(store):
    tables = [store.table(name, 1, optimizer=SGD()) for name in "abc"]
    for table in tables:
        table.push([1, 2], [[1], [1]])
    tables[0].clear()
    store.drop("b")
    assert (len(tables[0]), tables[0].pushes, len(tables[2])) == (0, 0, 2)
    assert sorted(store.tables) == ["a", "c"]
    with pytest.raises((StorageError, ValueError), match="table"):
        tables[1].pull([1])
    assert len(store.table("b", 7)) == 0
    store.clear()
    assert store.stats().rows == 0


def test_an_atomic_block_that_raises_changes_nothing(store):
    table = store.table("t", 1, optimizer=Adam())
    table.push([1, 2], [[1], [2]])
    before = contents(table)
    with pytest.raises(ZeroDivisionError), store.atomic():
        table.push([2, 3], [[1], [1]])
        table.delete([1])
        store.table("new", 1).assign([1], [[1]])
        raise ZeroDivisionError
    assert (contents(table), table.pushes, list(store.tables)) == (before, 1, ["t"])


def test_statistics_count_rows_and_hits(store):
    table = store.table("t", 4)
    table.assign(np.arange(100), np.ones((100, 4)))
    store.checkpoint().wait()
    table.pull(np.arange(150))
    stats = table.stats()
    assert (stats.rows, stats.hits + stats.misses) == (100, 100)
    assert stats.hit_rate == stats.cached_rows / 100
    assert stats.log_bytes >= 100 * 16
    assert store.stats().rows == 100
