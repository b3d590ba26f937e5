"""What the TensorFlow peers share: threads, and a step of two traced functions."""

from abc import abstractmethod
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from bench.contender import Contender
from bench.machine import THREADS
from bench.workloads import Int64s, ids_of

tf.config.threading.set_intra_op_parallelism_threads(THREADS)
tf.config.threading.set_inter_op_parallelism_threads(THREADS)


class GraphContender(Contender):
    """Removes duplicate ids once, in the pull, and hands what it found on to the push."""

    @abstractmethod
    def lookup(self, table: int, unique_ids: Any, inverse: Any) -> tuple[Any, Any]:
        """Ops for a row for each of `inverse`, and for what `apply` needs."""

    @abstractmethod
    def apply(self, table: int, found: Any, summed: Any) -> None:
        """Ops that update the unique ids' rows from their summed gradients."""

    def trace(self) -> None:
        """Build concrete functions, whose calls cost least."""

        def pull(batch: list[Any]) -> tuple[list[Any], list[Any]]:
            rows, contexts = [], []
            for table, ids in enumerate(batch):
                unique_ids, inverse = tf.unique(ids)
                table_rows, found = self.lookup(table, unique_ids, inverse)
                rows.append(table_rows)
                contexts.append((found, inverse, tf.size(unique_ids)))
            return rows, contexts

        def push(contexts: list[Any], grads: list[Any]) -> None:
            for table, (found, inverse, count) in enumerate(contexts):
                self.apply(table, found, tf.math.unsorted_segment_sum(grads[table], inverse, count))

        ids = [tf.TensorSpec([None], tf.int64)] * self.tables
        grads = [tf.TensorSpec([None, self.dim], self.dtype)] * self.tables
        self._pull = tf.function(pull, autograph=False).get_concrete_function(ids)
        contexts = tf.nest.map_structure(
            lambda tensor: tf.TensorSpec(tensor.shape, tensor.dtype),
            self._pull.structured_outputs[1],
        )
        self._push = tf.function(push, autograph=False).get_concrete_function(contexts, grads)

    def batch(self, numbers: Int64s, bag: int | None) -> Any:
        return [tf.constant(ids) for ids in ids_of(numbers)]

    def gradients(self, grads: NDArray[Any]) -> Any:
        return [tf.constant(table_grads.astype(self.dtype, copy=False)) for table_grads in grads]

    def pull(self, batch: Any) -> tuple[Any, Any]:
        rows, contexts = self._pull(batch)
        return rows, contexts

    def push(self, context: Any, grads: Any) -> None:
        self._push(context, grads)
