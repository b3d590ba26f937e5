"""Ids as int64, and the refusal of ids that may have been rounded on the way."""

from typing import Any

import tensorflow as tf

from embervault.tfbridge.kernels import Bags

# The number of ids from 0 up that each type holds exactly.
_EXACT = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24, "float64": 2**53}
_EXACT |= {"int8": 2**7, "uint8": 2**8, "int16": 2**15, "uint16": 2**16}
_EXACT |= {"int32": 2**31, "uint32": 2**32}
_REARRANGING = {"Identity", "Reshape", "StridedSlice", "Slice", "Squeeze", "ExpandDims", "Unpack"}


def _name(dtype: Any) -> str:
    return str(tf.as_dtype(dtype).name)


def _rounds(dtype: Any, input_dim: int | None) -> bool:
    limit = _EXACT.get(_name(dtype))
    return limit is not None and (input_dim is None or input_dim > limit)


def _refuse(dtype: Any, input_dim: int | None) -> TypeError:
    name = _name(dtype)
    return TypeError(
        f"ids reach the Embedding through {name}, which changes those above {_EXACT[name]:,} "
        f"(input_dim is {input_dim}). Keep them int64 all the way: declare "
        "keras.Input(..., dtype='int64'), as the first layer of a Sequential too"
    )


def check_declared(dtype: Any, input_dim: int | None) -> None:
    """Check the type of a symbolic input, to which Keras casts the data without a word."""
    if _name(dtype) == "string":
        raise TypeError("ids must be integers: put embervault.tfbridge.HashText() before the layer")
    if _rounds(dtype, input_dim):
        raise _refuse(dtype, input_dim)


def _check_casts(ids: Any, input_dim: int | None) -> None:
    """Follow ids up the graph, looking for int64 that was cast to something narrower."""
    while tf.is_symbolic_tensor(ids) and (ids.op.type == "Cast" or ids.op.type in _REARRANGING):
        source = ids.op.inputs[0]
        if source.dtype in (tf.int64, tf.uint64) and _rounds(ids.dtype, input_dim):
            raise _refuse(ids.dtype, input_dim)
        ids = source


def as_ids(values: Any, input_dim: int | None) -> Any:
    """A dense tensor as int64 ids."""
    values = tf.convert_to_tensor(values)
    if not values.dtype.is_integer:
        check_declared(values.dtype, input_dim)
    _check_casts(values, input_dim)
    return tf.bitcast(values, tf.int64) if values.dtype == tf.uint64 else tf.cast(values, tf.int64)


def as_bags(inputs: Any, combiner: Any, skip_zero: bool) -> tuple[Any, Bags, Any]:
    """Flat values, the bags that the last axis makes of them, and the shape of the other axes."""
    if isinstance(inputs, tf.RaggedTensor):
        return inputs.values, Bags(tf.cast(inputs.row_splits, tf.int64), combiner, skip_zero), None
    if isinstance(inputs, tf.SparseTensor):
        outer = inputs.dense_shape[:-1]
        count = tf.reduce_prod(outer)
        flat = tf.sparse.reorder(tf.sparse.reshape(inputs, [count, inputs.dense_shape[-1]]))
        offsets = tf.ragged.segment_ids_to_row_splits(flat.indices[:, 0], count, tf.int64)
        return flat.values, Bags(offsets, combiner, skip_zero), outer
    shape = tf.shape(inputs, tf.int64)
    offsets = tf.range(tf.reduce_prod(shape[:-1]) + 1) * shape[-1]
    return tf.reshape(inputs, [-1]), Bags(offsets, combiner, skip_zero), shape[:-1]
