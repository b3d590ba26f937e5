"""Stores to back up and publish, and ways to compare and break the results."""

import shutil
import time

import numpy as np
from numpy.lib.recfunctions import repack_fields

from embervault.storage import Adagrad, Store

EDGE_IDS = np.array([0, -1, -2, 2**63 - 1, -(2**63), 2**53 + 1])


def new_store(path, **options):
    return Store(path, **{"checkpoint_seconds": None, "threads": 1, **options})


def train(store, ids, name="items", dim=4, **table_options):
    """One step, and a durable checkpoint."""
    ids = np.asarray(ids, np.int64)
    table = store.table(name, dim, optimizer=Adagrad(0.1), **table_options)
    table.push(ids, np.random.default_rng(store.step).normal(size=(len(ids), dim)))
    store.end_step()
    store.checkpoint().wait()


def _by_id(batches):
    packed = ((ids, repack_fields(rows)) for ids, rows in batches)  # Padding is no data.
    return {int(i): row.tobytes() for ids, rows in packed for i, row in zip(ids, rows, strict=True)}


def weights(store):
    return {name: _by_id(table.scan()) for name, table in store.tables.items()}


def whole_state(store):
    tables = {
        name: (t.spec, t.pushes, _by_id(t.scan_records()), _by_id(t.scan_records(candidates=True)))
        for name, t in store.tables.items()
    }
    return store.step, store.day, dict(store.attachments), tables


def manifest(url, number):
    return url / f"{number:06}.json"


def rows_folder(url, number):
    return next(url.glob(f"{number:06}-*")) / "rows-0"


def _log_file(url, number):
    return max(rows_folder(url, number).glob("*.log"), key=lambda path: path.stat().st_size)


def _cut_short(url, number, other):
    path = _log_file(url, number)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def _zero_some(url, number, other):
    path = _log_file(url, number)
    data = bytearray(path.read_bytes())
    start = min(range(0, len(data) - 512, 512), key=lambda at: data.count(0, at, at + 512))
    data[start : start + 512] = bytes(len(data[start : start + 512]))
    path.write_bytes(data)


def _edit_manifest(url, number, other):
    path = manifest(url, number)
    path.write_text(path.read_text().replace('"step": ', '"step": 1'))


def _swap_manifests(url, number, other):
    first, second = manifest(url, number), manifest(url, number + 1)
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)


def _foreign_piece(url, number, other):
    folder = rows_folder(other, number).parent
    shutil.copytree(folder, url / folder.name)
    shutil.copy(manifest(other, number), manifest(url, number))


def _foreign_files(url, number, other):
    shutil.rmtree(target := rows_folder(url, number))
    shutil.copytree(rows_folder(other, number), target)


# Each breaks piece `number`, which has one after it. `other` holds the pieces of another store.
BREAKAGES = {
    "missing": (lambda url, n, _: manifest(url, n).unlink(), "is missing"),
    "repeated": (lambda url, n, _: shutil.copy(manifest(url, n - 1), manifest(url, n)), "repeated"),
    "out of order": (_swap_manifests, "out of order"),
    "cut short": (_cut_short, "damaged"),
    "zeroed": (_zero_some, "damaged"),
    "file lost": (lambda url, n, _: _log_file(url, n).unlink(), "is missing"),
    "manifest edited": (_edit_manifest, "damaged"),
    "manifest empty": (lambda url, n, _: manifest(url, n).write_bytes(b""), "damaged"),
    "foreign": (_foreign_piece, "foreign"),
    "foreign files": (_foreign_files, "damaged"),
}


def eventually(condition, seconds=30):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value
