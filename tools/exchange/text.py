"""Writing rows as lines of text."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from embervault.storage.extras import require
from embervault.tools.exchange.formats import compression_of

pa = require("pyarrow", "files")
pc = require("pyarrow.compute", "files")


def numbers_as_text(values: NDArray[Any], separator: str) -> Any:
    """One string for each row, in the fewest digits that read back to the same bits."""
    cells = pa.array(values.reshape(-1)).cast(pa.string())
    if values.ndim == 1:
        return cells
    offsets = pa.array(range(0, values.size + 1, values.shape[1]), pa.int32())
    return pc.binary_join(pa.ListArray.from_arrays(offsets, cells), separator)


def join_lines(columns: Sequence[Any], separator: str) -> Any:
    """The bytes of a line for each row of some Arrow string arrays."""
    lines = pc.binary_join_element_wise(*columns, separator)
    whole = pa.ListArray.from_arrays([0, len(lines)], lines)
    return pc.binary_join_element_wise(pc.binary_join(whole, "\n"), "", "\n")[0].as_buffer()


def write_text(path: Path, compression: str | None, first_line: str, parts: Iterable[Any]) -> None:
    """Write `first_line`, then the results of `join_lines`."""
    with pa.output_stream(pa.OSFile(os.fsencode(path), "w"), compression=compression) as stream:
        stream.write(first_line.encode())
        for part in parts:
            stream.write(part)


@contextmanager
def open_bytes(path: Path) -> Iterator[tuple[Any, Any]]:
    """A file, and the stream of its bytes once decompressed."""
    with pa.OSFile(os.fsencode(path)) as file:
        try:
            yield file, pa.input_stream(file, compression=compression_of(path))
        except OSError as error:
            if error.errno:
                raise
            raise ValueError(f"{path} cannot be read: {error}") from None
