"""The two C ops, and the gradient of a pull."""

from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from embervault.storage.protocol import Combiner

COMBINERS: tuple[Combiner, ...] = ("sum", "mean", "sqrtn")
DENSIFIED = (
    "the gradient of an EmberVault Embedding was made dense, which loses its rows. Look ids up "
    "outside tf.while_loop and tf.recompute_grad, leave the layer's weight out of penalties (use "
    "embeddings_regularizer), and give its gradient unchanged to a wrap_optimizer(...) optimizer"
)

_library = tf.load_op_library(str(Path(__file__).with_name("_ops.abi3.so")))
if not hasattr(_library, "ember_vault_pull"):
    raise ImportError(f"EmberVault's ops could not register with TensorFlow {tf.__version__}")
pull_op = _library.ember_vault_pull
push_op = _library.ember_vault_push


class Bags(NamedTuple):
    """How flat ids are pooled: bag `i` is `ids[offsets[i]:offsets[i + 1]]`."""

    offsets: Any
    combiner: Combiner
    skip_zero: bool

    def spread(self, ids: Any, dtype: Any) -> tuple[Any, Any, Any]:
        """The ids that count, the bag of each, and a column of its share in that bag."""
        bag_of = tf.ragged.row_splits_to_segment_ids(self.offsets, out_type=tf.int64)
        if self.skip_zero:
            counted = tf.not_equal(ids, 0)
            ids, bag_of = tf.boolean_mask(ids, counted), tf.boolean_mask(bag_of, counted)
        shares = tf.ones_like(ids, dtype)[:, None]
        if self.combiner != "sum":
            sizes = tf.math.unsorted_segment_sum(shares, bag_of, tf.size(self.offsets) - 1)
            shares /= tf.gather(sizes if self.combiner == "mean" else tf.sqrt(sizes), bag_of)
        return ids, bag_of, shares


def pooling_arguments(bags: Bags | None) -> dict[str, Any]:
    """The arguments by which either op pools, or does not."""
    if bags is None:
        return {"offsets": []}
    combiner = COMBINERS.index(bags.combiner)
    return {"offsets": [bags.offsets], "combiner": combiner, "skip_zero": int(bags.skip_zero)}


class Update(NamedTuple):
    """What one push takes: a gradient for each id, or for each bag."""

    ids: Any
    gradients: Any
    bags: Bags | None = None


class RowGradient(tf.IndexedSlices):
    """The gradient of one pull. Whatever changes it makes plain slices, without the shortcut."""

    shortcut: Update | None = None


def _refuse_dense(slices: RowGradient, *_: Any, **__: Any) -> Any:
    if tf.executing_eagerly():
        raise ValueError(DENSIFIED)
    # A graph would swallow the message. The optimizer refuses this tensor, and so does running it.
    with tf.control_dependencies([tf.debugging.Assert(False, [DENSIFIED])]):
        return tf.identity(slices.values[:0])


tf.register_tensor_conversion_function(RowGradient, _refuse_dense, priority=0)


@tf.RegisterGradient("EmberVaultPull")
def _pull_gradient(op: Any, gradient: Any) -> list[Any]:
    """Pure, so that the tape joins shared lookups and an unapplied gradient changes nothing."""
    _, _, anchor, ids, *offsets = op.inputs
    gradient = tf.convert_to_tensor(gradient)
    shape = tf.constant(anchor.shape.as_list())
    if offsets:
        bags = Bags(offsets[0], COMBINERS[op.get_attr("combiner")], bool(op.get_attr("skip_zero")))
        counted, bag_of, shares = bags.spread(ids, gradient.dtype)
        slices = RowGradient(tf.gather(gradient, bag_of) * shares, counted, shape)
        slices.shortcut = Update(ids, gradient, bags)
    else:
        rows = tf.reshape(gradient, [-1, anchor.shape[1]])
        slices = RowGradient(rows, tf.reshape(ids, [-1]), shape)
    return [None, None, slices, None, *(None for _ in offsets)]
