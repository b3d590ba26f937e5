"""Tables larger than the cache, and what memory and disk they take."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest

from embervault.storage import SGD, Adagrad, Store, Zeros


def ones(ids, dim):
    return np.ones((len(ids), dim), np.float32)


@pytest.mark.parametrize("backend", ["mmap", "pmem", "lmdb"])
def test_rows_go_round_a_tiny_cache_and_restore_whole(tmp_path, backend):
    ids = np.arange(5000)
    with Store(tmp_path, cache_bytes=2000, backend=backend) as store:
        table = store.table("t", 8, optimizer=SGD(1.0), initializer=Zeros())
        for lap in range(1, 4):
            for part in np.split(ids, 10):
                table.push(part, -part[:, None] * ones(part, 8))
            assert (table.pull(ids) == lap * ids[:, None]).all()
        assert store.stats().cache_bytes <= 2000
    with Store(tmp_path, cache_bytes=2000) as store:
        assert (store.table("t").pull(ids) == 3 * ids[:, None]).all()


def test_scans_of_cold_rows_do_not_flush_the_hot_ones(tmp_path):
    hot, cold = np.arange(2000), np.arange(2000, 202_000)
    with Store(tmp_path, cache_bytes=1 << 20) as store:
        table = store.table("t", 16, optimizer=SGD())
        for _ in range(3):
            table.push(hot, ones(hot, 16))
        for part in np.split(cold, 100):
            table.push(part, ones(part, 16))
        table.pull(cold)
        assert sum(len(ids) for ids, _ in table.scan()) == len(hot) + len(cold)
        misses = table.stats().misses
        table.pull(hot)
        assert table.stats().misses == misses


def test_the_cache_follows_a_working_set_that_moves_to_another_table(tmp_path):
    ids = np.arange(8000)
    with Store(tmp_path, cache_bytes=1 << 20) as store:
        for name, dim in ("old", 24), ("new", 20):
            table = store.table(name, dim, optimizer=SGD())
            for part in np.split(ids, 8) * 20:
                table.pull(part)
                table.push(part, ones(part, dim))
        assert table.stats().cached_rows > 7000


def test_prefetch_loads_cold_rows(tmp_path):
    ids = np.arange(1000)
    with Store(tmp_path) as store:
        store.table("t", 8).assign(ids, ones(ids, 8))
    with Store(tmp_path) as store:
        store.table("t").prefetch(ids)
        while store.stats().cached_rows < len(ids):  # the suite's timeout bounds this
            pass
        store.table("t").pull(ids)
        assert store.stats().hit_rate == 1


def test_a_checkpoint_writes_only_what_changed(tmp_path):
    ids = np.arange(200_000)
    with Store(tmp_path) as store:
        table = store.table("t", 16, optimizer=Adagrad())
        table.push(ids, ones(ids, 16))
        store.checkpoint(attachments={"same": bytes(100_000)}).wait()
        for changed in (ids[:0], ids[::1000], ids[::4]):
            before = store.stats().written_bytes
            table.push(changed, ones(changed, 16))
            store.checkpoint(attachments={"same": bytes(100_000)}).wait()
            assert store.stats().written_bytes - before <= len(changed) * (128 + 24) + 16_384


def test_revert_writes_only_what_changed(tmp_path):
    ids = np.arange(200_000)
    with Store(tmp_path) as store:
        table = store.table("t", 16)
        table.assign(ids, ones(ids, 16))
        store.checkpoint("good")
        table.assign(ids[::1000], 2 * ones(ids[::1000], 16))
        store.checkpoint().wait()
        before = store.stats().written_bytes
        store.revert("good")
        assert store.stats().written_bytes - before <= 200 * (64 + 24) + 16_384
        assert (table.pull(ids) == 1).all()


@pytest.mark.parametrize("dim", [1, 64])
def test_disk_use_levels_off(tmp_path, dim):
    rows, rng = 4_000_000 // (dim * 4 + 12), np.random.default_rng(0)
    with Store(tmp_path, cache_bytes=1 << 18, keep=2, checkpoint_steps=10) as store:
        table = store.table("t", dim, optimizer=SGD())
        for _ in range(150):
            ids = rng.integers(0, rows, rows // 5)
            table.push(ids, ones(ids, dim))
            store.end_step()
    on_disk = sum(path.stat().st_size for path in tmp_path.iterdir())
    with Store(tmp_path) as store:
        needed = store.stats().needed_bytes
        assert 4_000_000 <= needed < 11_000_000
        assert on_disk < 2 * needed
        store.table("t").clear()
        store.checkpoint()
        store.checkpoint()
        store.checkpoint().wait()
        store.compact()
        assert store.stats().disk_bytes < 20_000


def test_many_short_sessions_leave_few_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sessions")
    for row_id in range(300):
        with Store(folder, keep=1) as store:
            store.table("t", 1024).assign([row_id], [[row_id] * 1024])
    assert len(list(folder.iterdir())) < 260
    with Store(folder) as store:
        assert store.table("t").pull(np.arange(300))[:, 0].tolist() == list(range(300))


def test_memory_stays_bounded_while_a_table_grows_and_old_rows_keep_their_bits(tmp_path):
    script = """
        import sys, numpy as np
        from embervault.storage import *
        def anonymous():
            return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) * 1024
        grads, rows, cache = np.ones((50_000, 16), np.float32), 3_000_000, 16 << 20
        start = anonymous()
        with Store(sys.argv[1], cache_bytes=cache) as store:
            table = store.table("t", 16, optimizer=Adagrad())
            table.push(-np.arange(1, 50_001), grads)
            early = table.pull(-np.arange(1, 50_001)).tobytes()
            for first in range(0, rows, 50_000):
                table.push(np.arange(first, first + 50_000), grads)
                assert anonymous() - start <= cache + 32 * len(table) + (64 << 20)
            assert table.pull(-np.arange(1, 50_001)).tobytes() == early
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script), tmp_path], check=True)
