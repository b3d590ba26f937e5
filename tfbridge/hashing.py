"""`embervault.storage.hash_text` in stock ops, so that exported models hash strings too."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from embervault.storage import hash_text
from embervault.tfbridge.compat import keras, serializable, unconverted


def signed(number: int) -> int:
    """The int64 with the low 64 bits of `number`. TensorFlow's uint64 lacks too many ops."""
    return (number + 2**63) % 2**64 - 2**63


GOLDEN = signed(0x9E3779B97F4A7C15)


def shift_right(bits: Any, count: int) -> Any:
    """The unsigned shift of an int64."""
    places, kept = tf.constant(count, tf.int64), tf.constant(2 ** (64 - count) - 1, tf.int64)
    return tf.bitwise.bitwise_and(tf.bitwise.right_shift(bits, places), kept)


def mix(bits: Any) -> Any:
    """SplitMix64's finaliser."""
    for count, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits = tf.bitwise.bitwise_xor(bits, shift_right(bits, count)) * signed(factor)
    return tf.bitwise.bitwise_xor(bits, shift_right(bits, 31))


def _hash_dense(strings: Any, salt: str | Sequence[str]) -> Any:
    salts = [salt] if isinstance(salt, str) else list(salt)
    keys = tf.constant(hash_text(salts), shape=[] if isinstance(salt, str) else None)
    keys = tf.reshape(tf.broadcast_to(keys, tf.shape(strings)), [-1])
    flat = tf.reshape(strings, [-1])
    lengths = tf.cast(tf.strings.length(flat), tf.int64)
    # Each string is padded to its own next word, so one long string costs only its length.
    padding = tf.gather([b"\0" * count for count in range(8)], -lengths % 8)
    joined = tf.strings.reduce_join(tf.stack([flat, padding], 1))
    words = tf.io.decode_raw(joined, tf.int64, little_endian=True)
    places = tf.ragged.range((lengths + 7) // 8)
    owners = places.value_rowids()
    terms = mix(words + tf.gather(keys, owners) + (places.values + 1) * GOLDEN)
    sums = tf.math.unsorted_segment_sum(terms, owners, tf.size(flat))
    ids = tf.reshape(mix(keys + lengths * GOLDEN + sums), tf.shape(strings))
    return tf.ensure_shape(ids, strings.shape)


def hash_strings(strings: Any, salt: str | Sequence[str] = "") -> Any:
    """The int64 ids that `hash_text` gives, for a dense, ragged or sparse tensor of strings.

    With a list of salts, each column of the last axis takes its own.
    """
    if isinstance(strings, tf.RaggedTensor):
        return strings.with_flat_values(_hash_dense(strings.flat_values, salt))
    if isinstance(strings, tf.SparseTensor):
        return strings.with_values(_hash_dense(strings.values, salt))
    strings = tf.convert_to_tensor(strings, dtype_hint=tf.string)
    if strings.dtype != tf.string:
        raise TypeError(f"hash_strings takes strings, not {strings.dtype.name}")
    return _hash_dense(strings, salt)


@serializable
class HashText(keras.layers.Layer):
    """`hash_strings` as a layer, for an `Embedding` whose `input_dim` is None."""

    def __init__(self, salt: str | Sequence[str] = "", **kwargs: Any) -> None:
        super().__init__(**kwargs | {"autocast": False})
        self.salt = salt if isinstance(salt, str) else tuple(salt)
        self.supports_jit = False
        self._convert_input_args, self._allow_non_tensor_positional_args = False, True

    @unconverted
    def call(self, inputs: Any) -> Any:
        return hash_strings(inputs, self.salt)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def compute_output_spec(self, inputs: Any) -> Any:
        kinds = {kind: True for kind in ("ragged", "sparse") if getattr(inputs, kind, False)}
        return keras.KerasTensor(inputs.shape, "int64", **kinds)

    def get_config(self) -> dict[str, Any]:
        config: dict[str, Any] = super().get_config()
        return config | {"salt": self.salt if isinstance(self.salt, str) else list(self.salt)}
