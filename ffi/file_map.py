"""Views of a growing file that never move. Python's `mmap` cannot reach past a file's end."""

import ctypes
import mmap
import os

_WINDOW_BYTES = 1 << 30
VIEW_BYTES_MAX = 16 << 20
_MAPPED_BYTES = _WINDOW_BYTES + VIEW_BYTES_MAX

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class FileMap:
    """A read-only mapping, in windows that overlap by the longest view. A fork inherits none."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._windows: dict[int, int] = {}

    def view(self, position: int, size: int) -> memoryview:
        """Bytes that the file has, valid until `close`. Nothing is read until they are used."""
        window, offset = divmod(position, _WINDOW_BYTES)
        if window not in self._windows:
            self._windows[window] = self._map(window * _WINDOW_BYTES)
        start = self._windows[window] + offset
        return memoryview((ctypes.c_char * VIEW_BYTES_MAX).from_address(start))[:size]

    def _map(self, position: int) -> int:
        start: int = _libc.mmap(
            None, _MAPPED_BYTES, mmap.PROT_READ, mmap.MAP_SHARED, self._descriptor, position
        )
        if start == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        for advice in (mmap.MADV_RANDOM, mmap.MADV_DONTFORK):
            _libc.madvise(start, _MAPPED_BYTES, advice)
        return start

    def close(self) -> None:
        """End every view."""
        while self._windows:
            _libc.munmap(self._windows.popitem()[1], _MAPPED_BYTES)
