"""What is special about keeping the log in LMDB."""

import os
import random
import shutil
import subprocess
import sys

import lmdb
import numpy as np
import pytest
from support import programs, steady_run

from embervault.ffi import file_map
from embervault.storage import SGD, Store, lmdb_device
from embervault.storage.lmdb_device import LmdbDevice

ROWS = np.arange(8000)


def train(store, steps):
    for _ in range(steps):
        steady_run.busy_step(store)
    steady_run.checkpoint(store).wait()


def rewrite_all_rows(store, times):
    """Returns the size of the file. One version takes 2 MB."""
    table = store.table("rows", 64, optimizer=SGD(1.0))
    for _ in range(times):
        table.push(ROWS, np.ones((len(ROWS), 64), np.float32))
        store.checkpoint().wait()
        store.compact()
    return (store.path / "data.mdb").stat().st_size


def test_every_byte_is_found_in_a_deep_tree_that_outgrows_its_maps(tmp_path, monkeypatch):
    monkeypatch.setattr(lmdb_device, "_FIRST_MAP_BYTES", 1 << 16)
    monkeypatch.setattr(file_map, "_WINDOW_BYTES", 1 << 20)
    monkeypatch.setattr(lmdb, "open", lambda *a, **k: lmdb.Environment(*a, **k, sync=False))
    chance, segments, views = random.Random(1), {}, []
    device = LmdbDevice(tmp_path, readonly=False)
    device.keep_only({})
    for _ in range(1500):
        appends = segments.setdefault(segment := chance.randrange(1, 30), [])
        data, offset = chance.randbytes(4096 * chance.randint(1, 3)), sum(map(len, appends))
        device.append(segment, offset, memoryview(data))
        appends.append(data)
        if segment % 3:
            views.append((device.view(segment, offset), data))
        elif chance.random() < 0.03:
            device.remove(segment)
            assert device.view(segment, 0) is None
            del segments[segment]
    assert all(view.tobytes() == data for view, data in views)
    for segment, appends in segments.items():
        end = 0
        for data in appends:
            skipped, end = chance.randrange(len(data)), end + len(data)
            assert device.view(segment, end - len(data) + skipped).tobytes() == data[skipped:]
        assert device.view(segment, end) is None
    device.close()
    with lmdb.Environment(str(tmp_path), readonly=True, lock=False) as plain, plain.begin() as read:
        assert plain.stat()["depth"] > 1
        stored = list(read.cursor().iternext(keys=False))
    assert stored == [data for segment in sorted(segments) for data in segments[segment]]


def test_commits_sync_their_pages_before_pointing_to_them(tmp_path):
    device = LmdbDevice(tmp_path, readonly=False)
    device.keep_only({})
    flags = device._environment.flags()
    device.close()
    assert flags["sync"] and not flags["writemap"]


@pytest.mark.parametrize("left", [None, b"", bytes(5000)])
def test_a_store_with_no_rows_opens_whatever_a_crash_left_of_the_file(tmp_path, left):
    with Store(tmp_path, backend="lmdb") as store:
        store.table("empty", 4)
    (tmp_path / "data.mdb").unlink()
    if left is not None:
        (tmp_path / "data.mdb").write_bytes(left)
    with Store(tmp_path, readonly=True) as reader:
        assert len(reader.table("empty")) == 0
        with Store(tmp_path) as store:
            store.table("empty").assign([7], [[1, 2, 3, 4]])
        reader.refresh()
        assert reader.table("empty").pull([7]).tolist() == [[1, 2, 3, 4]]


def test_readers_and_writers_come_and_go_in_one_process(tmp_path):
    with steady_run.open_writer(tmp_path, "lmdb", keep=1) as store:
        train(store, 3)
        first, second = Store(tmp_path, readonly=True), Store(tmp_path, readonly=True)
    second.close()
    with first, steady_run.open_writer(tmp_path, keep=1) as store:
        train(store, 60)
        steady_run.check(first)


def test_a_folder_is_deleted_and_made_again_under_open_stores(tmp_path):
    folder = tmp_path / "store"
    with steady_run.open_writer(folder, "lmdb") as old:
        train(old, 3)
        with Store(folder, readonly=True) as reader:
            shutil.rmtree(folder)
            with steady_run.open_writer(folder, "lmdb") as new:
                train(new, 6)
            assert steady_run.check_all_versions(folder) == 6
            steady_run.check(reader)


def test_the_file_levels_off_even_under_a_reader_that_never_moves(tmp_path):
    with Store(tmp_path, backend="lmdb", keep=1) as store:
        rewrite_all_rows(store, 1)
        with Store(tmp_path, readonly=True) as reader:
            expected = reader.table("rows").pull(ROWS)
            assert rewrite_all_rows(store, 40) < 16e6
            np.testing.assert_array_equal(reader.table("rows").pull(ROWS), expected)


def stored_bytes(folder):
    with lmdb.Environment(str(folder), readonly=True, lock=False) as plain:
        return plain.stat()["overflow_pages"] * plain.stat()["psize"]


def test_what_a_killed_reader_held_is_deleted(tmp_path):
    with Store(tmp_path, backend="lmdb", keep=1) as store:
        rewrite_all_rows(store, 1)
    with programs.start("steady_process", "hold", tmp_path) as reader:
        assert reader.stdout.readline() == "0\n"
        with Store(tmp_path, keep=1) as store:
            rewrite_all_rows(store, 2)
        assert stored_bytes(tmp_path) > 4e6
        with Store(tmp_path, keep=1) as store:
            reader.kill()
            reader.wait()
            store.checkpoint()
    assert stored_bytes(tmp_path) < 2.5e6


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_neither_unpins_its_parent_nor_is_locked_out(tmp_path):
    store = steady_run.open_writer(tmp_path, "lmdb", keep=1)
    train(store, 3)
    with Store(tmp_path, readonly=True) as reader:
        waiting, go = os.pipe()
        if (child := os.fork()) == 0:
            code = 1
            try:
                os.read(waiting, 1)
                reader.close()
                store.close()
                with steady_run.open_writer(tmp_path, keep=1) as own:
                    train(own, 60)
                code = 0
            finally:
                os._exit(code)
        store.close()
        os.write(go, b"!")
        assert os.waitpid(child, 0)[1] == 0
        steady_run.check(reader)
        assert reader.refresh() and reader.step == 63
    os.close(waiting)
    os.close(go)


def test_without_the_package_the_error_names_the_extra(tmp_path):
    program = (
        "import sys; sys.modules['lmdb'] = None\n"
        "from embervault.storage import Store; Store(sys.argv[1], backend='lmdb')"
    )
    ended = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True)
    assert b"pip install '.[lmdb]'" in ended.stderr
    assert not list(tmp_path.iterdir())
