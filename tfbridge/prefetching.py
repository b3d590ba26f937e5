"""A `tf.data` transformation that warms the cache ahead of training."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from embervault.storage.protocol import TableLike
from embervault.tfbridge.compat import unconverted
from embervault.tfbridge.embedding import bindings_of
from embervault.tfbridge.tables import replacing_lookups


def prefetch_rows(model: Any, batches: int = 2) -> Callable[[Any], Any]:
    """For `dataset.apply`, as its last stage: load the rows of the coming batches from disk.

    The ids are found by tracing the model, so hashing and slicing inside it are followed. No
    result changes.

    Args:
        model: A model or `Embedding`. Elements are its inputs, or tuples that begin with them.
        batches: How far to run ahead of training.
    """
    if batches < 1:
        raise ValueError(f"batches must be at least 1, not {batches}")

    def transform(dataset: Any) -> Any:
        is_tuple = isinstance(dataset.element_spec, tuple)

        @unconverted
        def announce(*element: Any) -> Any:
            _prefetch_for(model, element[0])
            return element if is_tuple else element[0]

        if not model.built:  # `map` may not create variables
            inputs = dataset.element_spec[0] if is_tuple else dataset.element_spec
            tf.function(lambda x: model(x), autograph=False).get_concrete_function(inputs)
        return dataset.map(announce).prefetch(batches)

    return transform


def _prefetch_for(model: Any, inputs: Any) -> None:
    found: list[tuple[TableLike, Any]] = []
    graph = tf.compat.v1.get_default_graph()

    def record(table: TableLike, ids: Any) -> Any:
        if ids.graph is graph:  # ids inside a branch or a loop cannot leave it
            found.append((table, ids))
        return tf.zeros([tf.size(ids), table.dim], table.spec.compute_dtype)

    # Nothing uses the output, so TensorFlow prunes all that the ids do not need.
    with replacing_lookups(record):
        model(inputs, training=False)
    if not found:
        raise ValueError("the model looks nothing up in an EmberVault Embedding")
    by_table = {id(binding.table): binding for binding in bindings_of(model)}
    bindings = [by_table[id(table)] for table, _ in found]

    def prefetch(*batches: Any) -> None:
        for binding, ids in zip(bindings, batches, strict=True):
            binding.table.prefetch(ids)

    tf.numpy_function(prefetch, [ids for _, ids in found], [])
