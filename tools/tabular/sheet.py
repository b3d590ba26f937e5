"""Opening a file as a table, and reading it in chunks of bounded size."""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from numpy.typing import NDArray

from embervault.tools.tabular.chunk import Chunk, first_true, packed
from embervault.tools.tabular.delimited import Splitter
from embervault.tools.tabular.layout import HeaderTest, Layout, column_key, find_layout

_SAMPLE_CHARACTERS = 2**20
_PARQUET_CELLS = 2**19
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}

Progress = Callable[[int, int], object]


class Sheet(ABC):
    """A table in a file."""

    path: Path
    header: tuple[str, ...] | None
    width: int
    skipped: tuple[int, ...] = ()  # lines above the table that were taken as a title

    @property
    def names(self) -> tuple[str, ...]:
        """What messages call each column: its name, or else its number from 1."""
        return tuple(name or str(i) for i, name in enumerate(self.header or [""] * self.width, 1))

    def find(self, name: str) -> int | None:
        """The column of that name, in any letter case."""
        found = [i for i, own in enumerate(self.names) if column_key(own) == column_key(name)]
        if len(found) > 1:
            raise ValueError(f"{self.path} has {len(found)} columns named {name}")
        return found[0] if found else None

    @abstractmethod
    def chunks(self, progress: Progress | None = None) -> Iterator[Chunk]:
        """The rows that are not empty. `progress` gets the bytes read, and the file's size."""


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Arrow's errors about a file's contents do not name the file."""
    try:
        yield
    except (pa.ArrowInvalid, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise ValueError(f"{path} cannot be read: {error}") from None


@contextmanager
def _open_stream(path: Path) -> Iterator[tuple[pa.NativeFile, pa.NativeFile]]:
    """The file, and the stream of its bytes once decompressed."""
    with _naming(path), pa.OSFile(os.fsencode(path)) as file:
        yield file, pa.input_stream(file, compression=_CODECS.get(path.suffix.lower()))


class _ParquetSheet(Sheet):
    def __init__(self, path: Path) -> None:
        self.path = path
        with _open_stream(path) as (file, _):
            self.header = tuple(pyarrow.parquet.read_schema(file).names)
        self.width = len(self.header)

    def chunks(self, progress: Progress | None = None) -> Iterator[Chunk]:
        with _open_stream(self.path) as (file, _):
            source = pyarrow.parquet.ParquetFile(file, buffer_size=2**18, pre_buffer=False)
            done, size = 0, file.size()
            for batch in source.iter_batches(_PARQUET_CELLS // self.width + 1, use_threads=False):
                numbers = np.arange(done + 1, done + 1 + len(batch))
                done += len(batch)
                if progress:
                    progress(size * done // source.metadata.num_rows, size)
                yield Chunk(self.path, self.names, batch.columns, numbers, "row")


class _TextSheet(Sheet):
    def __init__(self, path: Path, layout: Layout) -> None:
        self.path, self._layout = path, layout
        self.header, self.width, self.skipped = layout.header, layout.width, layout.skipped

    def chunks(self, progress: Progress | None = None) -> Iterator[Chunk]:
        layout = self._layout
        names = self.names + tuple(str(i + 1) for i in range(layout.width, layout.fields))
        with _open_stream(self.path) as (file, stream):
            for cells in Splitter(self.path, layout).split(stream):
                if progress:
                    progress(file.tell(), file.size())
                chunk = Chunk(self.path, names, cells.columns, cells.lines, decimal=layout.decimal)
                if len(chunk := self._without_empty(chunk)):
                    yield chunk

    def _without_empty(self, chunk: Chunk) -> Chunk:
        def filled(column: int) -> NDArray[np.bool_]:
            return np.diff(packed(chunk.text(column))[0]) > 0

        for column in range(self.width, self._layout.fields):
            if (row := first_true(filled(column))) is not None:
                raise chunk.cell_error(row, column, f"but the table has {self.width} columns")
        keep = np.zeros(len(chunk), bool)
        for column in range(self.width):
            keep |= filled(column)
            if keep.all():
                break
        columns = chunk.columns[: self.width]
        if not keep.all():
            columns = [cells.filter(keep) for cells in columns]
        return Chunk(self.path, self.names, columns, chunk.lines[keep], decimal=chunk.decimal)


def open_sheet(
    path: str | os.PathLike[str],
    *,
    separator: str | None = None,
    quoted: bool = True,
    skip_lines: int = 0,
    is_header: HeaderTest | None = None,
    header_with: str | None = None,
    width_min: int = 1,
) -> Sheet:
    """Open Parquet, or UTF-8 text that may be compressed. The options apply to text.

    Args:
        separator: By default, the one of tab, semicolon, comma and bar that fits best.
        quoted: Whether double quotes enclose cells.
        skip_lines: Lines at the top that the caller has read.
        is_header: Whether the first row's cells are a header. By default, if none is a number.
        header_with: A column name. The first row that holds it is the header, if any does.
        width_min: Empty columns at the end of every line are dropped, down to this many.
    """
    path = Path(path)
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    with path.open("rb") as file:
        if file.read(4) == b"PAR1" and file.read(1) < b" ":
            return _ParquetSheet(path)
    with _open_stream(path) as (_, stream):
        text = io.TextIOWrapper(stream, "utf-8-sig", errors="replace", newline="")
        sample = text.read(_SAMPLE_CHARACTERS)
    if sample.count("\0") > len(sample) // 4 or sample.count("\ufffd") > len(sample) // 4:
        raise ValueError(f"{path} is neither UTF-8 text nor Parquet; save it as one of them")
    layout = find_layout(
        path,
        sample,
        separator=separator,
        quoted=quoted,
        skip_lines=skip_lines,
        is_header=is_header,
        header_with=header_with,
        width_min=width_min,
    )
    return _TextSheet(path, layout)
