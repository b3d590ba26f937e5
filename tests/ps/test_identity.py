"""A shard knows its cluster and its place, through servers and as a folder."""

import numpy as np
import pytest
from support.cluster import addresses_of, connected_store, local_cluster, running_servers
from support.cluster_worker import contents, train

from embervault.ps import ClusterError, RolledBackError, connect
from embervault.ps.cuts import new_stamps
from embervault.ps.folders import open_shards
from embervault.ps.local import open_cluster
from embervault.ps.partition import Partition
from embervault.storage import StorageError, Store, StoreLockedError
from embervault.storage.copying import copy_table


def test_wrong_lists_are_refused_and_disturb_nobody(tmp_path):
    with running_servers(tmp_path, 5) as (a, b, other_a, other_b, empty):
        connect([other_a, other_b]).close()
        with connect([a, b]) as store:
            store.table("t", 1).assign(np.arange(9), np.ones((9, 1)))
            for listed, message in [
                ([b, a], "is shard 1 of 2, but was given as shard 0 of 2"),
                ([a], "is shard 0 of 2, but was given as shard 0 of 1"),
                ([a, b, empty], "given as shard 0 of 3"),
                ([a, empty], f"{empty} is empty"),
                ([empty, b], f"{empty} is empty"),
                ([a, other_b], "belongs to cluster"),
                ([empty, empty.replace("127.0.0.1", "localhost")], "the same store"),
            ]:
                for readonly in (False, True):
                    with pytest.raises(ClusterError, match=message):
                        connect(listed, readonly=readonly)
            with pytest.raises(ClusterError, match="partition='hash', not 'range'"):
                connect([a, b], partition="range")
            assert store.table("t").pull(np.arange(9)).sum() == 9


def test_a_server_that_comes_back_empty_is_refused(tmp_path):
    with local_cluster(tmp_path, 2) as servers:
        store = connect(addresses_of(servers))
        train(store, 2)
        store.checkpoint().wait()
        servers[1].folder = tmp_path / "new disk"
        servers[1].restart()
        with pytest.raises(RolledBackError):
            store.table("items").pull(np.arange(9))
        with pytest.raises(ClusterError, match="is empty"):
            store.recover()
        store.close(failed=True)


@pytest.mark.parametrize(
    ("addresses", "options", "message"),
    [
        ([], {}, "1 to 4096 servers"),
        (["localhost"], {}, "HOST:PORT"),
        (["unix:/run/socket"], {}, "HOST:PORT"),
        ("localhost:70000", {}, "HOST:PORT"),
        ("localhost:1, localhost:1", {}, "twice"),
        ("localhost:1", {"rank": 2, "world_size": 2}, "rank"),
        ("localhost:1", {"mode": "eventual"}, "mode"),
        ("localhost:1", {"partition": "modulo"}, "partition"),
        ("localhost:1", {"timeout": 0}, "timeout"),
        ("localhost:1", {"checkpoint_steps": 0}, "checkpoint_steps"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_sent(addresses, options, message):
    with pytest.raises(ValueError, match=message):
        connect(addresses, **options)


def test_an_embedded_store_is_served_whole_or_not_at_all(tmp_path):
    with Store(tmp_path / "shard-0") as store:
        train(store, 3)
        before = contents(store)
    with running_servers(tmp_path, 2) as addresses:
        with pytest.raises(ClusterError, match="whole store"):
            connect(addresses)
        with connect(addresses[:1]) as store:
            assert contents(store) == before
            train(store, 4)
        with connect(addresses[:1]) as store:
            assert [(kept.version, kept.step) for kept in store.versions()] == [(1, 3), (2, 4)]


def test_connecting_and_closing_writes_nothing(tmp_path):
    with connected_store(tmp_path, 2) as store:
        store.table("t", 1)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with connected_store(tmp_path, 2) as store:
        store.table("t", 1).pull([1])
    assert files == {path: path.read_bytes() for path in files}


def test_folders_open_as_one_store_in_any_order_beside_their_servers(tmp_path):
    with connected_store(tmp_path, 3) as store:
        train(store, 3)
        store.checkpoint("third").wait()
        third, attachments = contents(store), dict(store.attachments)
        train(store, 5)
        store.checkpoint().wait()
        folders = sorted(tmp_path.iterdir(), reverse=True)
        with open_cluster(folders, readonly=True, version="third") as offline:
            assert (contents(offline), dict(offline.attachments)) == (third, attachments)
            assert (offline.id, offline.version) == (store.id, 1)
            with pytest.raises(StorageError, match="read-only"):
                offline.drop("users")
        with open_shards(folders) as shards:
            assert [shard.step for shard in shards.stores] == [5, 5, 5]
        with pytest.raises(ClusterError, match="list every shard"):
            open_shards(folders[1:])
        with pytest.raises(StoreLockedError):
            open_cluster(folders)


def test_three_shards_become_two_then_five_then_one(tmp_path):
    with connected_store(tmp_path / "3", 3) as store:
        train(store, 5)
        expected = contents(store)
    for old, new in [(3, 2), (2, 5), (5, 1)]:
        folders = [tmp_path / str(new) / f"shard-{n}" for n in range(new)]
        with (
            open_cluster(list((tmp_path / str(old)).iterdir()), readonly=True) as source,
            open_cluster(folders) as target,
        ):
            for table in source.tables.values():
                copy_table(table, target)
            target.set_step(source.step)
            target.checkpoint().wait()
        with connected_store(tmp_path / str(new), new) as store:
            assert contents(store) == expected


def test_folders_stamped_offline_are_served(tmp_path):
    ids, stores = np.arange(10), [Store(tmp_path / f"shard-{n}") for n in range(2)]
    stamps = new_stamps([store.id for store in stores], "range", cut=1)
    for store, stamp, own in zip(stores, stamps, Partition("range", 2).split(ids, 10), strict=True):
        with store:
            store.table("t", 1, vocabulary_size=10).assign(own, own[:, None])
            store.checkpoint(attachments=stamp.attachment()).wait()
    with connected_store(tmp_path, 2, partition="range") as store:
        assert store.table("t").pull(ids).ravel().tolist() == ids.tolist()


def test_one_kept_version_is_too_few(tmp_path):
    with pytest.raises(ValueError, match="keep must be from 2"):
        open_cluster([tmp_path], keep=1)
