"""The variables that live outside the tables, as bytes."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from embervault.tfbridge.anchor import Anchor
from embervault.tfbridge.compat import KERAS_3, layers_of, tf_variable

Layout = list[tuple[str, list[int]]]
"""The dtype and shape of each variable."""


def local_variables(variables: Iterable[Any]) -> list[Any]:
    """Each variable once, without anchors; each replica's own where replicas differ."""
    found: dict[int, Any] = {}
    for variable in variables:
        if not isinstance(variable, Anchor):
            variable = tf_variable(variable)
            per_replica = variable.synchronization == tf.VariableSynchronization.ON_READ
            parts = getattr(variable, "values", [variable]) if per_replica else [variable]
            found |= {id(part): part for part in parts}
    return list(found.values())


def model_variables(model: Any) -> list[Any]:
    """Weights and random states, in an order that does not depend on which layers are frozen."""
    variables = []
    for layer in reversed(layers_of(model)):
        variables += layer.variables if KERAS_3 else layer.weights
        generator = getattr(getattr(layer, "_random_generator", None), "_generator", None)
        variables += [generator.state] if generator else []
    of_metrics = {id(variable) for variable in metric_variables(model)}
    return [variable for variable in local_variables(variables) if id(variable) not in of_metrics]


def metric_variables(model: Any) -> list[Any]:
    """The running totals of the present epoch."""
    return local_variables(v for metric in model.metrics for v in metric.variables)


def optimizer_variables(optimizer: Any) -> list[Any]:
    """Slots, counters, the learning rate and the loss scale."""
    if KERAS_3:
        return local_variables(optimizer.variables)
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    others = [inner.learning_rate]
    if getattr(optimizer, "dynamic", False):
        others += [optimizer._loss_scale.current_loss_scale, optimizer.dynamic_counter]
    return local_variables([*inner.variables(), *(v for v in others if isinstance(v, tf.Variable))])


def pack(variables: list[Any]) -> tuple[Layout, bytes]:
    """The variables' present values."""
    arrays = [np.asarray(variable.numpy()) for variable in variables]
    layout = [(v.dtype.name, list(array.shape)) for v, array in zip(variables, arrays, strict=True)]
    return layout, b"".join(array.tobytes() for array in arrays)


def check_layout(what: str, variables: list[Any], layout: Layout) -> None:
    """Raise unless values of `layout` fit the variables."""
    advice = "resume with the model and optimizer that the run began with, or use a new store"
    if len(layout) != len(variables):
        raise ValueError(
            f"the checkpoint has {len(layout)} {what} variables, but this run has "
            f"{len(variables)}: {advice}"
        )
    for variable, (dtype, shape) in zip(variables, layout, strict=True):
        if dtype != variable.dtype.name or not variable.shape.is_compatible_with(shape):
            raise ValueError(
                f"{what} variable {variable.name} is {variable.dtype.name} {variable.shape}, but "
                f"{dtype} {tuple(shape)} in the checkpoint: {advice}"
            )


def unpack(variables: list[Any], layout: Layout, data: bytes) -> None:
    """Assign what `pack` gave."""
    offset = 0
    for variable, (_, shape) in zip(variables, layout, strict=True):
        count = int(np.prod(shape))
        array = np.frombuffer(data, variable.dtype.as_numpy_dtype, count, offset)
        variable.assign(array.reshape(shape))
        offset += array.nbytes
