"""Serving and backups

One `embervault serve --follow` process holds 4M rows of dim 64. A delta changes 1% of them.

Freshness runs from the end of `publish` to the first answer at the new version. A lookup is 1,000
uniform random ids, from an int64 array to a float32 matrix, on loopback; each client is a process
that sends its next request when the last is answered. The peer is `MGET` on one redis-server with
8-byte keys and no persistence, through redis-py with hiredis. Under deltas, each side gets two a
second, prepared beforehand: Redis as `MSET`s of 1,000 keys, one after the other. The two sides
take turns, and sampled answers are compared with the rows of their version.
"""

import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from bench.cell import Cell
from bench.environments import OURS, TUNED_MALLOC, Environment
from bench.peers.lookups import DIM, IDS, SPACING, rows_after
from bench.replay import require
from bench.run import Part, Run
from bench.worker import Remote, Worker
from bench.workloads import Int64s, chunks, ids_of

REDIS = Environment("redis", ("redis hiredis numpy",), TUNED_MALLOC)
_DELTA_SECONDS = 0.5
_ROUNDS = 2


class _Model:
    """A filled store, and its publisher."""

    def __init__(self, run: Run, stack: ExitStack) -> None:
        from embervault.storage import Store
        from embervault.storage.pieces import Publisher

        self.url, self.rows, self.deltas = run.folder / "model", run.rows, 0
        self.store = stack.enter_context(Store(run.folder / "store", checkpoint_seconds=None))
        self.publisher = stack.enter_context(Publisher(self.url))
        self._table = self.store.table("items", DIM)
        for numbers in chunks(run.rows):
            self._table.assign(ids_of(numbers), rows_after(numbers, 0))
        self.store.checkpoint().wait()

    def change(self) -> Int64s:
        """Checkpoint the next delta. Returns the numbers of its rows."""
        numbers = np.arange(self.deltas, self.rows, SPACING)
        self.deltas += 1
        self._table.assign(ids_of(numbers), rows_after(numbers, self.deltas))
        self.store.checkpoint().wait()
        return numbers

    def publish(self) -> float:
        """The seconds that it takes."""
        start = time.perf_counter()
        self.publisher.publish(self.store)
        return time.perf_counter() - start


@contextmanager
def _process(*command: object) -> Iterator["subprocess.Popen[str]"]:
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def _replica(url: Path) -> Iterator[str]:
    serve = "-m", "embervault.tools", "serve", url.with_name("scratch"), "--port", 0
    with _process(sys.executable, *serve, "--follow", url) as process:
        assert process.stdout
        yield process.stdout.readline().split()[-1]


class _Redis:
    """A filled redis-server, and a bare connection for writes."""

    def __init__(self, run: Run, stack: ExitStack) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        options = "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", run.folder
        process = stack.enter_context(_process("redis-server", *options))
        assert process.stdout
        require(any("Ready to accept" in line for line in process.stdout), "redis-server started")
        self.address = f"127.0.0.1:{port}"
        self._socket = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for numbers in chunks(run.rows):
            self.send(self.commands(numbers, 0))

    @staticmethod
    def commands(numbers: Int64s, deltas: int) -> list[bytes]:
        """The `MSET`s of some rows, in Redis's protocol."""
        texts = b"$8\r\n", b"\r\n$%d\r\n" % (4 * DIM), b"\r\n"
        kinds = [f"S{len(text)}" for text in texts]
        pairs = np.empty(len(numbers), f"{kinds[0]},<i8,{kinds[1]},({DIM},)<f4,{kinds[2]}")
        pairs["f0"], pairs["f2"], pairs["f4"] = texts
        pairs["f1"], pairs["f3"] = ids_of(numbers), rows_after(numbers, deltas)
        batches = (pairs[at : at + IDS] for at in range(0, len(pairs), IDS))
        return [b"*%d\r\n$4\r\nMSET\r\n%s" % (1 + 2 * len(b), b.tobytes()) for b in batches]

    def send(self, commands: list[bytes]) -> None:
        """One at a time, so that lookups get their turn in between."""
        for command in commands:
            self._socket.sendall(command)
            require(self._socket.recv(5, socket.MSG_WAITALL) == b"+OK\r\n", "Redis stored rows")


def freshness(run: Run) -> Iterator[Cell]:
    """From a checkpoint to an answer."""
    from embervault.ps.serving import connect_replicas

    with ExitStack() as stack:
        model = _Model(run, stack)
        yield Cell("publish the base", model.publish(), "s")
        start = time.perf_counter()
        address = stack.enter_context(_replica(model.url))
        served = stack.enter_context(connect_replicas(address, timeout=60))
        yield Cell("a new replica, until it answers", time.perf_counter() - start, "s")
        publishing, delays = [], []
        for _ in range(run.size(12, 2)):
            numbers = model.change()
            publishing.append(model.publish())
            start = time.perf_counter()
            while served.version.number <= model.deltas:
                time.sleep(0.002)
            delays.append(time.perf_counter() - start)
            rows = served.table("items").pull(ids_of(numbers))
            require(np.array_equal(rows, rows_after(numbers, model.deltas)), "the delta is served")
        yield Cell("publish a delta", median(publishing), "s")
        note = f"the worst of {len(delays)}; median {median(delays):.2f} s"
        yield Cell("a published delta, until it is served", max(delays), "s", target=1, note=note)


def backups(run: Run) -> Iterator[Cell]:
    """To a local folder and back, synced."""
    from embervault.storage import Store
    from embervault.storage.pieces import backup, restore

    def seconds(work: Callable[..., object], *arguments: object) -> float:
        start = time.perf_counter()
        work(*arguments)
        return time.perf_counter() - start

    with ExitStack() as stack:
        model, url, copy = _Model(run, stack), run.folder / "backups", run.folder / "copy"
        yield Cell("a full backup", seconds(backup, model.store, url), "s")
        model.change()
        yield Cell("an incremental backup", seconds(backup, model.store, url), "s")
        yield Cell("restore both", seconds(restore, url, copy), "s")
        table = stack.enter_context(Store(copy, readonly=True)).table("items")
        for numbers in chunks(run.rows):
            right = np.array_equal(table.pull(ids_of(numbers)), rows_after(numbers, 1))
            require(right, "the restored rows are the store's")


def _load(clients: list[Remote], seconds: float, deltas: list[Callable[[], object]]) -> list[float]:
    """All clients' times. Meanwhile `deltas` are taken from the list and sent."""
    with ThreadPoolExecutor(len(clients)) as pool:
        running = [pool.submit(client.call, "run", seconds=seconds) for client in clients]
        start = time.monotonic()
        for count in range(min(len(deltas), int(seconds / _DELTA_SECONDS))):
            time.sleep(max(0, start + (count + 0.1) * _DELTA_SECONDS - time.monotonic()))
            deltas.pop(0)()
        return [taken for client in running for taken in client.result()]


def _race_cells(name: str, ours: list[float], theirs: list[float], seconds: float) -> list[Cell]:
    cell = partial(Cell, peer="Redis MGET")
    rate, tail = len(theirs) / seconds, 1e3 * float(np.percentile(theirs, 99))
    return [
        cell(name, len(ours) / seconds, "lookups/s", theirs=rate, target=2, higher_is_better=True),
        cell(f"{name}: p99", 1e3 * float(np.percentile(ours, 99)), "ms", theirs=tail, target=1),
    ]


def lookups(run: Run) -> Iterator[Cell]:
    """Beside Redis, at rest and while deltas arrive."""
    from embervault.ps.serving import connect_replicas

    seconds, counts = run.size(2.0, 0.5), run.size((1, 4), (1,))
    with ExitStack() as stack:
        model, redis = _Model(run, stack), _Redis(run, stack)
        model.publish()
        deltas: dict[str, list[Callable[[], object]]] = {"replica": [], "redis": []}
        for _ in range(len(counts) * _ROUNDS * int(seconds / _DELTA_SECONDS)):
            deltas["redis"].append(partial(redis.send, redis.commands(model.change(), SPACING)))
            model.publish()
        for manifest in sorted(model.url.glob("*.json"))[1:]:
            held = manifest.rename(run.folder / manifest.name)
            deltas["replica"].append(partial(held.rename, manifest))
        model.store.close()
        addresses = {"replica": stack.enter_context(_replica(model.url)), "redis": redis.address}
        clients = {
            kind: [
                stack.enter_context(Worker(REDIS if kind == "redis" else OURS)).create(
                    "bench.peers.lookups:Client", kind=kind, address=address, rows=run.rows, seed=i
                )
                for i in range(max(counts))
            ]
            for kind, address in addresses.items()
        }
        for kind in clients:
            _load(clients[kind], seconds / 4, [])
        for count, arriving in (
            (count, arriving) for arriving in (False, True) for count in counts
        ):
            times: dict[str, list[float]] = {kind: [] for kind in clients}
            for kind in [*clients] * _ROUNDS:
                times[kind] += _load(
                    clients[kind][:count], seconds, deltas[kind] if arriving else []
                )
            name = f"{count} client{'s' * (count > 1)}{', deltas arriving' * arriving}"
            yield from _race_cells(name, times["replica"], times["redis"], seconds * _ROUNDS)
        with connect_replicas(addresses["replica"]) as served:
            require(served.version.number == model.deltas + 1, "the replica kept up")


PARTS: dict[str, Part] = {"freshness": freshness, "lookups": lookups, "backups": backups}
