"""The layer."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from embervault.storage import Lifecycle, Zeros
from embervault.storage.protocol import Combiner, StoreLike, TableLike
from embervault.storage.spec import TableSpec
from embervault.tfbridge import ids as id_checks
from embervault.tfbridge import opening, saving
from embervault.tfbridge.anchor import add_anchor
from embervault.tfbridge.checkpointing import TrackedTable
from embervault.tfbridge.compat import KERAS_3, keras, layers_of, serializable, unconverted
from embervault.tfbridge.kernels import COMBINERS, Bags
from embervault.tfbridge.tables import TableBinding
from embervault.tfbridge.temporary import chosen_store
from embervault.tfbridge.translating import constant_matrix, engine_initializer

_UNSUPPORTED = ("lora_rank", "lora_alpha", "quantization_config", "sparse")


@serializable
class Embedding(keras.layers.Layer):
    """`keras.layers.Embedding`, with its rows in a store.

    Args:
        input_dim: Ids run from 0 to `input_dim - 1`; with None, any int64 is an id.
        embeddings_regularizer: Applies to each distinct row of a lookup, not to the whole table.
        weights: The rows of a new table. A table that has rows already keeps them.
        store: Where the table lives. By default, a temporary store that ends with the process.
        table: The table's name in `store`; by default the layer's.
        combiner: Pool the last axis by "sum", "mean" or "sqrtn". `mask_zero` then skips id 0.
        lifecycle: When ids gain and lose their rows.
        table_dtype: "float16" or "bfloat16" stores the weights in half the space.
    """

    built: bool

    def __init__(
        self,
        input_dim: int | None,
        output_dim: int,
        embeddings_initializer: Any = "uniform",
        embeddings_regularizer: Any = None,
        embeddings_constraint: None = None,
        mask_zero: bool = False,
        weights: Any = None,
        *,
        store: StoreLike | None = None,
        table: str | None = None,
        combiner: Combiner | None = None,
        lifecycle: Lifecycle | None = None,
        table_dtype: str | None = None,
        **kwargs: Any,
    ) -> None:
        _check_arguments(embeddings_constraint, combiner, store, kwargs)
        if not KERAS_3 and "input_length" in kwargs:
            kwargs.setdefault("input_shape", (kwargs["input_length"],))
        kwargs.pop("input_length", None)
        super().__init__(**kwargs | {"autocast": False})
        self.input_dim, self.output_dim, self.combiner = input_dim, output_dim, combiner
        self.embeddings_regularizer = keras.regularizers.get(embeddings_regularizer)
        self.mask_zero, self.supports_masking = mask_zero, True
        self.supports_jit = False
        self._table_argument = table

        if (matrix := constant_matrix(embeddings_initializer)) is not None:
            embeddings_initializer, weights = Zeros(), matrix if weights is None else weights
        if weights is not None:
            listed = isinstance(weights, list) and len(weights) == 1 and np.ndim(weights[0]) == 2
            weights = opening.check_matrix(weights[0] if listed else weights, input_dim, output_dim)
            if input_dim is not None:  # no id is left for the initializer
                embeddings_initializer = Zeros()
        wide = self.dtype_policy.variable_dtype == "float64"
        spec = TableSpec(
            output_dim,
            table_dtype or ("float64" if wide else "float32"),
            initializer=engine_initializer(embeddings_initializer),
            vocabulary_size=input_dim,
            lifecycle=lifecycle,
        )
        store = chosen_store() if store is None else store
        self.binding = self._open(store, spec, table or kwargs.get("name"), embeddings_initializer)
        self.rows = TrackedTable(self.binding)
        if weights is not None and not len(self.table):
            self.set_weights([weights])

    def _open(
        self, store: StoreLike | None, spec: TableSpec, name: str | None, initializer: Any
    ) -> TableBinding:
        if store is not None:
            self._table_argument = name or opening.next_automatic_name(store)
            return opening.open_stored(store, self._table_argument, spec)
        # An automatic name would give another seed at each rebuild; Keras's own seed repeats.
        by_keras = name is None and not isinstance(initializer, dict | type(spec.initializer))
        drawn = getattr(keras.initializers.get(initializer), "seed", None) if by_keras else None
        return opening.open_temporary(name or self.name, spec, drawn)

    @property
    def store(self) -> StoreLike:
        """The store that holds the table."""
        return self.binding.store

    @property
    def table(self) -> TableLike:
        """The rows. Loading weights replaces this object, so ask again afterwards."""
        return self.binding.table

    @unconverted
    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if type(inputs).__name__.endswith("KerasTensor"):
            id_checks.check_declared(inputs.dtype, self.input_dim)
        return super().__call__(inputs, *args, **kwargs)

    def build(self, input_shape: Any = None) -> None:
        if not self.built:
            self.anchor = add_anchor(self, self.binding)
        self.built = True

    @unconverted
    def call(self, inputs: Any) -> Any:
        if self.combiner:
            return self._pool(inputs)
        if isinstance(inputs, tf.RaggedTensor):
            return inputs.with_flat_values(self._look_up(inputs.flat_values))
        is_sparse = isinstance(inputs, tf.SparseTensor)
        return self._look_up(tf.sparse.to_dense(tf.sparse.reorder(inputs)) if is_sparse else inputs)

    def _pool(self, inputs: Any) -> Any:
        if isinstance(inputs, tf.RaggedTensor) and inputs.shape.rank > 2:
            return inputs.with_values(self._pool(inputs.values))
        values, bags, outer = id_checks.as_bags(inputs, self.combiner, self.mask_zero)
        rows = self._look_up(values, bags)
        if outer is not None:
            rows = tf.reshape(rows, tf.concat([outer, [self.output_dim]], 0))
        rows.set_shape(inputs.shape[:-1].concatenate([self.output_dim]))
        return rows

    def _look_up(self, values: Any, bags: Bags | None = None) -> Any:
        ids = id_checks.as_ids(values, self.input_dim)
        pull = functools.partial(self.binding.lookup, anchor=self.anchor)
        if self.embeddings_regularizer is not None and self.trainable:
            distinct = tf.unique(tf.reshape(ids, [-1])).y
            self.add_loss(tf.convert_to_tensor(self.embeddings_regularizer(pull(distinct))))
        return tf.cast(pull(ids, bags=bags), self.compute_dtype)

    @unconverted
    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        if not self.mask_zero or self.combiner:
            return None
        if isinstance(inputs, tf.SparseTensor):
            inputs = tf.sparse.to_dense(tf.sparse.reorder(inputs))
        symbolic = KERAS_3 and isinstance(inputs, keras.KerasTensor)
        return (keras.ops if symbolic else tf).not_equal(inputs, 0)

    def compute_output_shape(self, input_shape: Any) -> Any:
        shape = (*(input_shape[:-1] if self.combiner else input_shape), self.output_dim)
        return shape if KERAS_3 else tf.TensorShape(shape)

    def compute_output_spec(self, inputs: Any) -> Any:
        shape = self.compute_output_shape(inputs.shape)
        ragged = {"ragged": True} if getattr(inputs, "ragged", False) and len(shape) > 2 else {}
        return keras.KerasTensor(shape, self.compute_dtype, **ragged)

    def get_weights(self) -> list[Any]:
        """The whole matrix, as from the stock layer. Without an `input_dim` there is none."""
        if self.input_dim is None:
            raise ValueError("a layer without input_dim has no matrix: read layer.table.scan()")
        return [self.table.pull(np.arange(self.input_dim))]

    def set_weights(self, weights: list[Any]) -> None:
        """Set the rows of ids 0, 1, 2... from one matrix."""
        if len(weights) != 1:
            raise ValueError(f"pass a list of one matrix, not of {len(weights)} items")
        matrix = opening.check_matrix(weights[0], self.input_dim, self.output_dim)
        with saving.replacing_rows(self.binding):
            opening.assign_matrix(self.table, matrix)

    def save_own_variables(self, store: Any) -> None:
        saving.save_to_keras(self.binding, store)

    def load_own_variables(self, store: Any) -> None:
        if list(store.keys()) == ["0"]:  # saved by the stock layer
            self.set_weights([store["0"]])
        else:
            saving.load_from_keras(self.binding, store)

    def get_config(self) -> dict[str, Any]:
        spec, regularizer = self.table.spec, self.embeddings_regularizer
        config: dict[str, Any] = super().get_config()
        return config | {
            "input_dim": self.input_dim,
            "output_dim": self.output_dim,
            "embeddings_initializer": spec.initializer.to_json(),
            "embeddings_regularizer": regularizer and keras.regularizers.serialize(regularizer),
            "mask_zero": self.mask_zero,
            "table": self._table_argument,
            "combiner": self.combiner,
            "lifecycle": spec.lifecycle and spec.lifecycle.to_json(),
            "table_dtype": spec.dtype,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Embedding":
        lifecycle = config.get("lifecycle")
        config = config | {"lifecycle": lifecycle and Lifecycle.from_json(lifecycle)}
        return cls(**config)


def _check_arguments(constraint: Any, combiner: Any, store: Any, kwargs: dict[str, Any]) -> None:
    options = {"embeddings_constraint": constraint} | {k: kwargs.pop(k, None) for k in _UNSUPPORTED}
    for name, value in options.items():
        if value:
            raise ValueError(f"an EmberVault Embedding has no {name}: remove it")
    if combiner is not None and combiner not in COMBINERS:
        raise ValueError(f"combiner must be None or one of {COMBINERS}, not {combiner!r}")
    if store is not None and not hasattr(store, "open_table"):
        raise TypeError(f"store must be an open Store, not {type(store).__name__}")


def bindings_of(model: Any) -> list[TableBinding]:
    """The tables of all the model's layers, each once."""
    layers = [layer for layer in layers_of(model) if isinstance(layer, Embedding)]
    return list(dict.fromkeys(layer.binding for layer in layers))
