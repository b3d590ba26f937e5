"""TensorFlow's own parameter server: tf-index on a `tf.distribute.Server` task.

Its servers listen on every interface, so use it only after `bench.peers.network.isolate`.
"""

import os
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from bench.peers.tf_graphs import GraphContender
from bench.peers.tf_index import IndexedTable

_CLUSTER = tf.train.ClusterSpec({"worker": ["127.0.0.1:2222"], "ps": ["127.0.0.1:2223"]})
_SERVER, _WORKER = "/job:ps/task:0/device:CPU:0", "/job:worker/task:0/device:CPU:0"


class Task:
    """The server's process, which this one joins as the worker. It ends with this process."""

    def __init__(self) -> None:
        command = [sys.executable, "-m", "bench.peers.tf_server"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE)
        tf.config.experimental_connect_to_cluster(_CLUSTER, job_name="worker", protocol="grpc")


@dataclass
class TfParameterServer(GraphContender):
    """The worker removes duplicates and sums their gradients, so each row travels once."""

    def __post_init__(self) -> None:
        with tf.device(_SERVER):
            self._tables = [
                IndexedTable(self.rows, self.dim, self.optimizer, self.dtype, self.filled)
                for _ in range(self.tables)
            ]
        with tf.device(_WORKER):
            self.trace()

    def lookup(self, table: int, unique_ids: Any, inverse: Any) -> tuple[Any, Any]:
        with tf.device(_SERVER):
            rows, numbers = self._tables[table].lookup(unique_ids, tf.range(tf.size(unique_ids)))
        with tf.device(_WORKER):
            return tf.gather(rows, inverse), numbers

    def apply(self, table: int, found: Any, summed: Any) -> None:
        with tf.device(_SERVER):
            self._tables[table].apply(found, summed)


if __name__ == "__main__":
    _server = tf.distribute.Server(_CLUSTER, job_name="ps", protocol="grpc")
    sys.stdin.read()
    os._exit(0)  # A TensorFlow server cannot be stopped.
