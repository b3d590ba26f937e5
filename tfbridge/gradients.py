"""The tables' gradients on their way from the tape to the push."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from embervault.tfbridge.anchor import Anchor
from embervault.tfbridge.compat import HOST
from embervault.tfbridge.kernels import DENSIFIED, Update
from embervault.tfbridge.tables import TableBinding

Pairs = list[tuple[Any, Any]]
Sparse = dict[TableBinding, Any]
"""The `IndexedSlices` of each table."""


def split(pairs: Pairs) -> tuple[Pairs, Sparse]:
    """Ordinary (gradient, variable) pairs, and the gradients of the anchors among them."""
    dense = [pair for pair in pairs if not isinstance(pair[1], Anchor)]
    sparse: Sparse = {}
    for gradient, anchor in pairs:
        if not isinstance(anchor, Anchor) or gradient is None:
            continue
        if not isinstance(gradient, tf.IndexedSlices):
            raise ValueError(f"table {anchor.binding.name!r}: {DENSIFIED}")
        if anchor.binding in sparse:
            raise ValueError(
                f"two layers train the table {anchor.binding.name!r}: give them different names, "
                "or call one layer twice to share it"
            )
        sparse[anchor.binding] = gradient
    return dense, sparse


def scaled(gradient: Any, factor: Any) -> Any:
    """`gradient * factor`, for slices and None too."""
    if gradient is None:
        return None
    return tf.math.scalar_mul(tf.cast(factor, gradient.dtype), gradient)


def summed(slices: Any) -> Any:
    """Slices with one gradient for each id, which is what a dense gradient would hold."""
    ids, positions = tf.unique(slices.indices)
    rows = tf.math.unsorted_segment_sum(slices.values, positions, tf.size(ids))
    return tf.IndexedSlices(rows, ids)


def clips(optimizer: Any) -> bool:
    """Whether the optimizer clips in any way."""
    return bool(optimizer.clipnorm or optimizer.clipvalue or optimizer.global_clipnorm)


def clipped(optimizer: Any, sparse: Sparse, dense: list[Any]) -> tuple[Sparse, Any]:
    """Clip as the optimizer would. Also returns the factor, if any, that `dense` must take."""
    if not clips(optimizer):
        return sparse, None
    sparse = {binding: summed(slices) for binding, slices in sparse.items()}
    if limit := optimizer.global_clipnorm:
        everything = [g for g in (*dense, *sparse.values()) if g is not None]
        factor = limit / tf.maximum(tf.linalg.global_norm(everything), limit)
        return {binding: scaled(slices, factor) for binding, slices in sparse.items()}, factor
    if limit := optimizer.clipnorm:
        return {binding: tf.clip_by_norm(slices, limit) for binding, slices in sparse.items()}, None
    limit = optimizer.clipvalue
    return {binding: tf.clip_by_value(s, -limit, limit) for binding, s in sparse.items()}, None


def accumulate(binding: TableBinding, slices: Any, due: Any) -> Any:
    """Add to the table's pending gradient. Returns the total if it is `due`, else no rows."""
    ids, rows = binding.accumulator()
    with tf.device(HOST):
        joined = tf.concat([rows, slices.values], 0), tf.concat([ids, slices.indices], 0)
        total = summed(tf.IndexedSlices(*joined))
        taken = tf.where(due, tf.size(total.indices), 0)
        ids.assign(total.indices[taken:])
        rows.assign(total.values[taken:])
        return tf.IndexedSlices(total.values[:taken], total.indices[:taken])


def first_replica_only(slices: Any) -> Any:
    """Gradients that were already summed over the replicas must be pushed by only one."""
    first = tf.equal(tf.distribute.get_replica_context().replica_id_in_sync_group, 0)
    count = tf.where(first, tf.size(slices.indices), 0)
    return tf.IndexedSlices(slices.values[:count], slices.indices[:count])


def once_per_worker(push: Callable[[list[Update], Any], Any], sparse: Sparse, rate: Any) -> Any:
    """Call `push` once, with the gradients of this worker's replicas in their order."""
    strategy = tf.distribute.get_strategy()
    updates = [Update(slices.indices, slices.values) for slices in sparse.values()]
    if not tf.distribute.has_strategy() or len(strategy.extended.worker_devices) == 1:
        shortcuts = (getattr(slices, "shortcut", None) for slices in sparse.values())
        return push([short or plain for short, plain in zip(shortcuts, updates, strict=True)], rate)

    def merged(_: Any, parts: list[Any], rates: Any) -> Any:
        local = strategy.experimental_local_results
        with tf.device(HOST):
            joined = [Update(*(tf.concat(local(part), 0) for part in pair)) for pair in parts]
            return push(joined, local(rates)[0])

    parts = [(update.ids, update.gradients) for update in updates]
    return tf.distribute.get_replica_context().merge_call(merged, args=(parts, rate))


def count_iteration(optimizer: Any) -> Any:
    """What tf-keras does at the end of a step, for a model that has only tables."""

    def count(_: Any) -> Any:
        return optimizer.iterations.assign_add(1)

    return tf.distribute.get_replica_context().merge_call(count)
