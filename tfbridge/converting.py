"""`convert_model`: an existing model with its large embeddings in a store."""

import warnings
from typing import Any

from embervault.storage import Zeros
from embervault.storage.protocol import StoreLike
from embervault.tfbridge.compat import KERAS_3, keras, layers_of
from embervault.tfbridge.embedding import Embedding
from embervault.tfbridge.opening import is_automatic, next_automatic_name
from embervault.tfbridge.recovery import saved_state
from embervault.tfbridge.temporary import chosen_store

_KEPT_SETTINGS = ("name", "trainable", "dtype", "activity_regularizer", "batch_input_shape")


def convert_model(model: Any, store: StoreLike | None = None, *, min_rows: int = 1000) -> Any:
    """A copy of a Functional or Sequential model, with the same weights. Compile it afresh.

    Each `keras.layers.Embedding` of at least `min_rows` rows, in nested models too, becomes an
    EmberVault `Embedding`. Its regularizer then applies only to the rows that are looked up. A
    table that `store` already has keeps its rows, so a script can convert and then resume.
    """
    if not _is_graph(model):
        raise TypeError(
            "convert_model takes a Functional or Sequential model: in a subclassed one, put "
            "embervault.tfbridge.Embedding in place of keras.layers.Embedding"
        )
    converter = _Converter(chosen_store() if store is None else store, min_rows)
    converted = converter.clone(model)
    converter.copy_weights()
    if len(converted.weights) != len(model.weights) and model.built:
        raise ValueError(
            "layers of this model share weights in a way that a copy would break: put "
            "embervault.tfbridge.Embedding in place of keras.layers.Embedding yourself"
        )
    if left := [layer.name for layer in layers_of(converted) if converter.is_large(layer)]:
        message = f"{left} stay dense, as they are subclassed, or inside a custom layer"
        warnings.warn(f"{message}: use embervault.tfbridge.Embedding there", stacklevel=2)
    return converted


def _is_graph(layer: Any) -> bool:
    kinds = {kind.__name__ for kind in type(layer).__mro__}
    return isinstance(layer, keras.Model) and bool(kinds & {"Functional", "Sequential"})


class _Converter:
    def __init__(self, store: StoreLike | None, min_rows: int) -> None:
        self._store, self._min_rows = store, min_rows
        self._clones: dict[int, Any] = {}
        self._to_fill: list[tuple[Any, Any]] = []
        self._table_names: set[str] = set()

    def is_large(self, layer: Any) -> bool:
        return isinstance(layer, keras.layers.Embedding) and layer.input_dim >= self._min_rows

    def clone(self, layer: Any) -> Any:
        """Each layer is cloned once, so that sharing survives."""
        if id(layer) not in self._clones:
            self._clones[id(layer)] = self._clone(layer)
        return self._clones[id(layer)]

    def _clone(self, layer: Any) -> Any:
        if _is_graph(layer):
            return self._clone_graph(layer)
        if type(layer) is keras.layers.Embedding and self.is_large(layer):
            return self._convert(layer)
        if isinstance(layer, keras.layers.InputLayer):
            return type(layer).from_config(layer.get_config())
        stateless = getattr(layer, "built", True) and not getattr(layer, "variables", None)
        if stateless or any(isinstance(inner, Embedding) for inner in layers_of(layer)):
            return layer
        clone = type(layer).from_config(layer.get_config())
        self._to_fill.append((layer, clone))
        return clone

    def _clone_graph(self, model: Any) -> Any:
        if not KERAS_3:
            clone = keras.models.clone_model(model, clone_function=self.clone)
        elif isinstance(model, keras.Sequential):
            clone = keras.Sequential(
                [self.clone(layer) for layer in model._layers], name=model.name
            )
        else:
            # Through an uncompiled view, and on the same inputs: a clone's forget being ragged.
            view = keras.Model(model.input, model.output, name=model.name)
            clone = keras.models.clone_model(view, model.input, clone_function=self.clone)
        if not model.trainable:
            clone.trainable = False
        return clone

    def _convert(self, layer: Any) -> Embedding:
        config = layer.get_config()
        unsupported = {name: config.get(name) for name in ("lora_rank", "quantization_config")}
        converted = Embedding(
            layer.input_dim,
            layer.output_dim,
            Zeros() if layer.built else layer.embeddings_initializer,
            layer.embeddings_regularizer,
            layer.embeddings_constraint,
            layer.mask_zero,
            store=self._store,
            table=self._table_name(layer.name),
            **{name: config[name] for name in _KEPT_SETTINGS if name in config},
            **unsupported,
        )
        if not len(converted.table):
            if layer.built:
                converted.set_weights(layer.get_weights())
        elif not saved_state(converted.store):
            message = f"table {converted.table.name!r} keeps the rows that it has in the store"
            warnings.warn(f"{message}: to take the model's instead, use a new store", stacklevel=1)
        return converted

    def _table_name(self, name: str) -> str:
        """Layers of different nested models may have the same name."""
        if self._store is not None and is_automatic(name):
            name = next_automatic_name(self._store)
        while name in self._table_names:
            name += "_"
        self._table_names.add(name)
        return name

    def copy_weights(self) -> None:
        for layer, clone in self._to_fill:
            if not layer.built:
                continue
            if not clone.built:
                clone.build_from_config(layer.get_build_config())
            if hasattr(layer, "get_vocabulary"):
                clone.set_vocabulary(layer.get_vocabulary())
            else:
                clone.set_weights(layer.get_weights())
            for source, target in zip(layers_of(layer), layers_of(clone), strict=False):
                _copy_other_state(source, target)


def _copy_other_state(source: Any, target: Any) -> None:
    if source.trainable != target.trainable:
        target.trainable = source.trainable
    if hasattr(target, "finalize_state"):  # Normalization derives constants from its weights
        target.finalize_state()
