"""`reshard`, the maintenance commands, and shard folders as one store."""

import numpy as np
import pytest
from support.cluster import running_servers
from support.command import run
from support.sample_stores import (
    IDS,
    contents,
    contents_at,
    fingerprint,
    gradients,
    train,
    trained_store,
    weights_at,
)
from support.system import needs

from embervault.ps import connect
from embervault.ps.local import open_cluster
from embervault.storage import SGD, Lifecycle, Store
from embervault.tools import inspect_store, reshard_store


@pytest.fixture(params=["store", "cluster"])
def either(request, tmp_path):
    if request.param == "store":
        return trained_store(tmp_path / "run")
    with open_cluster([tmp_path / "run" / f"shard-{i}" for i in range(3)]) as cluster:
        train(cluster)
    return tmp_path / "run"


def joined(location, out, version=None):
    reshard_store(location, out, 1, version=version, force=True)
    return contents_at(out)


def test_3_shards_become_2_then_5_then_1(tmp_path):
    needs("libpmem2")
    source = trained_store(tmp_path / "0")
    expected = contents_at(source)
    route = [(3, "hash", "mmap"), (2, "range", "lmdb"), (5, "hash", "pmem"), (1, "hash", "lmdb")]
    for shards, partition, backend in route:
        out = tmp_path / str(shards)
        options = "--shards", shards, "--partition", partition, "--backend", backend
        copy = run("reshard", source, out, *options, "--json").json
        assert (len(copy["folders"]), copy["rows"]) == (shards, {"items": 296, "users": 40})
        assert (inspect_store(out).shards, inspect_store(out).backend) == (shards, backend)
        source = out
    assert contents_at(source) == expected


def test_ranges_are_contiguous(tmp_path):
    with Store(tmp_path / "s") as store:
        store.table("t", initializer=gradients(range(10), 2))
    reshard_store(tmp_path / "s", tmp_path / "out", 2, partition="range")
    held = [sorted(weights_at(tmp_path / "out" / f"shard-{i}", "t")) for i in range(2)]
    assert held == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]


def test_servers_train_on_from_resharded_folders_with_the_same_bits(tmp_path):
    reshard_store(trained_store(tmp_path / "s"), tmp_path / "out", 2)
    with (
        running_servers(tmp_path / "out", 2) as addresses,
        connect(addresses) as cluster,
        Store(tmp_path / "s") as store,
    ):
        for each in cluster, store:
            each.table("users").push(IDS, gradients(IDS, 3, 8))
        assert contents(cluster) == contents(store)


def test_a_cluster_answers_as_one_store_does(either, tmp_path):
    plain = trained_store(tmp_path / "plain")
    for command, *rest in (
        ["get", "users", *IDS[28:32], -1, "--history"],
        ["get", "items", IDS[105], "--version", "start"],
        ["diff", "start", 2, "--ids", "--table", "users", "--top", 0],
    ):
        ours, theirs = (run(command, where, *rest).out for where in (either, plain))
        assert ours == theirs != ""
    assert inspect_store(either).tables == inspect_store(plain).tables
    assert run("verify", either, "--json").json["whole_versions"] == [1, 2]
    assert run("report", either, tmp_path / "r.html").code == 0
    assert run("export", either, "items", tmp_path / "i.npz", "--version", 1).code == 0
    arrays = np.load(tmp_path / "i.npz")
    found = dict(zip(arrays["ids"].tolist(), arrays["rows"].tolist(), strict=True))
    assert found == weights_at(plain, "items", 1)


def test_shard_folders_in_any_order_but_all_of_them(tmp_path):
    folders = reshard_store(trained_store(tmp_path / "s"), tmp_path / "out", 3).folders
    assert run("get", *folders[::-1], "items", 0, "--json").json["rows"][0]["stored"]
    assert run("export", *folders[::-1], "items", tmp_path / "a.npz", "--json").json["rows"] == 296
    assert "1 of 3" in run("inspect", folders[1]).out
    for some in folders[:1], folders[:2]:
        for command, *rest in ["export", "items", tmp_path / "b.npz"], ["revert", 1], ["compact"]:
            refused = run(command, *some, *rest)
            assert refused.code != 0
            assert "of 3" in refused.err


def test_import_goes_to_the_owners(either, tmp_path):
    (tmp_path / "w.txt").write_text("".join(f"w{i} {i} 1\n" for i in range(50)))
    assert run("import", either, "words", tmp_path / "w.txt", "--json").json["version"] == 3
    (tmp_path / "w.txt").write_text("".join(f"w{i % 60} -1 1\n" for i in range(61)))
    assert run("import", either, "words", tmp_path / "w.txt").code == 2
    rows = run("get", either, "words", "--words", *(f"w{i}" for i in range(50)), "--json").json[
        "rows"
    ]
    assert [(r["word"], r["weights"][0]) for r in rows] == [(f"w{i}", i) for i in range(50)]


def test_revert_writes_a_new_version(either, tmp_path):
    assert run("revert", either, "start", "--json").json == {"version": 3, "step": 1}
    assert joined(either, tmp_path / "a") == joined(either, tmp_path / "b", 1)
    assert joined(either, tmp_path / "a") != joined(either, tmp_path / "b", 2)
    assert run("revert", either, 9).code == 2


def test_name_and_release(either):
    def names():
        return {v.version: v.name for v in inspect_store(either).versions}

    assert run("name", either, "good").code == run("release", either, "start").code == 0
    assert names() == {1: None, 2: "good"}
    for arguments in ["name", "7"], ["name", "good", "--version", 1], ["release", 1]:
        assert run(arguments[0], either, *arguments[1:]).code == 2
    assert names() == {1: None, 2: "good"}


def test_shrink(either, tmp_path):
    found = run("shrink", either, "--day", 32, "--json").json
    assert found == {"version": 3, "deleted": {"users": 30}, "rows": {"users": 10}}
    _, day, attachments, tables = joined(either, tmp_path / "a")
    assert (day, attachments) == (32, {"dense": b"weights"})
    assert set(tables["users"][2]) == set(IDS[30:40].tolist())
    assert "no life cycle" in run("shrink", either, "--table", "items").err


def test_a_row_cap_applies_across_shards(tmp_path):
    with Store(tmp_path / "s") as store:
        table = store.table("t", 1, optimizer=SGD(), lifecycle=Lifecycle(max_rows=7))
        table.push(IDS, gradients(IDS, 1))
    reshard_store(tmp_path / "s", tmp_path / "three", 3)
    assert run("shrink", tmp_path / "s").out == run("shrink", tmp_path / "three").out
    assert joined(tmp_path / "three", tmp_path / "one") == contents_at(tmp_path / "s")


def test_maintenance_drops_no_version_unasked(tmp_path):
    ids = np.arange(20_000)
    with Store(tmp_path, keep=6) as store:
        for seed in range(6):
            store.table("t", 16).assign(ids, gradients(ids, 16, seed))
            store.checkpoint().wait()
    before = contents_at(tmp_path)
    for command in ["name", "x"], ["release", "x"], ["compact"]:
        assert run(command[0], tmp_path, *command[1:]).code == 0
    assert len(inspect_store(tmp_path).versions) == 6
    assert run("compact", tmp_path, "--keep", 2, "--json").json["dropped_versions"] == [1, 2, 3, 4]
    result = run("compact", tmp_path, "--keep", 1, "--json").json
    assert inspect_store(tmp_path).disk_bytes < 1.3 * ids.size * (8 + 64)
    assert result["bytes_after"] < result["bytes_before"]
    assert contents_at(tmp_path) == before


def test_reshard_replaces_only_idle_stores_and_only_when_forced(tmp_path):
    source, other = trained_store(tmp_path / "s"), trained_store(tmp_path / "other")
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers" / "thesis.tex").write_text("mine")
    before = fingerprint(tmp_path)
    assert "--force" in run("reshard", source, other, "--shards", 2).err
    for out in source, source / "inner", tmp_path, tmp_path / "papers":
        assert run("reshard", source, out, "--shards", 2, "--force").code == 2
    assert run("reshard", source, tmp_path / "new", "--shards", 2, "--backend", "tape").code == 2
    assert fingerprint(tmp_path) == before
    with Store(other):
        assert run("reshard", source, other, "--shards", 2, "--force").code == 3
    assert run("reshard", source, other, "--shards", 2, "--force").code == 0
    assert inspect_store(other).shards == 2
