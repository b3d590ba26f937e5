"""Readers beside a writer in another process, which trains, reverts and compacts."""

import os
import select
from pathlib import Path

import numpy as np
import pytest
from support import programs, steady_run

from embervault.storage import SGD, Store
from embervault.storage.damage import verify

pytestmark = pytest.mark.parametrize("backend", steady_run.BACKENDS)


@pytest.fixture
def writer(tmp_path, backend):
    """It has made step 3 durable."""
    arguments = "steady_process", "write", tmp_path, backend
    with programs.start(*arguments, variables=steady_run.EMULATED_PMEM) as process:
        train_until(process, 3)
        yield process
        process.kill()


def train_until(writer, step):
    print(step, file=writer.stdin, flush=True)
    return int(writer.stdout.readline())


def test_a_version_stays_whole_after_the_writer_has_let_it_go(tmp_path, writer):
    with Store(tmp_path, readonly=True) as untouched, Store(tmp_path, readonly=True) as used:
        steady_run.check(used)
        assert train_until(writer, 90) > 0
        for reader in (untouched, used):
            assert reader.step == 3
            steady_run.check(reader)
            assert reader.refresh() and reader.step == 90
            steady_run.check(reader)


def test_readers_open_and_refresh_while_the_writer_works(tmp_path, writer):
    steady_run.expected_states()
    with Store(tmp_path, readonly=True) as follower:
        for goal in range(12, steady_run.STEPS + 1, 12):
            print(goal, file=writer.stdin, flush=True)
            while not select.select([writer.stdout], [], [], 0)[0]:
                before = follower.step
                follower.refresh()
                assert follower.step >= before
                with Store(tmp_path, readonly=True) as newcomer:
                    assert newcomer.step >= follower.step
                    steady_run.check(newcomer)
                steady_run.check(follower)
                assert verify(tmp_path).ok
            int(writer.stdout.readline())
            follower.refresh()
            assert follower.step == goal
            steady_run.check(follower)


def test_a_version_stays_whole_when_the_writer_is_killed_and_replaced(tmp_path, writer):
    with Store(tmp_path, readonly=True) as reader:
        train_until(writer, 39)
        print(steady_run.STEPS, file=writer.stdin, flush=True)
        writer.kill()
        writer.wait()
        with steady_run.open_writer(tmp_path, keep=1) as store:
            while store.step < steady_run.STEPS:
                steady_run.busy_step(store)
        steady_run.check(reader)
        assert reader.refresh() and reader.step == steady_run.STEPS
        steady_run.check(reader)


def test_space_is_reused_but_never_under_a_reader(tmp_path, backend):
    """The table is large enough that dead segments' files are kept and written over."""
    ids, grads = np.arange(40_000), np.ones((2000, 64), np.float32)
    names_of_files = {}
    with Store(tmp_path, backend=backend, cache_bytes=1 << 20, keep=1) as store:
        table = store.table("rows", 64, optimizer=SGD(1.0))
        readers = []
        for lap in range(6):
            for start in range(0, len(ids), len(grads)):
                table.push(ids[start : start + len(grads)], grads)
                store.checkpoint().wait()
                for entry in os.scandir(tmp_path):
                    names_of_files.setdefault(entry.inode(), set()).add(entry.name)
            if lap in (0, 3):
                readers.append((Store(tmp_path, readonly=True), table.pull(ids)))
        for reader, expected in readers:
            with reader:
                assert np.array_equal(reader.table("rows").pull(ids), expected)
    suffixes = [sorted(Path(name).suffix for name in names) for names in names_of_files.values()]
    assert backend == "lmdb" or any(kinds.count(".log") > 1 for kinds in suffixes)


def test_deletions_that_a_crash_undid_never_reach_a_reader(tmp_path, backend):
    """The reader has them in a segment that is compacted away before it learns of the crash."""
    ids = np.arange(5000)
    with Store(tmp_path, backend=backend) as store:
        store.table("rows", 64).assign(ids, np.ones((len(ids), 64)))
    with Store(tmp_path, autocommit=False) as store:
        store.table("rows").delete(ids[:10])
        store.name_version(1, "first")  # Puts the deletions on the device, in no version.
        reader = Store(tmp_path, readonly=True)
    with Store(tmp_path) as store:
        store.compact()
        store.checkpoint()
    with reader:
        assert reader.refresh()
        assert reader.table("rows").contains(ids).all()
        assert sum(len(batch) for batch, _ in reader.table("rows").scan()) == len(ids)
