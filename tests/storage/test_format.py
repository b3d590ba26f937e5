"""docs/format.md describes what is written, and stores of format 1 keep opening."""

import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from support import format_reader
from support.model import EDGE_IDS, contents, uniform_row

import embervault.storage as ev

# Written by `write_sample` when format 1 was new. Never write these again.
FORMAT_1 = Path(__file__).parent / "format-1"


def write_sample(folder, backend):
    """A little of everything that the format holds, a crash included."""
    options = {"backend": backend, "cache_bytes": 0, "autocommit": False}
    with ev.Store(folder, **options) as store:
        items = store.table("items", 3, optimizer=ev.SGD(1.0), initializer=ev.Zeros())
        items.push(EDGE_IDS, np.arange(18).reshape(6, 3))
        store.end_step()
        store.checkpoint("first", {"note": b"one"})
        life = ev.Lifecycle(min_count=2)
        counted = store.table("counted", 3, dtype="bfloat16", optimizer=ev.Adam(), lifecycle=life)
        counted.assign([1], [[1, 2, 3]])
        counted.push([2], np.ones((1, 3)))
        store.table("unseen", 2, dtype="float64", initializer=ev.RandomUniform(0, 1))
        items.delete([0])
        items.set_optimizer(ev.Adagrad(1.0, initial_accumulator_value=9, epsilon=0))
        store.end_step()
        store.checkpoint(attachments={"note": b"two" * 2000}).wait()
        items.assign([-1, 77], np.full((2, 3), 666))
        store.compact()  # its head names the two rows that the crash now loses
    with ev.Store(folder, **options) as store:
        store.table("items").push([-2], np.full((1, 3), 4))
        store.end_step()
        store.checkpoint()


def assert_is_the_sample(folder):
    start = -np.arange(18.0).reshape(6, 3)
    with ev.Store(folder, readonly=True, version="first") as first:
        assert np.array_equal(first.table("items").pull(EDGE_IDS), start)
        assert (first.step, dict(first.attachments)) == (1, {"note": b"one"})
    with ev.Store(folder) as store:
        assert [(v.version, v.step) for v in store.versions()] == [(1, 1), (2, 2), (3, 3)]
        assert store.attachments["note"] == b"two" * 2000
        items, counted = store.table("items"), store.table("counted")
        start[0], start[2] = 0, start[2] - 4 / 5
        np.testing.assert_allclose(items.pull(EDGE_IDS), start, rtol=1e-7)
        assert (len(items), items.pushes) == (5, 1)
        assert counted.pull([1]).tolist() == [[1, 2, 3]]
        counted.push([2], np.ones((1, 3)))
        assert counted.contains(2)
        seed = int(ev.hash_text(["unseen"]).view(np.uint64)[0])
        assert np.array_equal(store.table("unseen").pull(5), uniform_row(seed, 5, 2, 0, 1))


@pytest.mark.parametrize("backend", ["mmap", "lmdb"])
def test_a_store_of_format_1_opens_whole(tmp_path, backend):
    assert_is_the_sample(shutil.copytree(FORMAT_1 / backend, tmp_path / "copy"))


@pytest.mark.parametrize("backend", ["mmap", "pmem", "lmdb"])
def test_an_independent_reader_sees_every_version(tmp_path, backend):
    write_sample(tmp_path, backend)
    versions = format_reader.read_store(tmp_path)
    assert [version["name"] for version in versions.values()] == ["first", None, None]
    for number, read in versions.items():
        with ev.Store(tmp_path, readonly=True, version=number) as store:
            assert (read["step"], read["attachments"]) == (store.step, dict(store.attachments))
            assert read["tables"] == {name: contents(table) for name, table in store.tables.items()}
            for name, records in read["tables"].items():
                for row_id, record in records.items():
                    weights = format_reader.weights(read["specs"][name], record)
                    assert np.array_equal(weights, store.table(name).pull(row_id))
    assert_is_the_sample(tmp_path)


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    folder = shutil.copytree(FORMAT_1 / "mmap", tmp_path / "copy")
    head = bytearray((folder / "HEAD").read_bytes())
    struct.pack_into("<Q", head, 16, 2)
    struct.pack_into("<I", head, 8, format_reader.crc32c(head[12:]))
    (folder / "HEAD").write_bytes(head)
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(ev.StorageError, match=r"format 2.*upgrade") as refusal:
        ev.Store(folder)
    assert not isinstance(refusal.value, ev.CorruptionError)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
