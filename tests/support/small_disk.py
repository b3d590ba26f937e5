"""Stores on real file systems that are full or read-only. Each function is one scenario.

Run it as `unshare --map-root-user --mount python -m support.small_disk SCENARIO BACKEND FOLDER`.
"""

import contextlib
import errno
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.steady_run import (
    IDS,
    busy_step,
    check,
    check_all_versions,
    checkpoint,
    open_writer,
    train_step,
)

from embervault.storage import StorageError, Store


def mount(*arguments):
    subprocess.run(["mount", *map(str, arguments)], check=True)


def fill(disk, leaving=0):
    with (disk / "ballast").open("wb", buffering=0) as ballast:
        with pytest.raises(OSError) as full:
            while True:
                ballast.write(bytes(1 << 20))
        assert full.value.errno == errno.ENOSPC
        ballast.truncate(max(ballast.tell() - leaving, 0))


def train_until(store, step):
    while store.step < step:
        busy_step(store)
    checkpoint(store).wait()


def fills_up(disk, backend):
    """The disk fills at many different writes. With room again, the run ends on the same bits."""
    for room in range(0, 2_400_000, 200_000):
        folder, durable = disk / "store", 0
        no_space = pytest.raises(StorageError, match="No space left")
        with no_space as failure, open_writer(folder, backend, keep=100) as store:
            fill(disk, leaving=room)
            while True:
                train_step(store)
                if store.step % 2 == 0:
                    checkpoint(store).wait()
                    durable = store.step
        assert str(folder) in str(failure.value)
        assert check_all_versions(folder) >= durable
        with open_writer(folder) as store:
            check(store)
        (disk / "ballast").unlink()
        with open_writer(folder) as store:
            train_until(store, store.step + 3)
        check_all_versions(folder)
        shutil.rmtree(folder)


def is_full_from_the_start(disk, backend):
    for room in range(0, 5 * 4096, 4096):
        folder = disk / f"store-{room}"
        fill(disk, leaving=room)
        with pytest.raises(StorageError, match="No space"), open_writer(folder, backend) as store:
            train_until(store, 3)
        (disk / "ballast").unlink()
        with open_writer(folder, backend) as store:
            train_until(store, 3)
        assert check_all_versions(folder) == 3


def fails_in_the_background(disk, backend):
    store = open_writer(disk / "store", backend, cache_bytes=1 << 30)
    train_until(store, 3)
    train_step(store)
    fill(disk)
    started = checkpoint(store)
    deadline = time.monotonic() + 30
    with pytest.raises(StorageError, match=r"No space left.*reopen"):
        while time.monotonic() < deadline:
            store.table("wide").pull(IDS)
    check(store)
    (disk / "ballast").unlink()
    for refused in (started.wait, store.checkpoint, store.end_step, store.compact):
        with pytest.raises(StorageError, match="No space left"):
            refused()
    with contextlib.suppress(StorageError):
        store.close()
    with open_writer(disk / "store") as store:
        assert store.step == 3
        check(store)


def is_read_only(disk, backend):
    with open_writer(disk / "store", backend) as store:
        train_until(store, 9)
    mount("-o", "remount,ro", disk)
    assert check_all_versions(disk / "store") == 9
    with pytest.raises(StorageError, match="Read-only"), open_writer(disk / "store") as store:
        train_until(store, 12)


def is_read_only_to_the_reader(disk, backend):
    """As in a serving container: the writer goes on through another mount."""
    writable, shown = disk / "store", disk / "shown"
    with open_writer(writable, backend, keep=1) as store:
        train_until(store, 9)
        shown.mkdir()
        mount("--bind", writable, shown)
        mount("-o", "remount,bind,ro", shown)
        assert not os.access(shown, os.W_OK)
        with Store(shown, readonly=True) as reader:
            train_until(store, 60)
            assert store.stats().compacted_bytes and reader.step == 9
            check(reader)
            assert reader.refresh() and reader.step == 60
            check(reader)


if __name__ == "__main__":
    scenario, backend, disk = sys.argv[1:]
    mount("-t", "tmpfs", "-o", "size=32m", "tmpfs", disk)
    globals()[scenario](Path(disk), backend)
