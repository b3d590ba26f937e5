"""A table as TensorFlow graphs use it."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
import tensorflow as tf

from embervault.storage.optimizers import Optimizer
from embervault.storage.ports import port_of
from embervault.storage.protocol import StoreLike, TableLike
from embervault.tfbridge.compat import HOST
from embervault.tfbridge.kernels import Bags, Update, pooling_arguments, pull_op, push_op
from embervault.tfbridge.steps import host_variable, steps_of

Lookup = Callable[[TableLike, Any], Any]
"""A stand-in for a pull: from a table and flat int64 ids to rows of shape (ids, dim)."""

NOT_EXPORTABLE = (
    "this model reads rows from an EmberVault store, which a plain SavedModel cannot carry. Use "
    "embervault.tfbridge.export(model, path) to serve it, or model.save('name.keras') to keep it"
)

_stand_in: ContextVar[Lookup | None] = ContextVar("lookup", default=None)


@contextlib.contextmanager
def replacing_lookups(lookup: Lookup) -> Iterator[None]:
    """Inside the block, every layer calls `lookup` in place of the pull op."""
    token = _stand_in.set(lookup)
    try:
        yield
    finally:
        _stand_in.reset(token)


class TableBinding:
    """Builds the ops of one table. Graphs read its port from a variable, so it can be reopened.

    Attributes:
        trainers: The tokens of the optimizers that have trained it, the present one last.
        trained_with: The optimizer that the table is known to have.
        accumulated: Ids and gradients that await a push, under gradient accumulation.
    """

    def __init__(self, store: StoreLike, name: str) -> None:
        self.store, self.name = store, name
        self.steps = steps_of(store)
        self.trainers: list[object] = []
        self.accumulated: tuple[Any, ...] = ()
        self._port = host_variable([0, 0], tf.int64)
        # Graphs capture the handle, and so keep alive every port that they might call.
        self._port.handle.ports = []
        self.reopen()

    @classmethod
    def of(cls, store: StoreLike, name: str) -> "TableBinding":
        """The one binding of an existing table."""
        bindings = steps_of(store).bindings
        binding: TableBinding = bindings.get(name) or cls(store, name)
        bindings[name] = binding
        if store.tables[name] is not binding.table:
            binding.reopen()
        return binding

    def reopen(self) -> None:
        """Point existing graphs at the table that now has this name."""
        self.table = self.store.table(self.name)
        self.trained_with: Optimizer | None = None
        spec, port = self.table.spec, port_of(self.table)
        self.dim, self.dtype = spec.dim, tf.as_dtype(spec.compute_dtype)
        self._port.handle.ports.append(port)
        with tf.init_scope():
            self._port.assign([port.address, spec.dim * self.dtype.size])

    def accumulator(self) -> tuple[Any, ...]:
        """`accumulated`, made at first use."""
        if not self.accumulated:
            self.accumulated = (
                host_variable(np.zeros(0, np.int64), tf.int64, [None]),
                host_variable(np.zeros((0, self.dim)), self.dtype, [None, self.dim]),
            )
        return self.accumulated

    def lookup(self, ids: Any, anchor: Any, bags: Bags | None = None) -> Any:
        """The rows of int64 `ids`, or of their bags. The gradient goes to `anchor`."""
        if stand_in := _stand_in.get():
            return self._look_up_through(stand_in, ids, bags)
        _forbid_saving()
        values = tf.convert_to_tensor(anchor)
        with tf.device(HOST):
            return pull_op(*self._handles(), values, ids, **pooling_arguments(bags))

    def push(self, update: Update, learning_rate: Any) -> Any:
        """The op that applies `update`. A `learning_rate` of NaN stands for the table's own."""
        ids, gradients, bags = update
        with tf.device(HOST):
            arguments = tf.cast(gradients, self.dtype), tf.cast(ids, tf.int64), learning_rate
            return push_op(*self._handles(), *arguments, **pooling_arguments(bags))

    def _handles(self) -> tuple[Any, Any]:
        return self.steps.order.handle, self._port.value()

    def _look_up_through(self, stand_in: Lookup, ids: Any, bags: Bags | None) -> Any:
        if bags is None:
            rows = stand_in(self.table, tf.reshape(ids, [-1]))
            rows = tf.reshape(rows, tf.concat([tf.shape(ids), [self.dim]], 0))
            return tf.ensure_shape(rows, ids.shape.concatenate([self.dim]))
        counted, bag_of, shares = bags.spread(ids, self.dtype)
        rows = tf.ensure_shape(stand_in(self.table, counted), [None, self.dim])
        return tf.math.unsorted_segment_sum(rows * shares, bag_of, tf.size(bags.offsets) - 1)


def _forbid_saving() -> None:
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None and graph.building_function:
        graph.mark_as_unsaveable(NOT_EXPORTABLE)
        graph = graph.outer_graph
