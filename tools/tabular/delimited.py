"""Splitting delimited text into cells.

Arrow splits a block whose every line is one whole row. Any other block (a cell of several lines,
a line of spaces, a mistake) goes to the `csv` module, which is slower but counts lines.
"""

import codecs
import csv
import io
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from embervault.tools.tabular.layout import Layout, csv_reader

BLOCK_BYTES = 2**21  # also the longest row


class Cells(NamedTuple):
    """The rows of one block."""

    columns: list[pa.Array]
    lines: NDArray[np.int64]  # where each row starts
    next_line: int
    left_over: bytes = b""  # a last row that may go on in the next block


def _count_lines(text: bytes) -> int:
    feeds = text.count(b"\n")
    return feeds + text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else feeds


class Splitter:
    """Reads the rows below a file's header, at most `BLOCK_BYTES` or so at a time."""

    def __init__(self, path: Path, layout: Layout) -> None:
        self._path, self._layout = path, layout

    def split(self, stream: pa.NativeFile) -> Iterator[Cells]:
        """Cells of `layout.fields` columns. Empty rows may be among them."""
        pending = stream.read(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8)
        line, more = 1, True
        while more:
            more = stream.read(BLOCK_BYTES)
            text = pending + more if more else pending + b"\n"
            # A final CR may be half of a CRLF.
            end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
            block, pending = text[:end], text[end:]
            if line <= self._layout.lines_above:
                above = block.splitlines(keepends=True)[: self._layout.lines_above + 1 - line]
                block, line = block[sum(map(len, above)) :], line + len(above)
            if block:
                cells = self._split_regular(block, line) or self._split_any(block, line, not more)
                line, pending = cells.next_line, cells.left_over + pending
                yield cells
            if len(pending) > BLOCK_BYTES:
                raise self._error(line, f"the row is longer than {BLOCK_BYTES:,} bytes")

    def _error(self, line: int, reason: str) -> ValueError:
        return ValueError(f"{self._path}, line {line}: {reason}")

    def _split_regular(self, block: bytes, line: int) -> Cells | None:
        layout = self._layout
        quoted = layout.quoted and b'"' in block
        names = [str(i) for i in range(layout.fields)]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(block),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(block) + 1, column_names=names
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=layout.separator,
                    quote_char='"' if quoted else False,
                    ignore_empty_lines=False,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()), check_utf8=not block.isascii()
                ),
            )
        except pa.ArrowInvalid:
            return None
        columns = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]
        if quoted and (
            len(table) != _count_lines(block) or columns[-1][-1].as_py().endswith(("\r", "\n"))
        ):
            return None
        return Cells(columns, np.arange(line, line + len(table)), line + len(table))

    def _split_any(self, block: bytes, line: int, final: bool) -> Cells:
        try:
            text = block.decode()
        except UnicodeDecodeError as error:
            reason = "the text is not UTF-8; save the file as UTF-8"
            raise self._error(line + _count_lines(block[: error.start]), reason) from None
        lines = io.StringIO(text, newline="").readlines()
        # The extra line is a row of its own only if no quote is open.
        reader = csv_reader([*lines, "\n"], self._layout.separator, self._layout.quoted)
        rows, starts, done = [], [], 0
        try:
            for cells in reader:
                if reader.line_num > len(lines):
                    break
                if any(cell.strip(" \t") for cell in cells):
                    rows.append(self._fitted(cells, line + done, reader.line_num - done - 1))
                    starts.append(line + done)
                done = reader.line_num
        except csv.Error:
            reason = f"a quote is left open, or a cell has over {csv.field_size_limit():,} letters"
            raise self._error(line + done, reason) from None
        if final and done < len(lines):
            raise self._error(line + done, "a quote is left open")
        columns = list(zip(*rows, strict=True)) or [()] * self._layout.fields
        arrays = [pa.array(column, pa.string()) for column in columns]
        return Cells(
            arrays, np.array(starts, np.int64), line + done, "".join(lines[done:]).encode()
        )

    def _fitted(self, cells: list[str], line: int, line_breaks: int) -> list[str]:
        """`cells`, with empty ones at the end added or removed to make `layout.fields`."""
        separator, fields, width = self._layout.separator, self._layout.fields, self._layout.width
        if line_breaks and width > 2:
            enclosed = sum(cell.count(separator) for cell in cells if "\n" in cell or "\r" in cell)
            if enclosed >= line_breaks * (width - 1):
                raise self._error(line, "a quote is left open, and takes in the rows below")
        if len(cells) < width or any(cell.strip(" \t") for cell in cells[fields:]):
            shown = separator.join(cells)[:60]
            raise self._error(line, f"{len(cells)} fields where {width} are expected: {shown!r}")
        return (cells + [""] * (fields - len(cells)))[:fields]
