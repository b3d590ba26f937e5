"""Between the engine's status codes and Python's exceptions."""

import os
from typing import Any

from embervault.ffi._engine import ffi, lib
from embervault.ffi.errors import CorruptionError, StorageError

_EXCEPTIONS: dict[int, type[Exception]] = {
    lib.EV_INVALID: ValueError,
    lib.EV_NO_MEMORY: MemoryError,
    lib.EV_CORRUPT: CorruptionError,
    lib.EV_IO: StorageError,
}


def check(status: int) -> None:
    """Raise what a status stands for, with this thread's message."""
    if status:
        raise _EXCEPTIONS.get(status, StorageError)(os.fsdecode(ffi.string(lib.ev_last_error())))


def status_of(kind: type[BaseException], error: BaseException, _traceback: Any) -> int:
    """The reverse, for an exception in a callback."""
    message = str(error) or kind.__name__
    lib.ev_set_error(message.encode(errors="replace"))
    return next((s for s, known in _EXCEPTIONS.items() if issubclass(kind, known)), int(lib.EV_IO))
