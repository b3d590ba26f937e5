import dataclasses
import shutil

import numpy as np
import pytest
from support.pieces import BREAKAGES, EDGE_IDS, manifest, new_store, train, whole_state

from embervault.storage import Adagrad, Adam, Lifecycle, Score, StorageError, Store
from embervault.storage.pieces import (
    PieceError,
    backup,
    list_pieces,
    parts,
    places,
    publish,
    restore,
)


@pytest.fixture
def store(tmp_path):
    with new_store(tmp_path / "store") as store:
        train(store, [*range(1, 500), *EDGE_IDS])
        yield store


@pytest.fixture
def url(tmp_path):
    return tmp_path / "backups"


@pytest.fixture
def restored(tmp_path, url):
    def restored(source=url, **options):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        restore(source, tmp_path / "out", **options)
        with Store(tmp_path / "out", readonly=True) as copy:
            return whole_state(copy)

    return restored


def test_an_incremental_backup_holds_only_what_changed(store, url, restored):
    assert backup(store, url).kind == "base"
    assert backup(store, url) is None
    store.table("items").delete([3, -1, 10**9])
    train(store, [1, 2, 600])
    piece = backup(store.path, url)
    assert (piece.kind, piece.rows, piece.deleted) == ("delta", 3, 2)
    assert restored() == whole_state(store)


def test_a_piece_is_an_ordinary_store(store, url):
    piece = backup(store, url)
    with Store(url / piece.folder / "rows-0", readonly=True) as part:
        assert whole_state(part)[3] == whole_state(store)[3]


def random_change(store, random):
    table = store.table(random.choice(sorted(store.tables)))
    ids = random.integers(-40, 40, 25)
    kind = random.choice(["push"] * 6 + ["delete"] * 3 + ["shrink", "clear", "recreate", "rate"])
    if kind == "push":
        table.push(ids, random.normal(size=(25, table.dim)))
    elif kind == "delete":
        table.delete(ids)
    elif kind == "shrink" and table.spec.lifecycle:
        table.shrink()
    elif kind == "clear":
        table.clear()
    elif kind == "recreate":
        name, spec = table.name, table.spec
        store.drop(name)
        store.open_table(name, spec).push(ids, np.ones((25, spec.dim)))
    elif kind == "rate":
        table.set_optimizer(type(table.spec.optimizer)(random.random()))


@pytest.mark.parametrize("seed", range(3))
def test_every_version_of_a_random_history_comes_back(tmp_path, url, restored, seed, monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", [2**30, 2**30, 1000][seed])
    random, expected = np.random.default_rng(seed), {}
    with new_store(tmp_path / "store") as store:
        store.table("plain", 3, optimizer=Adam(), dtype="bfloat16")
        lifecycle = Lifecycle(min_count=2, score=Score(threshold=0.25))
        store.table("deleted-0", 5, optimizer=Adagrad(), lifecycle=lifecycle)
        for day in range(12):
            for _ in range(5):
                random_change(store, random)
            store.set_day(day)
            store.end_step()
            store.checkpoint(attachments={f"a{day % 3}": random.bytes(9), "a0": None}).wait()
            if day == 7:
                store.revert(store.version - 1)
            expected[backup(store, url).version] = whole_state(store)
    assert [piece.kind for piece in list_pieces(url)] == ["base"] + ["delta"] * 11
    for version in list(expected)[seed :: 3 if seed == 2 else 1]:
        assert restored(version=version) == expected[version]


def test_training_goes_on_from_a_restore_with_the_same_bits(store, url, tmp_path):
    store.checkpoint("day-1").wait()
    backup(store, url)
    restore(url, tmp_path / "copy", version="day-1")
    with new_store(tmp_path / "copy") as copy:
        assert copy.versions()[-1].name == "day-1"
        for each in store, copy:
            train(each, range(400, 700))
        assert whole_state(copy) == whole_state(store)
        with pytest.raises(ValueError, match=f"belongs to model {store.id}"):
            backup(copy, url)
        assert backup(copy, url, model_id=store.id).kind == "base"


def test_lost_history_gives_a_full_backup_that_misses_no_deletion(store, url, restored):
    backup(store, url)
    store.table("items").delete([7])
    for _ in range(4):
        train(store, [1])
    piece = backup(store, url)
    assert (piece.kind, piece.reason) == ("base", "the store no longer keeps version 1")
    assert restored() == whole_state(store)


def test_a_copied_folder_that_went_its_own_way_gets_a_full_backup(store, url, restored, tmp_path):
    shutil.copytree(store.path, tmp_path / "twin")
    train(store, [1])
    backup(store, url)
    with new_store(tmp_path / "twin") as twin:
        train(twin, [2])
        train(twin, [3])
        assert backup(twin, url).kind == "base"
        assert restored() == whole_state(twin)


@pytest.mark.parametrize(
    "change",
    [
        lambda store: store.table("more", 2),
        lambda store: store.drop("items"),
        lambda store: store.table("items").set_optimizer(Adam()),
    ],
)
def test_other_tables_give_a_full_backup(store, url, restored, change):
    backup(store, url)
    change(store)
    store.checkpoint().wait()
    assert backup(store, url).reason == "the tables changed"
    assert restored() == whole_state(store)


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_broken_piece_is_named_and_harms_no_other(store, url, restored, tmp_path, breakage):
    with new_store(tmp_path / "other") as other:
        for number in range(1, 5):
            for each, place in (store, url), (other, tmp_path / "foreign"):
                train(each, range(number, 400))
                backup(each, place)
            if number == 2:
                good = store.version, whole_state(store)
    damage, words = BREAKAGES[breakage]
    damage(url, 3, tmp_path / "foreign")
    with pytest.raises(PieceError, match=rf"[34] \(.*{words}.*earlier backup is version {good[0]}"):
        restored()
    assert sorted(p.name for p in tmp_path.iterdir()) == ["backups", "foreign", "other", "store"]
    assert restored(version=good[0]) == good[1]
    # Only reading every row would find damage that leaves the sizes as they were.
    assert backup(store, url, full=breakage in ("zeroed", "foreign files")).kind == "base"
    assert restored() == whole_state(store)


@pytest.mark.parametrize("stride", [193, pytest.param(1, marks=pytest.mark.soak)])
def test_no_flipped_bit_is_restored_as_data(store, url, restored, stride):
    backup(store, url)
    store.table("items").delete([3, 4])
    train(store, range(10, 30))
    store.checkpoint(attachments={"dense": b"weights"}).wait()
    folder, expected, refused = url / backup(store, url).folder, whole_state(store), 0
    for path in manifest(url, 2), *folder.glob("*/*"):
        data = path.read_bytes()
        for at in range(0, len(data.rstrip(b"\0")), stride):
            path.write_bytes(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
            try:
                assert restored() == expected  # The bit was padding, or had a spare copy.
            except PieceError:
                refused += 1
        path.write_bytes(data)
    assert refused >= 1000 // stride


@pytest.mark.parametrize("step", ["building", "create"])
def test_a_backup_that_fails_leaves_the_last_one_whole(store, url, restored, monkeypatch, step):
    backup(store, url)
    good = whole_state(store)
    train(store, range(50))

    def full_disk(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(places.LocalPlace, step, full_disk)
        with pytest.raises(OSError, match="No space"):
            backup(store, url, keep=1, full=True)
    assert restored() == good
    assert backup(store, url).kind == "delta"
    assert restored() == whole_state(store)
    assert len([*url.iterdir()]) == 4


def test_of_two_racing_backups_one_wins(store, url, restored):
    backup(store, url)
    train(store, [1])
    rivals = []

    def rival(_):
        rivals.append(backup(store, url))

    with pytest.raises(StorageError):
        backup(store, url, progress=rival)
    assert list_pieces(url)[-1] == rivals[0]
    assert restored() == whole_state(store)


def test_keep_deletes_whole_old_chains_and_nothing_else(store, url, restored):
    url.mkdir()
    (url / "notes.txt").write_text("mine")
    for number in range(6):
        train(store, [number])
        backup(store, url, full=number % 2 == 0, keep=2)
    assert [piece.number for piece in list_pieces(url)] == [3, 4, 5, 6]
    assert len([*url.iterdir()]) == 9
    assert restored() == whole_state(store)


def test_bad_requests_are_explained(store, url, tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no backup"):
        restore(url, tmp_path / "out")
    with new_store(tmp_path / "empty") as empty, pytest.raises(ValueError, match="no checkpoint"):
        backup(empty, url)
    backup(store, url)
    with pytest.raises(ValueError, match="no version 9; its newest: 1"):
        restore(url, tmp_path / "out", version=9)
    with pytest.raises(FileExistsError):
        restore(url, store.path)
    with pytest.raises(ValueError, match="is a store, not a folder of backups"):
        backup(store, store.path)
    with pytest.raises(ValueError, match="holds backups"):
        publish(store, url)


def test_a_manifest_cannot_name_files_outside_its_piece(store, url, restored):
    piece = backup(store, url)
    part = piece.parts[0]._replace(files={"../../escape": 1})
    manifest(url, 1).write_bytes(dataclasses.replace(piece, parts=(part,)).encode())
    with pytest.raises(PieceError, match="not a plain file name"):
        restored()
