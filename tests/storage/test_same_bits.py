"""Same calls, same bits: whatever the threads, the cache, the backend and the restarts."""

import ctypes
import ctypes.util
import platform
import threading

import numpy as np
import pytest
from support.model import contents

import embervault.storage as ev

TABLES = {
    "adam": {"dim": 17, "optimizer": ev.Adam(0.01)},
    "half": {"dim": 16, "optimizer": ev.RowwiseAdagrad(0.1), "dtype": "float16"},
    "counted": {"dim": 64, "optimizer": ev.Ftrl(0.1), "lifecycle": ev.Lifecycle(2, max_rows=900)},
}


def train(folder, restart_every=100, **options):
    rng, store = np.random.default_rng(0), ev.Store(folder, **options)
    for step in range(1, 13):
        ids = rng.zipf(1.2, 12_000) % 6000
        for name, arguments in TABLES.items():
            table = store.table(name, **arguments)
            noise = rng.normal(size=(len(ids), table.dim)).astype(np.float32)
            table.push(ids, table.pull(ids) + noise)
            offsets = np.arange(0, len(ids) + 1, 3)
            table.push_pooled(ids, offsets, table.pull_pooled(ids, offsets, "sqrtn"), "sqrtn")
            table.delete(ids[:10])
        store.end_step()
        if step % 5 == 0:
            store.table("counted").shrink()
        if step % restart_every == 0:
            store.close()
            store = ev.Store(folder, **options)
    with store:
        return {name: contents(table) for name, table in store.tables.items()}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain"), threads=1)


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 2},
        {"threads": 7, "cache_bytes": 100_000, "checkpoint_steps": 1},
        {"cache_bytes": 0, "backend": "lmdb", "restart_every": 4},
        {"cache_bytes": 500_000, "backend": "pmem", "restart_every": 1, "keep": 1},
    ],
)
def test_the_bits_do_not_depend_on(tmp_path, undisturbed, options):
    assert train(tmp_path, **options) == undisturbed


def test_a_caller_that_flushes_denormals_gets_the_same_bits(tmp_path):
    """TensorFlow's threads run in that mode."""
    libm, normal = ctypes.CDLL(ctypes.util.find_library("m")), (ctypes.c_uint32 * 8)()
    libm.fegetenv(normal)
    flushing = (ctypes.c_uint32 * 8)(*normal)
    word, bits = (7, 0x8040) if platform.machine() == "x86_64" else (0, 1 << 24)
    flushing[word] |= bits
    tiny = np.full((1, 1), 1e-40, np.float32)
    with ev.Store(tmp_path) as store:
        table = store.table("t", 1, optimizer=ev.SGD(1.0), initializer=ev.Zeros())
        libm.fesetenv(flushing)
        try:
            table.push([1], tiny)
            assert (tiny * 2).view(np.uint32) == 0  # the caller's mode is back
        finally:
            libm.fesetenv(normal)
        assert table.pull([1]).view(np.uint32) == (-tiny).view(np.uint32)


def test_a_checkpoint_beside_a_training_thread_holds_rows_of_one_step(tmp_path):
    ids, stop = np.arange(30_000), threading.Event()
    with ev.Store(tmp_path, keep=10, cache_bytes=2_000_000) as store:
        optimizer = ev.Adagrad(1.0, initial_accumulator_value=0, epsilon=0)
        table = store.table("t", 16, optimizer=optimizer, initializer=ev.Zeros())
        table.push(ids, np.ones((len(ids), 16)))

        def keep_training():
            while not stop.is_set():
                table.push(ids, np.ones((len(ids), 16), np.float32))

        trainer = threading.Thread(target=keep_training)
        trainer.start()
        try:
            for _ in range(8):
                store.checkpoint().wait()
        finally:
            stop.set()
            trainer.join()
    for version in range(1, 9):
        with ev.Store(tmp_path, readonly=True, version=version) as saved:
            t, records = saved.table("t").pushes, saved.table("t").pull_records(ids).records
            assert (records["accumulator"] == t).all()
            expected = -(np.arange(1, t + 1) ** -0.5).sum()
            np.testing.assert_allclose(records["weights"], expected, rtol=1e-5)
    assert t > 1
