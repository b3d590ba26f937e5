"""Ports: tables as native callers reach them. See `engine/port.h`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from embervault.ffi._engine import ffi, lib
from embervault.ffi.calls import COMBINERS, Batch, Reals, Update
from embervault.ffi.status import status_of


class Port:
    """`address` is that of an `ev_port`, and is valid while this object lives."""

    def __init__(self, struct: Any, owner: object) -> None:
        self.address = int(ffi.cast("uintptr_t", struct))
        self._alive = struct, owner


class CallbackPort(Port):
    """A port onto Python callables. They get copies of the native caller's arrays."""

    def __init__(
        self,
        dim: int,
        dtype: DTypeLike,
        pull: Callable[[Batch], Reals],
        push: Callable[[Batch, Update], None],
    ) -> None:
        self.dim, self.dtype, self.pull, self.push = dim, np.dtype(dtype), pull, push
        handle = ffi.new_handle(self)
        calls = lib.port_pull, lib.port_push, ffi.addressof(lib, "ev_last_error")
        super().__init__(ffi.new("ev_port *", (handle, *calls)), handle)


def _view(start: Any, count: int, dtype: DTypeLike) -> NDArray[Any]:
    size = count * np.dtype(dtype).itemsize
    return np.frombuffer(
        ffi.buffer(ffi.cast("char *", start), size) if size else bytearray(), dtype
    )


def _copy(start: Any, count: int, dtype: DTypeLike) -> NDArray[Any] | None:
    return _view(start, count, dtype).copy() if start else None


def _batch(port: CallbackPort, struct: Any) -> Batch:
    return Batch(
        _view(struct.ids, struct.count, np.int64).copy(),
        (struct.bags if struct.offsets else struct.count,),
        _copy(struct.offsets, struct.bags + 1, np.int64),
        COMBINERS[struct.combiner],
        _copy(struct.weights, struct.count, port.dtype),
        struct.padding_id if struct.has_padding else None,
    )


def port_pull(context: Any, struct: Any, out: Any) -> int:
    port = ffi.from_handle(context)
    batch = _batch(port, struct)
    _view(out, batch.shape[0] * port.dim, port.dtype)[:] = port.pull(batch).reshape(-1)
    return 0


def port_push(context: Any, struct: Any, update: Any) -> int:
    port = ffi.from_handle(context)
    batch = _batch(port, struct)
    grads = _view(update.grads, batch.shape[0] * port.dim, port.dtype).reshape(-1, port.dim).copy()
    rate = update.learning_rate if update.has_learning_rate else None
    shows, clicks = (_copy(x, struct.count, np.float32) for x in (update.shows, update.clicks))
    port.push(batch, Update(grads, rate, shows, clicks))
    return 0


for _call in (port_pull, port_push):
    ffi.def_extern(onerror=status_of)(_call)
