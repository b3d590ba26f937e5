"""An exit loses nothing but half a step, and checkpoints come when they are due."""

import gc
import itertools
import linecache
import subprocess
import sys
import tempfile
import time
from functools import partial

import pytest

from embervault.storage import SGD, Store, UncommittedStepWarning, Zeros


def push(store):
    store.table("t", 1, optimizer=SGD(1.0), initializer=Zeros()).push([1], [[-1]])


def pushes_kept(folder):
    with Store(folder, readonly=True) as store:
        return store.table("t").pull(1)[0] if store.tables else 0


def wait_for_a_version(store):
    deadline = time.monotonic() + 60
    while not store.versions():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("script", "kept", "warned"),
    [
        ("push()", 1, False),
        ("push(); 1 / 0", 1, False),
        ("push(); s.end_step(); push()", 2, False),
        ("push(); s.end_step(); 1 / 0", 1, False),
        ("push(); s.end_step(); s.checkpoint(); push(); s.end_step(); push(); 1 / 0", 1, True),
        ("push(); s.end_step(); s.checkpoint(); push(); raise KeyboardInterrupt", 1, True),
        ("s.set_attachment_provider(dict); push()", 0, True),
        ("push(); del s, t", 1, False),
    ],
)
def test_the_end_of_a_script(tmp_path, script, kept, warned):
    start = (
        "import sys; from embervault.storage import *; s = Store(sys.argv[1]); "
        "t = s.table('t', 1, optimizer=SGD(1.0), initializer=Zeros()); "
        "push = lambda: t.push([1], [[-1]]); "
    )
    ended = subprocess.run([sys.executable, "-c", start + script, tmp_path], capture_output=True)
    assert (b"middle of a step" in ended.stderr) == warned
    assert b"Exception ignored" not in ended.stderr
    assert pushes_kept(tmp_path) == kept


def test_leaving_with_by_an_exception_in_mid_step_keeps_the_last_checkpoint(tmp_path):
    with (
        pytest.warns(UncommittedStepWarning, match="checkpoint 1 stands"),
        pytest.raises(KeyError),
        Store(tmp_path, checkpoint_steps=1) as store,
    ):
        push(store)
        store.end_step()
        push(store)
        raise KeyError
    assert pushes_kept(tmp_path) == 1


def test_closing_commits_only_what_changed(tmp_path):
    state = {"dense": b"1"}
    for change, versions in (push, 1), (id, 1), (lambda _: state.update(dense=b"2"), 2):
        with Store(tmp_path) as store:
            store.set_attachment_provider(lambda: state)
            change(store)
            if store.mid_step:
                store.end_step()
        with Store(tmp_path, readonly=True) as store:
            assert (len(store.versions()), dict(store.attachments)) == (versions, state)


def test_checkpoint_steps_and_keep(tmp_path):
    with Store(tmp_path, checkpoint_steps=3, keep=2, window=0) as store:
        for _ in range(10):
            push(store)
            store.end_step()
        assert [(v.version, v.step) for v in store.versions()] == [(2, 6), (3, 9)]


@pytest.mark.parametrize("window", [0, 1, 3])
def test_no_more_checkpoints_are_in_flight_than_the_window(tmp_path, window):
    with Store(tmp_path, window=window) as store:
        started = []
        for _ in range(20):
            push(store)
            started.append(store.checkpoint())
            assert sum(not checkpoint.done() for checkpoint in started) <= window


def test_the_timer_commits_for_a_program_without_steps(tmp_path):
    with Store(tmp_path, checkpoint_seconds=0.05) as store:
        push(store)
        wait_for_a_version(store)
        assert pushes_kept(tmp_path) == 1


def test_the_timer_never_cuts_a_step(tmp_path):
    with Store(tmp_path, checkpoint_seconds=0.02) as store:
        with store.locked():
            store.set_step(1)
            push(store)
        time.sleep(0.2)
        assert store.version == 0
        push(store)
        store.end_step()
        wait_for_a_version(store)
        assert pushes_kept(tmp_path) == 2


def interrupted_at(moment, work):
    """Run `work`, with Ctrl-C at the start of its `moment`-th line. Says whether that came."""
    lines = itertools.count()

    def trace(frame, event, _):
        # Only our own lines: a forced exception in the standard library can leave its locks held.
        if not frame.f_globals.get("__name__", "").startswith("embervault."):
            return None
        if event == "line" and "with " not in line_of(frame) and next(lines) == moment:
            raise KeyboardInterrupt
        return trace

    def line_of(frame):  # a real signal never skips the exit of a `with`
        return linecache.getline(frame.f_code.co_filename, frame.f_lineno)

    gc.disable()  # or the interruption may land in a finalizer
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
        gc.enable()
    return False


@pytest.mark.filterwarnings("ignore::embervault.storage.UncommittedStepWarning")
@pytest.mark.parametrize("action", ["step", "revert"])
def test_ctrl_c_anywhere_leaves_rows_step_and_attachments_of_one_moment(action):
    def step(store):
        store.table("t").push([1], [[-1]])
        store.end_step()

    for moment in itertools.count():
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            store = Store(folder, checkpoint_steps=1, window=0)
            store.table("t", 1, optimizer=SGD(1.0), initializer=Zeros())
            store.set_attachment_provider(lambda s=store: {"step": b"%d" % s.step})
            step(store)
            step(store)
            work = partial(step, store) if action == "step" else partial(store.revert, 1)
            interrupted = interrupted_at(moment, work)
            store.close(failed=True)
            with Store(folder, readonly=True) as saved:
                assert saved.table("t").pull(1) == saved.step == int(saved.attachments["step"])
        if not interrupted:
            break
    assert moment > 50
