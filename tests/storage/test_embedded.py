"""Folders, locks, forks and readers."""

import os

import numpy as np
import pytest
from support.system import needs

from embervault.storage import SGD, StorageError, Store, StoreLockedError


def test_a_second_writer_is_refused_until_the_first_closes(tmp_path):
    with Store(tmp_path) as first:
        with pytest.raises(StoreLockedError, match="readonly=True"):
            Store(tmp_path)
        Store(tmp_path, readonly=True).close()
        with pytest.raises(StoreLockedError):
            Store(tmp_path)
        first.table("t", 1).assign([1], [[5]])
    with Store(tmp_path) as second:
        assert second.table("t").pull(1) == 5


@pytest.mark.parametrize("name", ["notes.txt", "HEAD"])
def test_a_folder_that_holds_something_else_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("ref: refs/heads/main")
    with pytest.raises(StorageError, match=f"not a store.*{name}"):
        Store(tmp_path)
    with pytest.raises(StorageError, match="cannot use"):
        Store(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_reader_creates_nothing(tmp_path):
    with pytest.raises(StorageError, match="no store"):
        Store(tmp_path / "typo", readonly=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "option",
    [
        {"keep": 0},
        {"window": -1},
        {"cache_bytes": -1},
        {"threads": 0},
        {"backend": "disk"},
        {"checkpoint_seconds": 0},
        {"checkpoint_steps": 0},
        {"version": 1},
    ],
)
def test_a_bad_option_is_named_and_creates_nothing(tmp_path, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Store(tmp_path / "new", **option)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("backend", ["mmap", "pmem", "lmdb"])
def test_a_store_reopens_with_its_own_backend(tmp_path, backend):
    with Store(tmp_path / "a" / "b", backend=backend) as store:
        store.table("t", 1).assign([1], [[5]])
    with Store(tmp_path / "a" / "b") as store:
        stats = store.stats()
        assert (stats.backend, stats.emulated) == (backend, backend == "pmem")
        assert store.table("t").pull(1) == 5


def test_mmap_opens_a_store_from_persistent_memory_but_not_one_in_lmdb(tmp_path):
    needs("libpmem2")
    for backend in ("pmem", "lmdb"):
        with Store(tmp_path / backend, backend=backend) as store:
            store.table("t", 1).assign([1], [[5]])
    with Store(tmp_path / "pmem", backend="mmap") as store:
        assert store.table("t").pull(1) == 5
    with pytest.raises(ValueError, match="lmdb backend"):
        Store(tmp_path / "lmdb", backend="mmap")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_and_holds_no_lock(tmp_path):
    store = Store(tmp_path)
    table = store.table("t", 4, optimizer=SGD())
    table.push(np.arange(50_000), np.ones((50_000, 4)))
    store.checkpoint().wait()
    from_child, to_parent = os.pipe()
    from_parent, to_child = os.pipe()
    if (child := os.fork()) == 0:
        try:
            for call in (lambda: table.pull([1]), lambda: table.delete([1]), store.checkpoint):
                with pytest.raises(StorageError, match="forked"):
                    call()
            store.close()
            with Store(tmp_path, readonly=True) as reader:
                assert len(reader.table("t").pull(np.arange(50_000))) == 50_000
            os.write(to_parent, b"ok")
            os.read(from_parent, 1)
        finally:
            os._exit(0)
    os.close(to_parent)
    assert os.read(from_child, 2) == b"ok"
    with pytest.raises(StoreLockedError):
        Store(tmp_path)
    store.close()
    with Store(tmp_path) as again:
        assert len(again.table("t")) == 50_000
    os.write(to_child, b"x")
    assert os.waitpid(child, 0)[1] == 0


def test_a_reader_evaluates_without_an_optimizer_and_cannot_write(tmp_path):
    with Store(tmp_path) as store:
        store.table("t", 2, optimizer=SGD(1.0)).push([1], [[1, 1]])
        expected = store.table("t").pull([1, 2])
    with Store(tmp_path, readonly=True) as store:
        table = store.table("t", 2)
        assert np.array_equal(table.pull([1, 2]), expected)
        writes = [table.clear, store.end_step, store.checkpoint, store.compact]
        for write in [*writes, lambda: table.push([1], [[1, 1]]), lambda: store.table("u", 1)]:
            with pytest.raises(StorageError, match="read-only"):
                write()
    with pytest.raises(ValueError, match="does not keep version 9; it keeps 1"):
        Store(tmp_path, readonly=True, version=9)


def test_a_scan_is_a_snapshot(tmp_path):
    with Store(tmp_path, cache_bytes=1 << 20) as store:
        table, ids = store.table("t", 256), np.arange(20_000)
        table.assign(ids, np.ones((len(ids), 256)))
        seen = []
        for batch, rows in table.scan():
            assert (rows == 1).all()
            seen += batch.tolist()
            table.assign(ids + len(seen), np.zeros((len(ids), 256)))
        assert sorted(seen) == ids.tolist()
