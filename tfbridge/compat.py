"""The Keras that `tf.keras` stands for, and what differs between Keras 3 and tf-keras."""

import importlib
import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

import tensorflow as tf

KERAS_3 = hasattr(tf.keras, "ops")
keras: Any = importlib.import_module("keras" if KERAS_3 else "tf_keras")

if KERAS_3 and keras.backend.backend() != "tensorflow":
    raise ImportError("embervault.tfbridge needs Keras on TensorFlow: set KERAS_BACKEND=tensorflow")

Function = TypeVar("Function", bound=Callable[..., Any])
HOST = "/device:CPU:0"
serializable = keras.utils.register_keras_serializable("embervault")


def unconverted(function: Function) -> Function:
    """Keep AutoGraph out. Its own decorator hides the signature, which tf-keras reads."""
    vars(function)["autograph_info__"] = None
    return function


def layers_of(model: Any) -> list[Any]:
    """`model` and every layer inside it, each once, parents first."""
    return list(model._flatten_layers())


def tf_variable(variable: Any) -> Any:
    """The `tf.Variable` behind a Keras variable."""
    return variable if isinstance(variable, tf.Variable) else variable.value


def is_legacy(optimizer: Any) -> bool:
    """Whether it is one of tf-keras's `optimizers.legacy`."""
    return hasattr(optimizer, "_create_all_weights")


def build_optimizer(optimizer: Any, variables: list[Any]) -> None:
    """Create the optimizer's variables, unless it has them."""
    with tf.init_scope():
        if is_legacy(optimizer):
            optimizer._create_all_weights(variables)
        elif not KERAS_3 or not optimizer.built:
            optimizer.build(variables)


def keras_frames() -> Iterator[FrameType]:
    """The calls inside Keras that led here, innermost first.

    Keras hands its hooks too little: not the archive being saved, nor the data being fitted.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith(("keras.", "tf_keras.")):
            yield frame
