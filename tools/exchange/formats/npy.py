"""NumPy's `.npy`: one matrix, whose row numbers are the ids."""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from embervault.tools.exchange.arrays import StoredArray, read_arrays, stream_parts
from embervault.tools.exchange.model import Incoming, ReadOptions

SUFFIXES = (".npy",)


def stored_array(
    path: Path, open_stream: Callable[[], AbstractContextManager[IO[bytes]]], size: int
) -> StoredArray:
    """The array in a stream of `size` bytes that holds a `.npy` file."""
    with open_stream() as stream:
        try:
            old = npy.read_magic(stream) == (1, 0)
            read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
            shape, by_columns, dtype = read_header(stream)
        except (ValueError, SyntaxError, TokenError) as error:
            raise ValueError(f"{path} is not a NumPy file: {error}") from None
        start = stream.tell()
    if not dtype.hasobject and size - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{path} is cut short or damaged: its size does not fit the shape {shape}")

    @contextmanager
    def open_data() -> Iterator[IO[bytes]]:
        if dtype.hasobject:
            raise ValueError(f"{path} holds pickled objects, which are never loaded; save as str")
        with open_stream() as stream:
            stream.read(start)
            yield stream

    def transposed_parts(rows: int) -> Iterator[NDArray[Any]]:
        # A zip member cannot be read out of order, so the columns go through a scratch file.
        with open_data() as stream, tempfile.TemporaryFile() as scratch:
            shutil.copyfileobj(stream, scratch)
            whole = np.memmap(scratch, dtype, "r", shape=shape, order="F")
        for first in range(0, len(whole), rows):
            yield np.ascontiguousarray(whole[first : first + rows])

    if by_columns and len(shape) > 1:
        return StoredArray(dtype, shape, transposed_parts)
    return StoredArray(dtype, shape, stream_parts(path, open_data, dtype, shape))


def read(path: Path, options: ReadOptions) -> Incoming:
    """Row `i` gets the id `i`."""
    array = stored_array(path, lambda: path.open("rb"), path.stat().st_size)
    return read_arrays(path, {"rows": array}, None, options)
