"""A table in stock ops: a hash table from id to row number, a variable, and the unseen rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from embervault.storage.protocol import Rows, TableLike
from embervault.tfbridge.compat import HOST, unconverted
from embervault.tfbridge.hashing import GOLDEN, mix, shift_right, signed
from embervault.tfbridge.steps import host_variable

_LOAD_MAX = 0.8  # of TensorFlow's DenseHashTable


class FrozenTable(tf.Module):
    """Answers as the table does now.

    `rows` stays empty in this process: `export` streams `stream_rows()` into the saved variable.
    """

    def __init__(self, table: TableLike) -> None:
        super().__init__(name="frozen_table")
        self._source = table
        spec = table.spec
        self.count = len(table)
        self._dim, self._dtype = spec.dim, tf.as_dtype(spec.compute_dtype)
        self._stored_dtype, self._vocabulary_size = tf.as_dtype(spec.dtype), spec.vocabulary_size
        self._knots = spec.knots
        self._seed = int(mix(tf.constant(signed(spec.seed(table.name) + GOLDEN), tf.int64)))
        self.rows = host_variable(np.zeros((0, spec.dim)), self._dtype, [None, spec.dim])

        # The hash table reserves two keys, and refuses to look them up: a third stands in.
        self._absent = self._absent_keys()
        buckets = 2 ** int(self.count / _LOAD_MAX + 2).bit_length()
        self._number_dtype = tf.int32 if self.count < 2**31 else tf.int64
        with tf.device(HOST):
            self.index = tf.lookup.experimental.DenseHashTable(
                tf.int64, self._number_dtype, -1, *self._absent[:2], initial_num_buckets=buckets
            )

    def _keys(self, ids: Any) -> Any:
        """One to one, and well spread: TensorFlow's table takes an integer as its own hash."""
        return mix(tf.bitwise.bitwise_xor(ids, tf.constant(self._seed, tf.int64)))

    def _absent_keys(self) -> Any:
        absent, last = np.zeros(0, np.int64), self._vocabulary_size or 2**63
        random = np.random.default_rng(0)
        if self._vocabulary_size:
            absent = np.array([-1, -2, -3])
        while len(absent) < 3:
            ids = np.unique(random.integers(last, size=16))
            absent = ids[~self._source.contains(ids)]
        return self._keys(absent[:3]).numpy()

    def stream_rows(self) -> Iterator[Rows]:
        """The variable's rows in order. The index fills as they are read."""
        start = 0
        for ids, rows in self._source.scan():
            numbers = tf.range(start, start + len(ids), dtype=self._number_dtype)
            self.index.insert(self._keys(ids), numbers)
            start += len(ids)
            yield rows
        if start != self.count:
            raise ValueError(f"table {self._source.name!r} changed while it was being exported")

    @unconverted
    def __call__(self, ids: Any) -> Any:
        with tf.device(HOST):
            keys = self._keys(self._checked(ids))
            reserved = tf.equal(keys, self._absent[0]) | tf.equal(keys, self._absent[1])
            numbers = self.index.lookup(tf.where(reserved, self._absent[2], keys))
            numbers = tf.reshape(numbers, [-1])
            seen = tf.cast(numbers >= 0, tf.int32)
            places = tf.dynamic_partition(tf.range(tf.size(ids)), seen, 2)
            unseen = self._unseen_rows(tf.gather(keys, places[0]))
            return tf.dynamic_stitch(
                places, [unseen, tf.gather(self.rows, tf.gather(numbers, places[1]))]
            )

    def _checked(self, ids: Any) -> Any:
        if self._vocabulary_size is None:
            return ids
        inside = tf.reduce_all((ids >= 0) & (ids < self._vocabulary_size))
        message = f"ids must be from 0 to {self._vocabulary_size - 1}"
        with tf.control_dependencies([tf.debugging.Assert(inside, [message])]):
            return tf.identity(ids)

    def _unseen_rows(self, keys: Any) -> Any:
        """The formula in `embervault.storage.initializers`."""
        columns = tf.range(1, self._dim + 1, dtype=tf.int64) * GOLDEN
        uniform = tf.cast(shift_right(mix(keys[:, None] + columns), 40), tf.float64)
        place = uniform * ((len(self._knots) - 1) / 2**24)
        floor = tf.floor(place)
        knot = tf.cast(floor, tf.int32)
        values = tf.gather(self._knots, knot)
        values += (place - floor) * tf.gather(np.diff(self._knots), knot)
        return tf.cast(tf.cast(tf.cast(values, self._dtype), self._stored_dtype), self._dtype)
