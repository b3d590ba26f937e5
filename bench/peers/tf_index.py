"""tf-index: a TensorFlow hash table from id to row number, in front of preallocated variables."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from bench import workloads
from bench.formulas import FORMULAS, RATE
from bench.peers.tf_graphs import GraphContender
from bench.peers.tf_kernels import KERNELS


class IndexedTable:
    """One table. A filled one knows every id; another gives an id a row when it first sees it."""

    def __init__(self, rows: int, dim: int, optimizer: str, dtype: str, filled: bool) -> None:
        self._optimizer, self._filled = optimizer, filled
        # Enough buckets that the table, which grows when it is 80% full, never has to.
        buckets = 1 << (rows * 5 // 4).bit_length()
        self._index = tf.lookup.experimental.DenseHashTable(
            tf.int64, tf.int64, -1, empty_key=0, deleted_key=-1, initial_num_buckets=buckets
        )
        if filled:
            for numbers in workloads.chunks(rows):
                self._index.insert(workloads.ids_of(numbers), numbers)
            first = tf.cast(workloads.initial_rows(dim)[:rows], dtype)
            weights = tf.tile(first, [-(-rows // len(first)), 1])
        else:
            weights = tf.zeros([rows, dim], dtype)
        formula, kernel = FORMULAS[optimizer], KERNELS.get(optimizer)
        slots = formula.slots + (0,) * (len(kernel.slots) - len(formula.slots) if kernel else 0)
        slot_shape = [len(weights), formula.slot_width(dim)]
        self._weights = tf.Variable(weights)
        self._slots = [tf.Variable(tf.fill(slot_shape, tf.constant(x, dtype))) for x in slots]
        self._pushes = tf.Variable(0, dtype=dtype)

    def lookup(self, unique_ids: Any, inverse: Any) -> tuple[Any, Any]:
        """A row for each of `inverse`, and the row numbers of `unique_ids`."""
        numbers = tf.reshape(self._index.lookup(unique_ids), [-1])
        if not self._filled:
            unseen = tf.where(numbers < 0)
            fresh = self._index.size() + tf.range(tf.size(unseen, tf.int64))
            self._index.insert(tf.gather_nd(unique_ids, unseen), fresh)
            numbers = tf.tensor_scatter_nd_update(numbers, unseen, fresh)
        return tf.gather(self._weights, tf.gather(numbers, inverse)), numbers

    def apply(self, numbers: Any, summed: Any) -> None:
        """Update rows by a sparse kernel or, where there is none, by gather and scatter."""
        if self._optimizer == "sgd":
            self._weights.scatter_sub(tf.IndexedSlices(RATE * summed, numbers))
        elif kernel := KERNELS.get(self._optimizer):
            slots = zip(kernel.slots, self._slots, strict=True)
            settings = {"lr": RATE, **kernel.settings}.items()
            getattr(tf.raw_ops, kernel.op)(
                var=self._weights.handle,
                grad=summed,
                indices=numbers,
                **{name: slot.handle for name, slot in slots},
                **{name: tf.constant(value, summed.dtype) for name, value in settings},
            )
        else:
            variables = [self._weights, *self._slots]
            old = [tf.gather(variable, numbers) for variable in variables]
            t = tf.convert_to_tensor(self._pushes.assign_add(1))
            new = FORMULAS[self._optimizer].update(tf.experimental.numpy, t, summed, *old)
            for variable, values in zip(variables, new, strict=True):
                variable.scatter_update(tf.IndexedSlices(values, numbers))


@dataclass
class TfIndex(GraphContender):
    """Everything in DRAM, of a size fixed in advance, with no persistence."""

    def __post_init__(self) -> None:
        self._tables = [
            IndexedTable(self.rows, self.dim, self.optimizer, self.dtype, self.filled)
            for _ in range(self.tables)
        ]
        self.trace()

    def lookup(self, table: int, unique_ids: Any, inverse: Any) -> tuple[Any, Any]:
        return self._tables[table].lookup(unique_ids, inverse)

    def apply(self, table: int, found: Any, summed: Any) -> None:
        self._tables[table].apply(found, summed)
