import subprocess
import sys

import numpy as np
import pytest

from embervault.ps.partition import Partition

EDGES = np.array([0, -1, -2, -(2**63), 2**63 - 1, 2**53 + 1])


def owner_as_documented(key, shards):
    x = (key % 2**64) ^ 0x5348415244534C54
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return ((x ^ x >> 31) >> 32) * shards >> 32


@pytest.mark.parametrize("shards", [1, 2, 3, 7, 4096])
def test_hash_follows_its_formula(shards):
    ids = np.concatenate([EDGES, np.arange(100)])
    expected = [owner_as_documented(int(key), shards) for key in ids]
    assert Partition("hash", shards).owners(ids).tolist() == expected


@pytest.mark.parametrize("stride", [1, 3, 1024, 2**32])
def test_hash_spreads_regular_ids_evenly(stride):
    counts = np.bincount(Partition("hash", 6).owners(np.arange(60_000) * stride))
    assert np.abs(counts - 10_000).max() < 400


@pytest.mark.parametrize(("size", "shards"), [(10, 3), (9, 3), (2, 5), (1000, 7)])
def test_ranges_are_contiguous_and_even(size, shards):
    owners = Partition("range", shards).owners(np.arange(size), size)
    assert (np.diff(owners.astype(int)) >= 0).all()
    assert np.ptp(np.bincount(owners, minlength=shards)) <= 1


def test_ranges_of_the_largest_vocabulary():
    ids = np.array([0, 2**62 - 2, 2**62 - 1, 2**63 - 2])
    assert Partition("range", 2).owners(ids, 2**63 - 1).tolist() == [0, 0, 1, 1]


def test_range_hashes_a_table_without_a_vocabulary():
    assert (Partition("range", 3).owners(EDGES) == Partition("hash", 3).owners(EDGES)).all()


@pytest.mark.parametrize("count", [0, 1, 500])
def test_split_keeps_the_input_order(count):
    partition, ids = Partition("hash", 4), np.random.default_rng(0).integers(-9, 9, count)
    expected = [np.flatnonzero(partition.owners(ids) == shard).tolist() for shard in range(4)]
    assert [places.tolist() for places in partition.split(ids)] == expected


@pytest.mark.parametrize(("kind", "shards"), [("modulo", 2), ("hash", 0), ("hash", 4097)])
def test_bad_partitions_are_refused(kind, shards):
    with pytest.raises(ValueError, match=r"partition|shards"):
        Partition(kind, shards)


def test_offline_code_needs_no_grpc():
    code = (
        "import sys, embervault.ps.partition, embervault.ps.local; assert 'grpc' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
