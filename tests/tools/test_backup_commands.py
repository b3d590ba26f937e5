"""`backup`, `restore` and `publish` on the command line."""

import time

import numpy as np
import pytest
from support.command import run
from support.pieces import BREAKAGES, EDGE_IDS, new_store, train, weights, whole_state
from support.serving import running

from embervault.ps.folders import open_shards
from embervault.ps.local import open_cluster
from embervault.storage import Lifecycle, Store, hash_text
from embervault.storage.pieces import list_pieces, publish


@pytest.fixture
def store(tmp_path):
    with new_store(tmp_path / "store") as store:
        train(store, [*range(1, 200), *EDGE_IDS], lifecycle=Lifecycle())
        yield store


def read(path, how=whole_state):
    with Store(path, readonly=True) as store:
        return how(store)


def test_backup_beside_a_live_writer_and_restore(store, tmp_path):
    url, out = f"file://{tmp_path}/backups", tmp_path / "out"
    assert "Wrote full backup 1 (version 1, step 1: 205 rows" in run("backup", store.path, url).out
    assert run("backup", store.path, url, "--json").json == {"written": False}
    first = whole_state(store)
    store.table("items").delete([5])
    store.checkpoint("tidy").wait()
    written = run("backup", store.path, url, "--version", "tidy", "--json").json
    assert (written["kind"], written["rows"], written["deleted"]) == ("delta", 0, 1)
    listed = run("restore", url, "--list").out.splitlines()
    assert listed[2].split()[:4] == ["2", "incremental", "2", "tidy"]

    assert run("restore", url, out).code == 0
    assert read(out) == whole_state(store)
    assert "--force" in run("restore", url, out, "--version", 1).err
    assert run("restore", url, out, "--version", 1, "--force", "--json").json["version"] == 1
    assert read(out) == first
    assert run("restore", url, store.path, "--force").code == 3
    assert run("restore", url).code == run("restore", tmp_path / "none", tmp_path / "x").code == 2


def test_a_damaged_backup_replaces_nothing_and_a_damaged_store_is_replaced(store, tmp_path):
    url, out = tmp_path / "backups", tmp_path / "out"
    run("backup", store.path, url)
    run("restore", url, out)
    first = read(out)
    train(store, range(100))
    run("backup", store.path, url)
    BREAKAGES["zeroed"][0](url, 2, None)
    outcome = run("restore", url, out, "--force")
    assert (outcome.code, "delta 2" in outcome.err, read(out)) == (1, True, first)
    for path in out.iterdir():
        path.write_bytes(bytes(path.stat().st_size))
    assert run("restore", url, out, "--force", "--version", 1).code == 0
    assert read(out) == first


def test_killed_backups_never_harm_the_last_good_one(store, tmp_path):
    url = tmp_path / "backups"
    run("backup", store.path, url)
    states = {store.version: whole_state(store)}
    train(store, range(30_000))
    states[store.version] = whole_state(store)
    for attempt, seconds in enumerate([0, 0.005, 0.02]):
        before = set(url.iterdir())
        with running("backup", store.path, url, "--full", "--keep", 1) as process:
            while process.poll() is None and set(url.iterdir()) == before:
                time.sleep(0.001)
            time.sleep(seconds)
        version = run("restore", url, tmp_path / str(attempt), "--json").json["version"]
        assert read(tmp_path / str(attempt)) == states[version]


@pytest.mark.parametrize("partition", ["hash", "range"])
def test_a_cluster_is_backed_up_and_published_as_one_store(tmp_path, partition):
    folders = [tmp_path / "cluster" / f"shard-{i}" for i in range(3)]
    with open_cluster(folders, partition=partition) as cluster:
        for number in range(3):
            train(cluster, range(number, 90, 2), vocabulary_size=100, lifecycle=Lifecycle(2))
            cluster.table("items").delete([10 + number, 80])
            cluster.checkpoint(attachments={"dense": bytes([number])}).wait()
            for command in "backup", "publish":
                written = run(command, *folders[::-1], tmp_path / command, "--json").json
                assert (written["kind"] == "delta", written["model"]) == (number > 0, cluster.id)
        assert run("restore", tmp_path / "publish", tmp_path / "model").code == 0
        assert read(tmp_path / "model", weights) == weights(cluster)
        assert run("restore", tmp_path / "backup", tmp_path / "out").code == 0
        with open_cluster(sorted((tmp_path / "out").iterdir())) as copy:
            for each in cluster, copy:
                train(each, range(50))
            assert whole_state(copy) == whole_state(cluster)
    assert run("publish", folders[0], tmp_path / "part").code != 0
    with pytest.raises(ValueError, match="one shard"):
        publish(folders[0], tmp_path / "part")
    with open_shards(folders) as shards:
        assert publish(shards, tmp_path / "publish").kind == "delta"


def test_publish_with_filters_and_allow_lists(store, tmp_path):
    url = tmp_path / "model"
    train(store, hash_text(["cat", "dog"]), name="words")
    train(store, [7] * 20 + [8] * 20 + [2**53 + 1] * 20)
    (tmp_path / "ids.csv").write_bytes(b"\xef\xbb\xbfid\r\n7\r\n9\r\n\r\n9007199254740993\r\n")
    (tmp_path / "words.txt").write_text("cat\n")
    allow = "--allow", f"items={tmp_path}/ids.csv", "--allow", f"words={tmp_path}/words.txt"
    filters = "--min-score", 1.5, "--min-gain", 0.25, "--max-days-unseen", 16, "--float16"
    outcome = run("publish", store.path, url, *allow, *filters, "--model-id", "ranker")
    assert "Wrote base 1 of model ranker" in outcome.out, outcome.err
    run("restore", url, tmp_path / "out")
    published = read(tmp_path / "out", weights)
    assert sorted(published["items"]) == [7, 2**53 + 1]
    assert list(published["words"]) == hash_text(["cat"]).tolist()
    assert {np.dtype(spec.dtype).itemsize for spec in list_pieces(url)[0].tables.values()} == {2}

    options = "--allow", tmp_path / "ids.csv", "--table", "items", "--model-id", "ranker"
    assert "3 rows" in run("publish", store.path, url, *options).out
    assert "belongs to model ranker" in run("publish", store.path, url).err
    assert run("publish", store.path, tmp_path / "b", "--model-id", "a/b").code == 2
    assert run("publish", store.path, tmp_path / "b", "--watch", "--version", 1).code == 2
    assert run("publish", store.path, tmp_path / "b", "--hottest", 0.01, "--json").json["rows"] == 4


def test_every_road_gives_a_store_the_same_model_id(store, tmp_path):
    assert run("publish", store.path, tmp_path / "model", "--json").json["model"] == store.id
    assert publish(store, tmp_path / "model") is None
