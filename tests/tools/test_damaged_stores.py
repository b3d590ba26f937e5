"""`verify` and `repair`."""

import shutil

import numpy as np
import pytest
from support.command import run
from support.sample_stores import IDS, contents_at, fingerprint, trained_store, weights_at

from embervault.storage import Store
from embervault.tools import inspect_store, repair_store, reshard_store, verify_store

CHANGED, UNTOUCHED = int(IDS[160]), int(IDS[20])


def flip(folder, pattern):
    """Damage the one place in the log that holds these bytes, and return its file."""
    (path,) = [path for path in folder.rglob("*.log") if pattern in path.read_bytes()]
    data = bytearray(path.read_bytes())
    data[data.index(pattern)] ^= 1
    path.write_bytes(data)
    return path


def flip_row(folder, key, store=None):
    return flip(folder, np.float32(weights_at(store or folder, "items")[key]).tobytes())


@pytest.fixture
def store(tmp_path):
    return trained_store(tmp_path / "run")


@pytest.fixture
def cluster(store, tmp_path):
    """Version 1 is the store's version 1, and version 2 has its newest `items`."""
    reshard_store(store, tmp_path / "cluster", 3, version=1)
    run("export", store, "items", tmp_path / "items.npz", "--state", "--hottest", 999)
    changed = IDS[150:]
    np.save(tmp_path / "allow.npy", changed)
    run(
        "import",
        tmp_path / "cluster",
        "items",
        tmp_path / "items.npz",
        "--allow",
        tmp_path / "allow.npy",
    )
    return tmp_path / "cluster"


def test_a_whole_store(store, tmp_path):
    assert run("verify", store).out.endswith("all is well. Whole versions: 2, 1.\n")
    assert "Nothing was lost" in run("repair", store, tmp_path / "out").out
    assert contents_at(tmp_path / "out") == contents_at(store)


def test_verify_names_the_file_the_row_and_the_whole_versions(store):
    path = flip_row(store, CHANGED)
    outcome = run("verify", store, "--json")
    (damage,) = outcome.json["damage"]
    assert (outcome.code, outcome.json["whole_versions"]) == (1, [1])
    assert (damage["file"], damage["table"], damage["ids"]) == (str(path), "items", [CHANGED])
    assert f"rows of items: {CHANGED}" in run("verify", store).out
    assert run("verify", store, "--version", "start").code == 0


def test_damage_never_leaves_in_an_export_or_a_copy(store, tmp_path):
    path = flip_row(store, CHANGED)
    for command, *rest in (
        ["export", "items", tmp_path / "a.npz"],
        ["get", "items", CHANGED],
        ["diff", 1, 2],
        ["report", tmp_path / "a.html"],
        ["reshard", tmp_path / "two", "--shards", 2],
    ):
        refused = run(command, store, *rest)
        assert (refused.code, path.name in refused.err) == (1, True)
    assert list(tmp_path.iterdir()) == [store]


def test_absurd_values(store):
    with Store(store) as writer:
        writer.table("items").assign([2**53 + 1], np.full((1, 8), -3e9))
    outcome = run("verify", store, "--json")
    assert (outcome.code, outcome.json["odd_values"]) == (1, {"items": [2**53 + 1]})
    assert [verify_store(store, version).ok for version in (2, 3)] == [True, False]
    assert run("verify", store, "--value-max", 1e10).code == 0


def test_repair_writes_the_newest_whole_version(store, tmp_path):
    expected = contents_at(store, 1)
    flip_row(store, CHANGED)
    before = fingerprint(store)
    outcome = run("repair", store, tmp_path / "out")
    assert (outcome.code, "Lost versions: 2, up to step 2." in outcome.out) == (0, True)
    assert contents_at(tmp_path / "out") == expected
    assert fingerprint(store) == before
    assert run("repair", store, store, "--force").code == 2


@pytest.mark.parametrize(("key", "options"), [(CHANGED, ["--salvage"]), (UNTOUCHED, [])])
def test_salvage_loses_only_the_damaged_row(store, tmp_path, key, options):
    expected = contents_at(store)
    del expected[3]["items"][2][key]
    flip_row(store, key)
    result = run("repair", store, tmp_path / "out", *options, "--json").json
    assert (result["lost_rows"], result["lost_ids"]) == ({"items": 1}, {"items": [key]})
    assert (result["version"], result["whole"], result["may_be_stale"]) == (2, False, False)
    assert contents_at(tmp_path / "out") == expected
    assert verify_store(tmp_path / "out").ok


def test_a_damaged_attachment_is_listed(store, tmp_path):
    flip(store, b"weights")
    assert repair_store(store, tmp_path / "out").lost_attachments == ["dense"]
    assert weights_at(tmp_path / "out", "items") == weights_at(store, "items")


def test_a_lost_head(store, tmp_path):
    expected = contents_at(store)
    (store / "HEAD").unlink()
    assert run("inspect", store).code == run("verify", store).code == 1
    assert "Nothing was lost" in run("repair", store, tmp_path / "out").out
    assert contents_at(tmp_path / "out") == expected
    (store / "HEAD.spare").write_bytes(b"")
    assert run("verify", store).code == run("repair", store, tmp_path / "none").code == 1
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize("zeroed", [False, True])
def test_wherever_the_log_is_hit_repair_saves_no_wrong_row(store, tmp_path, zeroed):
    old, new = weights_at(store, "items", 1), weights_at(store, "items", 2)
    (path,) = store.glob("*.log")
    data = path.read_bytes()
    for start in range(0, len(data), 4096):
        path.write_bytes(data[:start] + (bytes(4096) + data[start + 4096 :] if zeroed else b""))
        if path.read_bytes() == data:
            continue
        assert run("verify", store).code == 1
        result = repair_store(store, tmp_path / "out", salvage=True, force=True)
        saved = weights_at(tmp_path / "out", "items")
        stale = {key: row for key, row in saved.items() if new.get(key) != row}
        assert stale.items() <= old.items() if result.may_be_stale else not stale
        assert result.may_be_stale or len(saved) + result.lost_rows.get("items", 0) == len(new)


def test_a_damaged_shard(store, cluster, tmp_path):
    path = flip_row(cluster, CHANGED, store)
    report = verify_store(cluster)
    assert ([d.file for d in report.damage], report.whole_versions) == ([str(path)], [1])
    assert repair_store(cluster, tmp_path / "out").lost_versions == [2]
    reshard_store(tmp_path / "out", tmp_path / "one", 1)
    assert contents_at(tmp_path / "one") == contents_at(store, 1)


def test_a_shard_repaired_alone_takes_its_place_again(store, cluster, tmp_path):
    shard = flip_row(cluster, CHANGED, store).parent
    repair_store(shard, tmp_path / "out", salvage=True)
    shutil.rmtree(shard)
    (tmp_path / "out").rename(shard)
    assert verify_store(cluster).ok
    assert inspect_store(cluster).tables["items"].rows == len(IDS) - 1


def test_a_shard_whose_stamp_is_damaged(cluster, tmp_path):
    flip(cluster / "shard-1", b'"cut": 2')
    assert not verify_store(cluster).ok
    result = repair_store(cluster, tmp_path / "out", salvage=True)
    assert (result.version, result.rows["items"]) == (2, len(IDS))


def test_a_missing_shard(cluster, tmp_path):
    lost = len(weights_at(cluster / "shard-1", "items"))
    shutil.rmtree(cluster / "shard-1")
    outcome = run("verify", cluster)
    assert (outcome.code, "holds shard 1" in outcome.out) == (1, True)
    result = repair_store(cluster, tmp_path / "out")
    assert (result.lost_shards, result.rows["items"]) == ([1], len(IDS) - lost)
    assert inspect_store(tmp_path / "out").shards == 3


def test_unrelated_stores_are_not_checked_as_one(store, cluster, tmp_path):
    other = trained_store(tmp_path / "other")
    for folders in [store, other], [cluster, store]:
        assert run("verify", *folders).code == 4


def test_a_shard_on_lmdb_that_has_lost_its_file(store, tmp_path):
    reshard_store(store, tmp_path / "cluster", 2, backend="lmdb")
    kept = weights_at(tmp_path / "cluster" / "shard-0", "items")
    (lost := tmp_path / "cluster" / "shard-1" / "data.mdb").unlink()
    report = verify_store(tmp_path / "cluster")
    assert (report.damage[0].file, report.whole_versions) == (str(lost), [])
    assert repair_store(tmp_path / "cluster", tmp_path / "out").rows["items"] == len(kept)
