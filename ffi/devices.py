"""Devices that are written in Python. `engine/device.h` states what each call must do."""

from typing import Any, Protocol

from embervault.ffi._engine import ffi, lib
from embervault.ffi.errors import CorruptionError
from embervault.ffi.status import status_of


class Device(Protocol):
    """The engine's threads call these, some of them at the same time."""

    file: str
    """The file that holds the segments, relative to the store's folder."""

    def append(self, segment: int, offset: int, data: memoryview) -> None:
        """Add to a segment. `data` is valid only during the call."""

    def view(self, segment: int, offset: int) -> memoryview | None:
        """The bytes from `offset` to the end of its append, which the device keeps valid."""

    def sync(self) -> None:
        """Make every finished append durable."""

    def remove(self, segment: int) -> None:
        """Delete a segment, unless the store is read-only."""

    def keep_only(self, lengths: dict[int, int]) -> None:
        """Delete all but these segments, and what lies past their lengths."""

    def close(self) -> None:
        """Let go of everything. The engine has stopped."""


def _device(context: Any) -> Device:
    device: Device = ffi.from_handle(context)
    return device


def device_append(context: Any, segment: int, offset: int, data: Any, size: int, _: bool) -> int:
    _device(context).append(segment, offset, memoryview(ffi.buffer(data, size)))
    return 0


def device_view(context: Any, segment: int, offset: int, data: Any, size: Any) -> int:
    device = _device(context)
    view = device.view(segment, offset)
    if not view:
        raise CorruptionError(f"{device.file} lacks byte {offset} of segment {segment}")
    data[0], size[0] = ffi.from_buffer("uint8_t[]", view), len(view)
    return 0


def device_sync(context: Any) -> int:
    _device(context).sync()
    return 0


def device_remove(context: Any, segment: int) -> int:
    _device(context).remove(segment)
    return 0


def device_keep_only(context: Any, extents: Any, count: int) -> int:
    _device(context).keep_only({extent.number: extent.bytes for extent in extents[0:count]})
    return 0


_CALLS = (device_append, device_view, device_sync, device_remove, device_keep_only)
for _call in _CALLS:
    ffi.def_extern(onerror=status_of)(_call)


def wrap(device: Device) -> tuple[Any, object]:
    """An `ev_device`, and what must stay alive as long as it does."""
    handle, file = ffi.new_handle(device), ffi.new("char[]", device.file.encode())
    calls = [getattr(lib, call.__name__) for call in _CALLS]
    return ffi.new("ev_device *", [handle, *calls, file]), (handle, file)
