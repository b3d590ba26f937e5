"""One worker gets from any number of shards exactly what an embedded store gives."""

import numpy as np
import pytest
from support.cluster import connected_store
from support.cluster_worker import contents

from embervault.ps import wire
from embervault.storage import SGD, Adagrad, Adam, Ftrl, Lifecycle, Score, Store

EDGES = [0, -1, -2, -(2**63), 2**63 - 1, 2**53 + 1]
TABLES = {
    "adam": {"optimizer": Adam(0.1)},
    "rounded": {"optimizer": Adagrad(0.1), "dtype": "bfloat16"},
    "averaged": {"optimizer": Ftrl(0.1), "dtype": "float64", "average_duplicates": True},
    "vocabulary": {"optimizer": SGD(0.1, momentum=0.9), "vocabulary_size": 90},
    "capped": {"optimizer": Adam(0.1), "lifecycle": Lifecycle(min_count=2, max_rows=25)},
    "scored": {"optimizer": SGD(0.1), "lifecycle": Lifecycle(score=Score(), max_steps_unseen=4)},
}


def exercise(table, random, step):
    """Use every kind of call, and yield what each returns."""
    spec = table.spec
    pool = np.arange(90) if spec.vocabulary_size else np.array([*EDGES, *range(3, 87)])
    # Small batches leave some shards with no ids, which must count `t` all the same.
    ids = random.choice(pool, [1, 60, 0, 200][step % 4])
    counters = {"clicks": random.integers(0, 2, len(ids))} if spec.lifecycle else {}
    yield table.pull(ids)
    table.push(ids, random.normal(size=(len(ids), 5)), [None, 0.3][step % 2], **counters)
    offsets = np.sort([0, len(ids), *random.integers(0, len(ids) + 1, 6)])
    bags = {"weights": random.random(len(ids)) + 0.1, "padding_id": 5}
    combiner = ["sum", "mean", "sqrtn"][step % 3]
    yield table.pull_pooled(ids, offsets, combiner, **bags)
    table.push_pooled(ids, offsets, random.normal(size=(7, 5)), combiner, **bags)
    table.assign(ids[:9].repeat(2), random.normal(size=(2 * len(ids[:9]), 5)))
    table.delete(ids[-3:])
    table.prefetch(pool)
    yield table.contains(pool.reshape(9, 10))
    found, records = table.pull_records(ids)
    yield from (found, *(records[field] for field in records.dtype.names))
    table.assign_records(found[:4], records[::-1][:4])
    if spec.lifecycle and step % 3 == 2:
        yield np.array([table.count_above(0.5), table.shrink()])
    yield np.array([len(table), table.pushes, table.stats().rows, table.stats().candidates])


def script(store):
    random, seen = np.random.default_rng(0), []
    tables = [store.table(name, 5, **settings) for name, settings in TABLES.items()]
    dense = store.dense("dense", (7, 3), optimizer=Adam(0.1))
    store.table("given", initializer=random.normal(size=(11, 2)).astype(np.float32))
    for step in range(9):
        for table in tables:
            seen += exercise(table, random, step)
        dense.push(random.normal(size=(7, 3)))
        seen += [dense.pull(), *store.pull_many({"adam": [EDGES], "given": [10, 0]}).values()]
        store.end_step()
        store.set_day(step // 2)
        if step == 3:
            store.checkpoint("early").wait()
        if step == 5:
            store.revert("early")
            tables[0].set_optimizer(Adagrad(0.2))
    return [(array.dtype, array.shape, array.tobytes()) for array in seen], contents(store)


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    with Store(tmp_path_factory.mktemp("embedded")) as store:
        return script(store)


@pytest.mark.parametrize(
    ("shards", "options"),
    [
        (1, {}),
        (2, {"backend": "lmdb"}),
        (3, {"cache_bytes": 4096}),
        (2, {"partition": "range"}),
        (3, {"partition": "range"}),
        (2, {"hold_pushes": True}),
    ],
)
def test_shards_give_the_bits_of_an_embedded_store(tmp_path, embedded, shards, options):
    with connected_store(tmp_path, shards, **options) as store:
        assert script(store) == embedded


@pytest.mark.parametrize("shards", [1, 3])
def test_a_call_that_one_shard_refuses_changes_none(tmp_path, shards):
    with connected_store(tmp_path, shards) as store:
        table, ids = store.table("t", 2, optimizer=SGD(1.0), dtype="float16"), np.arange(30)
        table.assign(ids, np.full((30, 2), 60000))
        before, rows = contents(store), np.ones((30, 2))
        rows[17] = -1e5
        with pytest.raises(ValueError, match="17"):
            table.push(ids, rows)
        with pytest.raises(ValueError, match="17"):
            table.assign(ids, rows)
        records = table.pull_records(ids).records
        records["weights"] = np.where(ids[:, None] == 17, np.inf, 1)
        with pytest.raises(ValueError, match="17"):
            table.assign_records(ids, records)
        assert contents(store) == before
        store.end_step()


@pytest.mark.parametrize("shards", [1, 2])
def test_held_pushes_are_refused_together(tmp_path, shards):
    with connected_store(tmp_path, shards, hold_pushes=True) as store:
        fine, full = (store.table(name, 1, optimizer=SGD(1.0), dtype="float16") for name in "ab")
        before = contents(store)
        fine.push(np.arange(9), np.ones((9, 1)))
        full.push([4], [[1e6]])
        with pytest.raises(ValueError, match="4"):
            store.end_step()
        assert contents(store) == before


def test_unseen_ids_read_alike_and_store_nothing(tmp_path):
    with Store(tmp_path / "one") as one, connected_store(tmp_path, 3) as store:
        table = store.table("t", 4)
        assert (table.pull(EDGES) == one.table("t", 4).pull(EDGES)).all()
        assert (table.pull(EDGES) == table.pull(EDGES[::-1])[::-1]).all()
        assert len(table) == 0


def test_a_call_past_the_limit_is_refused_and_the_worker_goes_on(tmp_path, monkeypatch):
    with connected_store(tmp_path, 2) as store:
        table = store.table("t", 1024)
        monkeypatch.setattr(wire, "CALL_BYTES_MAX", wire.HEADER_BYTES_MAX + 2**20)
        with pytest.raises(ValueError, match="split the batch"):
            table.assign(np.arange(1000), np.ones((1000, 1024)))
        table.assign([1], np.ones((1, 1024)))
        assert len(table) == 1


def test_batches_larger_than_a_message(tmp_path):
    ids = np.arange(4200)
    rows = np.repeat(ids.astype(np.float32), 4096).reshape(-1, 4096)
    assert rows.nbytes > 64 * 2**20
    with connected_store(tmp_path, 1) as store:
        table = store.table("t", 4096, optimizer=SGD(1.0))
        with pytest.raises(KeyboardInterrupt), store.atomic():
            table.push(ids, -rows)
            assert (table.pull(ids).round() == rows).all()
            assert (table.pull_records(ids).records["weights"].round() == rows).all()
            raise KeyboardInterrupt  # which spares the disk
