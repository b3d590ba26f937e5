"""What a worker commits when it is not told to."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.cluster import connected_store, on_workers, running_servers

from embervault.ps import connect
from embervault.storage import SGD, StorageError, UncommittedStepWarning, Zeros

SCRIPT = """
import sys, numpy as np
from embervault.ps import connect
from embervault.storage import SGD, Zeros
store = connect(sys.argv[1])
table = store.table("t", 1, optimizer=SGD(1.0), initializer=Zeros())
push = lambda: table.push(np.arange(9), np.ones((9, 1)))
push(); store.end_step(); store.checkpoint(); push(); store.end_step()
"""


def push(store):
    store.table("t", 1, optimizer=SGD(1.0), initializer=Zeros()).push([1], [[1]])


@pytest.mark.parametrize(
    ("ending", "step"), [("", 2), ("raise KeyError", 2), ("push(); raise KeyError", 1)]
)
def test_the_end_of_a_script_loses_half_a_step_at_most(tmp_path, ending, step):
    with running_servers(tmp_path, 2) as addresses:
        command = [sys.executable, "-c", SCRIPT + ending, ",".join(addresses)]
        said = subprocess.run(command, capture_output=True, text=True, timeout=60).stderr
        with connect(addresses) as store:
            assert (store.step, store.table("t").pull([1]).item()) == (step, -step)
    assert ("checkpoint 1 stands" in said) == (step == 1)


def test_an_idle_worker_commits_by_its_timer(tmp_path):
    with connected_store(tmp_path, 2, checkpoint_seconds=0.2) as store:
        push(store)
        store.end_step()
        deadline = time.monotonic() + 30
        while 1 not in [kept.step for kept in store.versions()]:
            assert time.monotonic() < deadline
            time.sleep(0.02)


def test_a_provider_is_never_committed_in_mid_step(tmp_path):
    with pytest.warns(UncommittedStepWarning), connected_store(tmp_path, 2) as store:
        store.set_attachment_provider(lambda: {"step": b"%d" % store.step})
        store.end_step()
        checkpoint = store.checkpoint()
        push(store)
        with pytest.raises(StorageError, match="middle of a step"):
            store.checkpoint()
    assert checkpoint.done()
    with connected_store(tmp_path, 2) as store:
        assert (dict(store.attachments), list(store.tables)) == ({"step": b"1"}, [])


def test_cuts_hold_the_last_position_of_a_worker_that_has_left(tmp_path):
    def work(store):
        done = 0
        store.set_attachment_provider(lambda: {f"done-{store.rank}": b"%d" % done})
        for done in range(1, [2, 4][store.rank]):  # noqa: B007
            push(store)
            store.end_step()
        return dict(store.attachments)

    with running_servers(tmp_path, 2) as addresses:
        seen = on_workers(addresses, 2, work, checkpoint_steps=3)
    assert seen[1] == {"done-0": b"1", "done-1": b"3"}


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_one_worker_s_schedule_is_enough(tmp_path, mode):
    def work(rank):
        steps = {"checkpoint_steps": None if rank else 2}
        with connect(addresses, rank=rank, world_size=2, mode=mode, timeout=20, **steps) as store:
            while store.version < 2:
                store.end_step()

    with running_servers(tmp_path, 2) as addresses, ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, range(2), timeout=60)) == [None, None]


def test_a_copy_in_a_forked_child_is_refused(tmp_path, monkeypatch):
    with connected_store(tmp_path, 1) as store:
        table = store.table("t", 1)
        with monkeypatch.context() as child:
            child.setattr(os, "getpid", lambda: -1)
            with pytest.raises(StorageError, match="fork"):
                table.pull([1])
            store.close()
        assert len(table) == 0
