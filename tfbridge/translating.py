"""Keras's initializers and optimizers as the engine's, which carry the same names."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from embervault.storage import initializers, optimizers
from embervault.storage.initializers import Initializer
from embervault.storage.optimizers import Optimizer
from embervault.tfbridge.compat import is_legacy, keras

INITIALIZERS = (
    *("Zeros", "Ones", "Constant", "RandomUniform", "RandomNormal", "TruncatedNormal"),
    *("GlorotNormal", "GlorotUniform", "HeNormal", "HeUniform", "LecunNormal", "LecunUniform"),
)
OPTIMIZERS = ("SGD", "Adagrad", "Adadelta", "Adam", "AdamW", "Adamax", "Nadam", "RMSprop", "Ftrl")


def _stock_name(kind: type, names: tuple[str, ...]) -> str | None:
    """A user's class of the same name may compute something else."""
    stock = kind.__module__.startswith(("keras.", "tf_keras.", "tensorflow."))
    return kind.__name__ if stock and kind.__name__ in names else None


def constant_matrix(initializer: Any) -> Any:
    """The matrix of a `Constant(matrix)`, which is how many models load pretrained rows."""
    is_constant = _stock_name(type(initializer), ("Constant",))
    return initializer.value if is_constant and np.ndim(initializer.value) == 2 else None


def engine_initializer(initializer: Any) -> Initializer:
    """The engine's form of anything that `embeddings_initializer` may be."""
    if isinstance(initializer, Initializer):
        return initializer
    if isinstance(initializer, dict) and "kind" in initializer:
        return Initializer.from_json(initializer)
    initializer = keras.initializers.get(initializer)
    name = _stock_name(type(initializer), INITIALIZERS)
    if name is None:
        raise ValueError(
            f"embeddings_initializer {initializer!r} cannot give one row at a time: use one of "
            f"{', '.join(INITIALIZERS)}, or pass the matrix as weights="
        )
    kind = getattr(initializers, name)
    config = initializer.get_config()
    if unknown := [key for key, value in config.items() if value and key.endswith("_axes")]:
        raise ValueError(f"embeddings_initializer cannot have {unknown[0]}: remove it")
    translated: Initializer = kind(**{f.name: config[f.name] for f in dataclasses.fields(kind)})
    return translated


def check_options(optimizer: Any) -> None:
    """Refuse the options that could never reach a table."""
    if getattr(optimizer, "use_ema", False):
        raise ValueError("use_ema would average the dense weights but not the rows: turn it off")
    if getattr(optimizer, "gradient_transformers", None):
        raise ValueError("gradient_transformers never see the rows' gradients: remove them")
    if sum(bool(getattr(optimizer, c)) for c in ("clipnorm", "clipvalue", "global_clipnorm")) > 1:
        raise ValueError("set only one of clipnorm, clipvalue and global_clipnorm")


def engine_optimizer(optimizer: Any, stock_class: type) -> Optimizer:
    """The engine's form of a Keras optimizer. Each push brings the learning rate of its step."""
    name = _stock_name(stock_class, OPTIMIZERS)
    if name is None or (name == "Nadam" and is_legacy(optimizer)):  # that one has its own schedule
        raise ValueError(
            f"tables cannot be trained with {stock_class.__module__}.{stock_class.__name__}: use "
            f"one of {', '.join(OPTIMIZERS)}, or give the tables their own optimizer, as in "
            "wrap_optimizer(optimizer, sparse=embervault.storage.Adagrad(0.05))"
        )
    kind = getattr(optimizers, name)
    with tf.init_scope():
        config = optimizer.get_config() if is_legacy(optimizer) else vars(optimizer)
        rate = config.get("learning_rate", config.get("_learning_rate"))
        arguments = {f.name: config[f.name] for f in dataclasses.fields(kind) if f.name in config}
        arguments.pop("learning_rate", None)
        if not callable(rate) and not isinstance(rate, dict):
            # The shortest decimal that gives this float32, so that 0.05 is stored as 0.05.
            arguments["learning_rate"] = float(str(np.float32(tf.convert_to_tensor(rate).numpy())))
    translated: Optimizer = kind(**arguments)
    return translated
