"""A model whose every row tells the version that wrote it, and replicas to serve it."""

import subprocess
import sys
from contextlib import contextmanager

import grpc
import numpy as np
from grpc_health.v1 import health_pb2, health_pb2_grpc
from support.pieces import EDGE_IDS, new_store

from embervault.storage.pieces import Publisher

IDS = np.concatenate([np.arange(1, 300), EDGE_IDS, [10**12]])  # The last never has a row.


class Trainer:
    """`published[n]` is what the store answered for `IDS` when piece `n` was made."""

    def __init__(self, folder, url=None, **options):
        self.store, self.url = new_store(folder / "store", keep=5), url or folder / "model"
        self.publisher = Publisher(self.url, **options)
        self.published, self._random = {}, np.random.default_rng(0)
        self.store.table("items", 4)
        self.store.table("users", 3, dtype="float16")
        self.publish()

    def publish(self, **options):
        for table in self.store.tables.values():
            table.delete(self._random.choice(IDS, 30))
            ids = self._random.choice(IDS[:-1], 200)
            table.assign(ids, self._random.normal(size=(200, table.dim)))
        self.store.end_step()
        self.store.checkpoint().wait()
        self.published[len(self.published) + 1] = self.store.pull_many(self.wanted)
        return self.publisher.publish(self.store, **options)

    @property
    def wanted(self):
        return dict.fromkeys(self.store.tables, IDS)

    def check(self, model):
        """Look all tables up, and return the version that the answer exactly equals."""
        rows, version = model.lookup(self.wanted)
        expected = self.published[version.number]
        assert all(np.array_equal(rows[name], expected[name]) for name in expected)
        return version.number

    def close(self):
        self.publisher.close()
        self.store.close()


def is_healthy(address):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 10)
    return reply.status == health_pb2.HealthCheckResponse.SERVING


@contextmanager
def running(*arguments):
    """An `embervault` command as a process."""
    command = [sys.executable, "-m", "embervault.tools", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def listening(*arguments):
    """A server's process, with its `address`."""
    with running(*arguments) as process:
        line = process.stdout.readline()
        assert line.startswith("listening on "), line
        process.address = line.split()[2]
        yield process
