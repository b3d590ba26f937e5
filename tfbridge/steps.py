"""What the bridge knows of a store: the order of its ops, and where its steps end."""

import json
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from embervault.storage.protocol import StoreLike
from embervault.tfbridge.compat import HOST

STATE = "keras/state"
"""The attachment in which a `Recovery` describes its run."""

_APPLIED_SUSPICIOUS = 10_000


def host_variable(value: Any, dtype: Any, shape: Any = None) -> Any:
    """One variable in host memory, which no strategy replicates and no tape watches."""
    with tf.init_scope(), tf.device(None), tf.device(HOST):
        return ResourceVariable(value, trainable=False, dtype=dtype, shape=shape)


def run_python(function: Callable[[], None]) -> list[Any]:
    """Call `function` each time the step runs. Returns what later ops must wait for."""
    if tf.executing_eagerly():
        function()
        return []

    def call() -> bool:
        function()
        return True

    with tf.device(HOST):
        return [tf.numpy_function(call, [], tf.bool)]


class Steps:
    """One for each store. It holds no reference to the store, which would keep it alive.

    Attributes:
        order: The resource that all the store's ops take, so that they run in program order.
        deferred: A `Recovery` ends the steps, from outside the graph.
        provided: The bridge supplies the store's attachments.
        applied: Optimizer steps since the last `end_step()`.
        in_step: Rows and dense variables may be from different steps.
        rewritten: Rows were loaded over the table's own since the store was opened.
        abandoned: Says whether the loop that should end the steps has failed.
        unnamed: Tables that have been named for layers without a name.
    """

    def __init__(self) -> None:
        self.order = host_variable(0, tf.int64)
        self.bindings: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self.deferred = self.provided = self.in_step = self.rewritten = False
        self.applied = self.unnamed = 0
        self.abandoned: Callable[[], bool] | None = None

    def note_rewrite(self, store: StoreLike) -> None:
        """Rows were loaded. If they are committed, saved dense state no longer goes with them."""
        self.rewritten = True
        if not self.provided and STATE in store.attachments:
            state = json.loads(store.attachments[STATE])
            state["pushes"] = dict.fromkeys(state["pushes"])
            store.set_attachment_provider(lambda: {STATE: json.dumps(state).encode()})
            self.provided = True

    def before_pushes(self, store: StoreLike) -> None:
        """An optimizer is about to push."""
        if self.abandoned and self.abandoned():
            self.deferred, self.abandoned = False, None
        if self.provided and not self.deferred:
            # Dense variables change while the graph ends the step, so they cannot be read then.
            store.set_attachment_provider(None)
            self.provided = False
        self.in_step = True

    def after_pushes(self, store: StoreLike) -> None:
        """An optimizer has pushed to all its tables."""
        self.applied += 1
        if not self.deferred:
            self.end(store)
        elif self.applied == _APPLIED_SUSPICIOUS:
            message = "no checkpoint is being taken: call recovery.end_step() after each step"
            warnings.warn(message, stacklevel=1)

    def end(self, store: StoreLike) -> None:
        """Count the steps that were applied, and let the store start a checkpoint."""
        if self.applied > 1:
            store.set_step(store.step + self.applied - 1)
        self.applied, self.in_step = 0, False
        store.end_step()


_steps: weakref.WeakKeyDictionary[StoreLike, Steps] = weakref.WeakKeyDictionary()


def steps_of(store: StoreLike) -> Steps:
    """The store's `Steps`."""
    if store not in _steps:
        _steps[store] = Steps()
    return _steps[store]
