"""Tables in a `tf.train.Checkpoint`, one shard of the checkpoint for each chunk.

A `PythonState` would hold a whole table in one string; a registered saver can stream.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.saved_model import registration

from embervault.tfbridge.compat import HOST
from embervault.tfbridge.saving import HEADER, Bytes, read_table, write_table
from embervault.tfbridge.tables import NOT_EXPORTABLE, TableBinding


class TrackedTable(tf.__internal__.tracking.Trackable):
    """A layer's table, in TensorFlow's graph of saved objects."""

    def __init__(self, binding: TableBinding) -> None:
        self.binding = binding

    def _trackable_children(self, save_type: str = "checkpoint", **_: Any) -> dict[str, Any]:
        if save_type != "checkpoint":
            raise ValueError(NOT_EXPORTABLE)
        return {}


class ShardWriter:
    """Writes tensors, or slices of them, to a checkpoint without holding more than one."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._parts: list[str] = []
        tf.io.gfile.makedirs(f"{prefix}_parts")

    def write(self, key: str, value: Any, shape_and_slice: str = "") -> None:
        """Add one shard."""
        self._parts.append(f"{self._prefix}_parts/{len(self._parts)}")
        with tf.device(HOST):
            tf.raw_ops.SaveV2(
                prefix=self._parts[-1],
                tensor_names=[key],
                shape_and_slices=[shape_and_slice],
                tensors=[tf.convert_to_tensor(value)],
            )

    def finish(self) -> None:
        """Index the shards as one checkpoint, at the prefix."""
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=self._parts, destination_prefix=self._prefix
        )


def _with_prefix(function: Callable[[str], None], prefix: Any) -> Any:
    """Checkpoints of several tasks are written from inside a `tf.function`."""

    def call(value: Any) -> Any:
        function(value.numpy().decode())
        return value

    return call(prefix) if tf.executing_eagerly() else tf.py_function(call, [prefix], tf.string)


def _write(tables: dict[str, TrackedTable], prefix: str) -> None:
    writer = ShardWriter(prefix)
    for path, tracked in tables.items():

        def put(key: str, chunk: Bytes, path: str = path) -> None:
            writer.write(f"{path}/{key}", chunk)

        put(HEADER, write_table(tracked.binding, put))
    writer.finish()


def _read(tables: dict[str, TrackedTable], prefix: str) -> None:
    for path, tracked in tables.items():

        def get(key: str, path: str = path) -> Bytes:
            try:
                names = {"tensor_names": [f"{path}/{key}"], "shape_and_slices": [""]}
                with tf.device(HOST):
                    (chunk,) = tf.raw_ops.RestoreV2(prefix=prefix, dtypes=[tf.uint8], **names)
            except tf.errors.OpError as error:
                raise OSError(error.message) from error
            return np.asarray(chunk)

        read_table(tracked.binding, get(HEADER), get, prefix)


def _save(trackables: dict[str, TrackedTable], file_prefix: Any) -> Any:
    return _with_prefix(functools.partial(_write, trackables), file_prefix)


def _restore(trackables: dict[str, TrackedTable], merged_prefix: Any) -> None:
    _with_prefix(functools.partial(_read, trackables), merged_prefix)


registration.register_checkpoint_saver(
    package="embervault",
    name="tables",
    predicate=lambda trackable: isinstance(trackable, TrackedTable),
    save_fn=_save,
    restore_fn=_restore,
)
