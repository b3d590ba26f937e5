"""Small trained stores for the offline commands, and plain views of what a store holds."""

import hashlib

import numpy as np

from embervault.storage import Adagrad, Adam, Lifecycle, Store

EDGE_IDS = np.array([0, -1, -2, 2**63 - 1, -(2**63), 2**53 + 1], np.int64)
IDS = np.concatenate([EDGE_IDS, np.arange(1, 301) * 1_000_003])


def gradients(ids, dim, seed=0):
    return np.random.default_rng(seed).normal(size=(len(ids), dim)).astype(np.float32)


def train(store):
    """Version 1, `start`, has IDS[:200]. Version 2 changes 50, adds 106 and deletes 10."""
    items = store.table("items", 8, optimizer=Adagrad(0.1))
    users = store.table("users", 3, optimizer=Adam(0.01), lifecycle=Lifecycle(min_count=2))
    items.push(IDS[:200], gradients(IDS[:200], 8))
    for seed in 1, 2:
        users.push(IDS[:40], gradients(IDS[:40], 3, seed))
    store.end_step()
    store.checkpoint("start", {"dense": b"weights"}).wait()
    store.set_day(4)
    items.push(IDS[150:], gradients(IDS[150:], 8, 3))
    items.delete(IDS[100:110])
    users.push(IDS[30:60], gradients(IDS[30:60], 3, 4), clicks=np.ones(30))
    store.end_step()
    store.checkpoint().wait()


def trained_store(path, **options):
    with Store(path, checkpoint_seconds=None, **options) as store:
        train(store)
    return path


def records_by_id(table, candidates=False):
    found = {}
    for ids, records in table.scan_records(candidates=candidates):
        for key, record in zip(ids.tolist(), records, strict=True):
            assert key not in found
            found[key] = {name: record[name].tobytes() for name in records.dtype.names}
    return found


def contents(store):
    """Everything that a version holds."""
    tables = {
        name: (table.spec, table.pushes, records_by_id(table), records_by_id(table, True))
        for name, table in store.tables.items()
    }
    return store.step, store.day, dict(store.attachments), tables


def contents_at(path, version=None):
    with Store(path, readonly=True, version=version) as store:
        return contents(store)


def weights_at(path, table, version=None):
    with Store(path, readonly=True, version=version) as store:
        batches = store.table(table).scan()
        return {
            i: r for ids, rows in batches for i, r in zip(ids.tolist(), rows.tolist(), strict=True)
        }


def fingerprint(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
