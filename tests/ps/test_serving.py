import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest
from support.pieces import BREAKAGES, eventually, manifest, new_store, train
from support.serving import IDS, Trainer, is_healthy

from embervault import ps
from embervault.ps import ClusterError, UnreachableError
from embervault.ps.security import Security
from embervault.ps.serving import (
    ModelNotFoundError,
    Replica,
    VersionGoneError,
    connect_replicas,
    follower,
    rows,
)
from embervault.storage import StorageError, StoreLockedError
from embervault.storage.pieces import backup, parts, publish


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(follower, "POLL_SECONDS", 0.005)
    monkeypatch.setattr(follower, "_LOOK_SECONDS", 0.05)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def trainer(tmp_path, stack):
    return stack.enter_context(closing(Trainer(tmp_path)))


@pytest.fixture
def serve(stack):
    return lambda *arguments, **options: stack.enter_context(Replica(*arguments, **options))


@pytest.fixture
def client(stack):
    def client(replicas, *arguments, **options):
        addresses = [replica.address for replica in replicas]
        return stack.enter_context(connect_replicas(addresses, *arguments, **options))

    return client


def status(replica):
    return replica.copies[0]


def reaches(replica, version):
    eventually(lambda: status(replica)["version"] == version)


def mirror(source, target, last):
    """Copy pieces up to number `last`, as a lagging copy of the destination would have them."""
    for number in range(1, last + 1):
        if not manifest(target, number).exists():
            folder = next(source.glob(f"{number:06}-*"))
            shutil.copytree(folder, target / folder.name)
            os.link(manifest(source, number), manifest(target, number))


@pytest.mark.parametrize("shards", [1, 3])
def test_replicas_answer_as_the_store_does(trainer, serve, client, shards):
    trainer.publish()
    replicas = [serve(trainer.url, shard=(shard, shards)) for shard in range(shards)]
    model = client(replicas[::-1])
    assert (model.id, sorted(model.tables)) == (trainer.store.id, ["items", "users"])
    assert trainer.check(model) == 2
    ours, theirs = model.table("items"), trainer.store.table("items")
    grid = np.resize(IDS[::-1], (20, 2, 9))
    assert np.array_equal(ours.pull(grid), theirs.pull(grid))
    assert np.array_equal(ours.contains(grid), theirs.contains(grid))
    assert ours.pull([]).shape == (0, 4)
    assert ours.pull(5).shape == (4,)
    bags = IDS[:9], [0, 0, 4, 9], "mean"
    assert np.array_equal(ours.pull_pooled(*bags), theirs.pull_pooled(*bags))
    assert sum(status(replica)["rows"]["items"] for replica in replicas) == len(theirs)
    with pytest.raises(ValueError, match="no table 'itmes'"):
        model.table("itmes")
    with pytest.raises(TypeError):
        ours.pull([1.0])


def test_no_answer_mixes_versions_across_tables_or_shards(trainer, serve, client):
    model = client([serve(trainer.url, shard=(shard, 2)) for shard in (0, 1, 0, 1)])
    done, seen = threading.Event(), set()

    def look_up():
        while not done.is_set():
            seen.add(trainer.check(model))

    with ThreadPoolExecutor(2) as pool:
        lookups = [pool.submit(look_up) for _ in range(2)]
        try:
            for number in range(2, 26):
                trainer.publish(base=number % 8 == 0)
                if number % 3 == 1:
                    eventually(lambda n=number: n in seen or any(f.done() for f in lookups))
        finally:
            done.set()
        for lookup in lookups:
            lookup.result()
    assert len(seen) >= 8


def test_a_shard_that_lags_holds_the_others_back(trainer, serve, client, tmp_path):
    mirror(trainer.url, tmp_path / "late", 1)
    quick, late = serve(trainer.url, shard=(0, 2)), serve(tmp_path / "late", shard=(1, 2))
    model = client([quick, late])
    for number in range(2, 7):
        trainer.publish(base=number == 5)
        reaches(quick, number)
    for number in 1, 3, 4, 6:
        mirror(trainer.url, tmp_path / "late", number)
        reaches(late, number)
        assert trainer.check(model) == number


def test_a_snapshot_keeps_its_version_until_that_is_gone(trainer, serve, client, monkeypatch):
    monkeypatch.setattr(rows, "VERSIONS_MAX", 3)
    replica = serve(trainer.url)
    snapshot = client([replica]).snapshot()
    had_rows = trainer.store.table("items").contains(IDS)
    for _ in range(2):
        reaches(replica, trainer.publish().number)
        assert trainer.check(snapshot) == 1
        assert np.array_equal(snapshot.table("items").contains(IDS), had_rows)
    trainer.publish()
    with pytest.raises(VersionGoneError):
        eventually(lambda: trainer.check(snapshot) != 1)


def test_a_snapshot_waits_for_a_replica_that_is_behind(trainer, serve, client, tmp_path):
    mirror(trainer.url, tmp_path / "late", 1)
    trainer.publish()
    quick, late = serve(trainer.url), serve(tmp_path / "late")
    model = client([quick, late])
    snapshot = eventually(lambda: (view := model.snapshot()).version.number == 2 and view)
    quick.close()
    threading.Timer(0.1, mirror, (trainer.url, tmp_path / "late", 2)).start()
    assert trainer.check(snapshot) == 2


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_bad_delta_is_refused_by_name(trainer, serve, client, tmp_path, stack, breakage):
    other = stack.enter_context(closing(Trainer(tmp_path / "other")))
    for _ in range(3):
        trainer.publish()
        other.publish()
    url, broken = tmp_path / "followed", tmp_path / "broken"
    mirror(trainer.url, url, 2)
    replica = serve(url)
    model = client([replica])
    shutil.copytree(trainer.url, broken)
    damage, words = BREAKAGES[breakage]
    damage(broken, 3, other.url)
    for path in sorted(broken.glob("00000[34]*")):  # folders, then their manifests
        path.rename(url / path.name)
    error = eventually(lambda: status(replica)["error"])
    assert words in error
    assert f" 3 ({url}/000003" in error
    assert trainer.check(model) == 2
    assert is_healthy(replica.address)

    newcomer = serve(url)
    eventually(lambda: status(newcomer)["error"])
    assert not is_healthy(newcomer.address)

    publish(trainer.store, url, base=True)
    trainer.published[5] = trainer.published[4]
    eventually(lambda: trainer.check(model) == 5 and status(replica)["error"] is None)
    eventually(lambda: is_healthy(newcomer.address))


def test_half_a_delta_is_never_seen(trainer, serve, client, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 1)
    url = tmp_path / "followed"
    mirror(trainer.url, url, 1)
    replica = serve(url)
    model = client([replica])
    piece = trainer.publish()
    shutil.rmtree(trainer.url / piece.folder / piece.parts[-1].folder)
    mirror(trainer.url, url, 2)
    assert "is missing" in eventually(lambda: status(replica)["error"])
    assert trainer.check(model) == 1

    # Another delta takes its number, and touches other rows.
    manifest(url, 2).unlink()
    trainer.store.revert(1)
    trainer.store.table("items").assign([1], np.ones((1, 4)))
    trainer.store.checkpoint().wait()
    trainer.published[2] = trainer.store.pull_many(trainer.wanted)
    assert publish(trainer.store, url).kind == "delta"
    eventually(lambda: trainer.check(model) == 2)


def test_a_failure_in_mid_switch_shows_nothing_and_heals(trainer, serve, client, monkeypatch):
    replica = serve(trainer.url)
    model = client([replica])
    apply, applied, mended = parts.Change.apply, [], threading.Event()

    def fail_after_one(change, table):
        if threading.current_thread().name == "embervault-follower" and not mended.is_set():
            if applied:
                raise StorageError("No space left on device")
            applied.append(change)
        apply(change, table)

    monkeypatch.setattr(parts.Change, "apply", fail_after_one)
    trainer.publish()
    assert "No space" in eventually(lambda: status(replica)["error"])
    assert trainer.check(model) == 1
    mended.set()
    eventually(lambda: trainer.check(model) == 2)


@pytest.mark.parametrize("lost", ["all", "the newest manifest"])
def test_a_replica_follows_a_destination_that_was_rewritten(trainer, serve, client, lost):
    trainer.publish()
    model = client([serve(trainer.url)])
    shutil.rmtree(trainer.url) if lost == "all" else manifest(trainer.url, 2).unlink()
    piece = trainer.publish()
    eventually(lambda: model.version.id == piece.id)
    trainer.published[piece.number] = trainer.published[3]
    trainer.check(model)


def test_a_new_base_may_bring_other_tables(trainer, serve, client):
    model = client([replica := serve(trainer.url)])
    trainer.store.drop("items")
    trainer.store.table("items", 7)
    reaches(replica, trainer.publish().number)
    assert trainer.check(model) == 2
    trainer.store.table("more", 2)
    reaches(replica, trainer.publish().number)
    assert trainer.check(model) == 3


def test_healthy_only_once_caught_up(trainer, serve, client, tmp_path, monkeypatch):
    for _ in range(3):
        trainer.publish()
    replica = serve(tmp_path / "later")
    assert "holds no" in eventually(lambda: status(replica)["error"])
    may_go_on, read = threading.Event(), follower.stored_changes

    def slowly(store, piece):
        assert piece.number < 4 or may_go_on.wait(30)
        return read(store, piece)

    monkeypatch.setattr(follower, "stored_changes", slowly)
    trainer.url.rename(tmp_path / "later")
    reaches(replica, 3)
    assert not is_healthy(replica.address)
    with pytest.raises(UnreachableError, match="loading"):
        client([replica], timeout=0.1)
    may_go_on.set()
    eventually(lambda: is_healthy(replica.address))
    assert trainer.check(client([replica])) == 4


def test_load_is_spread_and_stale_replicas_come_last(trainer, serve, client, tmp_path):
    mirror(trainer.url, tmp_path / "late", 1)
    trainer.publish()
    replicas = [serve(trainer.url), serve(tmp_path / "late")]
    eventually(lambda: all(is_healthy(replica.address) for replica in replicas))
    model = client(replicas)
    assert sorted(trainer.check(model) for _ in range(10)) == [1] * 5 + [2] * 5
    manifest(tmp_path / "late", 2).write_text("{")
    eventually(lambda: {trainer.check(model) for _ in range(4)} == {2})
    replicas[0].close()
    assert trainer.check(model) == 1


def test_one_server_holds_several_models(trainer, serve, client, tmp_path, stack):
    other = stack.enter_context(closing(Trainer(tmp_path / "other", model_id="ranker")))
    other.publish()
    replica = serve([trainer.url, other.url])
    assert trainer.check(client([replica], trainer.store.id)) == 1
    assert other.check(client([replica], "ranker")) == 2
    with pytest.raises(ValueError, match="several models"):
        client([replica])
    with pytest.raises(ModelNotFoundError, match=r"model not found: nosuch .*ranker"):
        client([replica], "nosuch")


def test_a_missing_shard_is_an_error_not_fresh_rows(trainer, serve, client):
    replica = serve(trainer.url, shard=(1, 2))
    eventually(lambda: is_healthy(replica.address))
    with pytest.raises(UnreachableError, match=r"shards found: 1/2 \(ready\)"):
        client([replica], timeout=0.2)


def test_wrong_uses_are_explained(trainer, serve, client, tmp_path):
    replica = serve(trainer.url, scratch=tmp_path / "scratch")
    with pytest.raises(StorageError, match="read-only replica"):
        ps.connect([replica.address], timeout=5)
    with pytest.raises(StoreLockedError):
        serve(trainer.url, scratch=tmp_path / "scratch")
    with pytest.raises(ValueError, match="shard must be from 0 to 1"):
        serve(trainer.url, shard=(2, 2))
    with pytest.raises(ValueError, match="needs TLS"):
        serve(trainer.url, host="0.0.0.0")
    backup(trainer.store, tmp_path / "backups")
    with pytest.raises(ModelNotFoundError, match="holds backups"):
        client([serve(tmp_path / "backups")], timeout=0.3)


def test_a_token_guards_the_rows(trainer, serve, client):
    replica = serve(trainer.url, security=Security("s" * 16))
    assert trainer.check(client([replica], token="s" * 16)) == 1
    with pytest.raises(ClusterError, match="token"):
        client([replica])


def test_a_model_larger_than_the_cache(serve, client, tmp_path):
    ids = np.arange(40_000)
    with new_store(tmp_path / "store") as store:
        train(store, ids, dim=64)
        publish(store, tmp_path / "model")
        replica = serve(tmp_path / "model", cache_bytes=2**20)
        model = client([replica])
        old, before = model.snapshot(), store.table("items").pull(ids)
        train(store, ids[::2], dim=64)
        reaches(replica, publish(store, tmp_path / "model").number)
        assert np.array_equal(model.table("items").pull(ids), store.table("items").pull(ids))
        assert np.array_equal(old.table("items").pull(ids), before)
