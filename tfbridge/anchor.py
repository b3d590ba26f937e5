"""The weight of shape (0, dim) that stands for a table among a model's variables.

Keras treats it as any other variable, so here it notices the uses that would lose the rows.
"""

import functools
from typing import Any, NoReturn

import numpy as np

from embervault.tfbridge.compat import KERAS_3, keras_frames
from embervault.tfbridge.snapshots import Snapshot, restore_snapshot
from embervault.tfbridge.tables import TableBinding

UNWRAPPED = (
    "a plain Keras optimizer cannot train an EmberVault Embedding: use "
    "embervault.tfbridge.wrap_optimizer(optimizer), or set the layer's trainable to False"
)
_OLD_FORMAT = (
    "the old HDF5 format cannot hold the rows of an EmberVault Embedding: "
    "use a file name that ends in .keras or .weights.h5"
)


class _Unwrapped:
    """The anchor's constraint. Only an optimizer that was not wrapped ever applies it."""

    def __call__(self, _: Any) -> NoReturn:
        raise ValueError(UNWRAPPED)

    def __repr__(self) -> str:
        return UNWRAPPED


def _refuse_old_format() -> None:
    modules = (frame.f_globals["__name__"] for frame in keras_frames())
    if any(module.endswith(("hdf5_format", "h5_format")) for module in modules):
        raise ValueError(_OLD_FORMAT)


def _refuse_plain_optimizer() -> None:
    """In eager mode an update fails obscurely before the constraint can explain."""
    for frame in keras_frames():
        if frame.f_code.co_name in ("apply", "apply_gradients"):
            optimizer = frame.f_locals.get("self")
            if not hasattr(getattr(optimizer, "inner_optimizer", optimizer), "stock_class"):
                raise ValueError(UNWRAPPED)


class Anchor:
    """Mixed into the class of the variable that Keras made."""

    binding: TableBinding
    constraint = _Unwrapped()

    def numpy(self) -> Snapshot:
        """What `get_weights` holds: an empty array, tied to a copy of the rows on disk."""
        _refuse_old_format()
        return Snapshot.of(self.binding)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        _refuse_old_format()
        return np.zeros((0, self.binding.dim), self.binding.dtype.as_numpy_dtype)

    def assign(self, value: Any, *args: Any, **kwargs: Any) -> Any:
        """What `set_weights` calls."""
        if isinstance(value, np.ndarray):
            _refuse_old_format()
            restore_snapshot(self.binding, value)
        return super().assign(value, *args, **kwargs)  # type: ignore[misc]


def _watched(name: str, original: Any) -> property:
    def read(variable: Any) -> Any:
        _refuse_plain_optimizer()
        return original.fget(variable)

    return property(read, original.fset, doc=f"`{name}`, which optimizers read before updating.")


@functools.cache
def _anchor_class(kind: type) -> type:
    name = "overwrite_with_gradient" if KERAS_3 else "_shared_name"
    original = getattr(kind, name, None)
    members = {name: _watched(name, original)} if isinstance(original, property) else {}
    return type(kind.__name__, (Anchor, kind), members)


def add_anchor(layer: Any, binding: TableBinding) -> Any:
    """Give `layer` the anchor of `binding`'s table."""
    no_autocast = {"autocast" if KERAS_3 else "experimental_autocast": False}
    shape, dtype = (0, binding.dim), binding.dtype.name
    anchor = layer.add_weight(
        name="embeddings", shape=shape, dtype=dtype, initializer="zeros", **no_autocast
    )
    kind: type = type(anchor)
    anchor.__class__ = _anchor_class(kind)
    anchor.binding = binding
    return anchor
