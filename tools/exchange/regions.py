"""Filling several parts of one file at once, past the page cache."""

import errno
import io
import mmap
import os
import zlib
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

_PAGE = mmap.PAGESIZE
_WRITES_IN_FLIGHT = 4


def _write_all(descriptor: int, data: NDArray[np.uint8], offset: int) -> None:
    while len(data):
        written = os.pwrite(descriptor, data.data, offset)
        data, offset = data[written:], offset + written


class RegionFile:
    """A file whose whole pages are written directly, on other threads.

    That is several times faster than filling fresh page-cache pages and syncing them, and it
    does not push a training job's rows out of the page cache.
    """

    def __init__(self, path: Path) -> None:
        self._plain = os.open(path, os.O_WRONLY)
        try:
            self._direct = os.open(path, os.O_WRONLY | getattr(os, "O_DIRECT", 0))
        except OSError as error:
            if error.errno != errno.EINVAL:  # The file system has no direct writes.
                os.close(self._plain)
                raise
            self._direct = os.dup(self._plain)
        self._pool = ThreadPoolExecutor(2)
        self._writes: deque[tuple[Future[None], NDArray[np.uint8]]] = deque()
        self._regions: list[Region] = []

    def region(self, offset: int, crc: int = 0) -> "Region":
        """A part of the file that starts at `offset`, and whose CRC-32 goes on from `crc`."""
        self._regions.append(Region(self, offset, crc))
        return self._regions[-1]

    def buffer(self, size: int) -> NDArray[np.uint8]:
        """Page-aligned memory that no write is using."""
        if len(self._writes) >= _WRITES_IN_FLIGHT * len(self._regions):
            write, buffer = self._writes.popleft()
            write.result()
            if len(buffer) >= size:
                return buffer
        return np.frombuffer(mmap.mmap(-1, size + _PAGE, flags=mmap.MAP_PRIVATE), np.uint8)

    def write_pages(self, buffer: NDArray[np.uint8], start: int, end: int, offset: int) -> None:
        """Start writing whole pages of a `buffer`, which the caller gives back."""
        write = self._pool.submit(_write_all, self._direct, buffer[start:end], offset)
        self._writes.append((write, buffer))

    def write(self, data: bytes, offset: int) -> None:
        """Write a few bytes anywhere."""
        _write_all(self._plain, np.frombuffer(data, np.uint8), offset)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self._pool.shutdown()
            if kind is None:
                for write, _buffer in self._writes:
                    write.result()
                for region in self._regions:
                    region.finish()
        finally:
            os.close(self._direct)
            os.close(self._plain)


class Region:
    """Bytes that follow each other in a `RegionFile`."""

    def __init__(self, file: RegionFile, offset: int, crc: int) -> None:
        self._file, self._offset, self.crc = file, offset, crc
        self._held = b""  # less than a page, which belongs at `_offset`

    def append(self, values: NDArray[Any]) -> None:
        """Add an array of any strides."""
        lead = self._offset % _PAGE  # Bytes lie in the buffer's pages as they will in the file's.
        start = lead + len(self._held)
        end = start + values.nbytes
        buffer = self._file.buffer(end)
        buffer[lead:start] = np.frombuffer(self._held, np.uint8)
        buffer[start:end].view(values.dtype).reshape(values.shape)[...] = values
        done = max(lead, end - end % _PAGE)
        first_page = min(done, _PAGE if lead else 0)
        self._file.write(buffer[lead:first_page].tobytes(), self._offset)
        self._file.write_pages(buffer, first_page, done, self._offset - lead + first_page)
        self._held = buffer[done:end].tobytes()
        self._offset += done - lead
        self.crc = zlib.crc32(buffer[start:end].data, self.crc)

    def finish(self) -> None:
        """Write the last part of a page."""
        self._file.write(self._held, self._offset)


class RegionStream(io.RawIOBase):
    """A `Region` as a file object, for a library to write to."""

    def __init__(self, region: Region) -> None:
        self._region = region

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._region.append(values := np.frombuffer(data, np.uint8))
        return len(values)
