"""Three workers that each hold a shard, against one device."""

import numpy as np
import pytest
from support.training import tf_config
from support.zygote import Zygote

from embervault.storage import Store

WORKERS = 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("collectives")
    with Zygote(folder) as zygote:
        configs = ["", *(tf_config("worker", i, WORKERS) for i in range(WORKERS))]
        children = [zygote.call("support.sharded_worker:run", folder, TF_CONFIG=c) for c in configs]
        for child in children:
            outcome = child.wait()
            assert outcome.code == 0, outcome.err
    return folder


def seen(folder, partition, steps, rank=0):
    return np.load(folder / f"{partition}-{steps}-{rank}.npz")


@pytest.mark.parametrize("partition", ["hash", "range"])
def test_every_worker_reads_the_array_initializer(folder, partition):
    matrix = np.random.default_rng(0).normal(size=(3000, 5)).astype(np.float32)
    for rank in range(WORKERS):
        assert (seen(folder, partition, 3, rank)["forward"] == matrix).all()


@pytest.mark.parametrize("partition", ["hash", "range"])
def test_training_matches_one_device(folder, partition):
    ours, alone = seen(folder, partition, 6), seen(folder, "alone", 6)
    assert np.abs(alone["rows"] - seen(folder, "alone", 3)["forward"]).max() > 0.1
    for name in "rows", "dense":
        np.testing.assert_allclose(ours[name], alone[name], atol=1e-5)


def test_the_partition_changes_no_bit(folder):
    assert (seen(folder, "hash", 6)["rows"] == seen(folder, "range", 6)["rows"]).all()


@pytest.mark.parametrize("partition", ["hash", "range"])
def test_a_checkpoint_comes_back_on_every_worker(folder, partition):
    for rank in range(WORKERS):
        reopened = seen(folder, partition, 6, rank)
        assert reopened["resumed"] == 3
        assert (reopened["forward"] == seen(folder, partition, 3)["rows"]).all()


def test_each_worker_stores_only_its_own_range(folder):
    for rank in range(WORKERS):
        with Store(folder / "range" / f"shard-{rank}", readonly=True) as shard:
            ids = np.concatenate([ids for ids, _ in shard.table("items").scan()])
        assert sorted(ids) == list(range(1000 * rank, 1000 * (rank + 1)))
