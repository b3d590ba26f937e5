"""A training run in which each step depends on its number alone, so that it can resume anywhere."""

import functools
import hashlib
import tempfile

import numpy as np
from numpy.lib.recfunctions import repack_fields

from embervault.storage import SGD, Adagrad, Adam, Lifecycle, Store

BACKENDS = ("mmap", "pmem", "lmdb")
EMULATED_PMEM = {"PMEM2_FORCE_GRANULARITY": "CACHE_LINE"}
STEPS = 120
IDS = np.random.default_rng(0).integers(-(2**63), 2**63, 1500)
TABLES = {
    "wide": {"dim": 48, "optimizer": Adagrad(0.1)},
    "half": {"dim": 5, "dtype": "bfloat16", "optimizer": SGD(0.1, momentum=0.9)},
    "counted": {"dim": 3, "optimizer": Adam(), "lifecycle": Lifecycle(2, max_steps_unseen=12)},
}


def open_writer(folder, backend="auto", **options):
    """With a cache of about a fifth of the rows, and no checkpoints but those asked for."""
    return Store(
        folder, backend=backend, **{"cache_bytes": 128 << 10, "autocommit": False} | options
    )


def train_step(store):
    random = np.random.default_rng(store.step)
    if not store.step:
        for name, options in TABLES.items():
            store.table(name, **options)
    for table in store.tables.values():
        ids = random.choice(IDS, 300)
        table.push(ids, random.standard_normal((len(ids), table.dim), np.float32))
        table.delete(random.choice(IDS, 20))
    if store.step % 10 == 9:
        store.table("counted").shrink()
    store.end_step()


def checkpoint(store):
    return store.checkpoint(attachments={"position": _position(store.step)})


def _position(step):
    return str(step).encode() * 100


def busy_step(store):
    """A step, and by turns a checkpoint, a compaction, and a bad pass that is undone."""
    train_step(store)
    started = checkpoint(store) if store.step % 3 == 0 else None
    if store.step % 21 == 0:
        store.table("wide").assign(IDS[:500], np.ones((500, 48)))
        store.revert(started.version)
    if store.step % 37 == 0:
        store.compact()
    return started


def _digest(batches):
    ids, records = zip(*batches, strict=True) if batches else ([IDS[:0]], [IDS[:0]])
    if not (ids := np.concatenate(ids)).size:
        return ""
    rows = np.concatenate([repack_fields(batch).view(np.uint8) for batch in records])
    rows = rows.reshape(len(ids), -1)
    order = np.argsort(ids)
    return hashlib.sha1(ids[order].tobytes() + rows[order].tobytes()).hexdigest()


def state_of(store):
    """Every bit of the tables, read both by scans and by id."""
    return {
        name: (
            table.pushes,
            len(table),
            _digest(list(table.scan_records())),
            _digest(list(table.scan_records(candidates=True))),
            _digest([table.pull_records(IDS)]),
        )
        for name, table in store.tables.items()
    }


@functools.cache
def expected_states():
    """By step, from a run that is all in memory and never commits."""
    with (
        tempfile.TemporaryDirectory() as folder,
        open_writer(folder, cache_bytes=1 << 30, threads=1) as store,
    ):
        states = [state_of(store)]
        for _ in range(STEPS):
            train_step(store)
            states.append(state_of(store))
    return states


def check(store):
    """Fail unless the store holds exactly what the undisturbed run held at its step."""
    assert state_of(store) == expected_states()[store.step], f"at step {store.step}"
    if store.readonly and store.step:
        assert store.attachments["position"] == _position(store.step)


def check_all_versions(folder):
    """Returns the step of the newest."""
    with Store(folder, readonly=True) as store:
        check(store)
        newest = store.step
        for version in store.versions()[:-1]:
            store.refresh(version.version)
            assert store.step == version.step
            check(store)
    return newest
