"""A small training job in NumPy, whose result changes if any step is lost, repeated or stale.

As a program: `cluster_worker.py ADDRESSES RANK WORLD_SIZE STEPS GATE`. It prints each request as
it sends it, so that a test can strike at that moment, and does not end until the file GATE exists.
"""

import hashlib
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from embervault.ps import RolledBackError, connect
from embervault.ps.links import Shards
from embervault.storage import Adagrad, Adam, Lifecycle

DIM = 8


def contents(store):
    """Everything that a store holds, in an order that does not depend on its shards."""
    found = {"step": store.step, "day": store.day}
    for name, table in store.tables.items():
        found[name, "pushes"], found[name, "spec"] = table.pushes, table.spec
        for candidates in (False, True):
            found[name, candidates] = sorted(
                (int(key), *(record[field].tobytes() for field in records.dtype.names))
                for ids, records in table.scan_records(candidates=candidates)
                for key, record in zip(ids, records, strict=True)
            )
    return found


def digest(store):
    state = sorted(map(repr, [*contents(store).items(), *store.attachments.items()]))
    return hashlib.sha256(repr(state).encode()).hexdigest()


def train(store, steps, rank=0):
    """Go on from the store's step. Each worker has dense weights, which commit with the rows."""
    lifecycle = Lifecycle(min_count=2, max_rows=300)
    users = store.table("users", DIM, optimizer=Adam(0.05), lifecycle=lifecycle)
    items = store.table("items", DIM, optimizer=Adagrad(0.1), dtype="float16")
    saved = store.attachments.get(f"dense-{rank}", np.ones(DIM, np.float32).tobytes())
    dense = np.frombuffer(saved, np.float32).copy()
    store.set_attachment_provider(lambda: {f"dense-{rank}": dense.tobytes()})
    while store.step < steps:
        ids = np.random.default_rng([store.step, rank]).integers(-300, 300, (2, 128))
        if store.step % 7 == 6:
            users.shrink()
        rows = store.pull_many({"users": ids[0], "items": ids[1]})
        error = np.tanh(rows["users"] * dense + rows["items"] - np.sin(ids[0])[:, None])
        error = error.astype(np.float32)
        users.push(ids[0], error * dense)
        items.push(ids[1], error)
        dense -= np.float32(0.1) * (error * rows["users"]).mean(axis=0)
        store.end_step()


def train_through_losses(store, steps, gate=None):
    """At the end it asks the shards something, until `gate` exists, so that it learns of losses."""
    for _ in range(100):
        with suppress(RolledBackError):
            train(store, steps, store.rank)
            store.checkpoint().wait()
            while store.table("users").contains(np.arange(32)).size and gate and not gate.exists():
                time.sleep(0.02)
            return
        store.recover()
    raise AssertionError("the job makes no progress")


def main(addresses, rank, world_size, steps, gate):
    exchange = Shards.exchange

    def announced(self, requests, patience=None):
        print(*{request.op for request in requests.values()}, flush=True)
        return exchange(self, requests, patience)

    Shards.exchange = announced
    options = {"rank": int(rank), "world_size": int(world_size), "checkpoint_steps": 3}
    while True:
        # Closing can meet a rollback too, and a closed store cannot recover.
        with suppress(RolledBackError):
            with connect(addresses, **options) as store:
                train_through_losses(store, int(steps), Path(gate))
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
