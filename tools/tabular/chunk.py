"""A run of a table's rows, and its cells as text, numbers or ids."""

import bisect
import re
import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike, NDArray

from embervault.storage.hashing import hash_packed

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "\\n")
"""How files spell a missing number, in lower case."""

_ROUNDED = r"^-?\d(\.\d+)?[eE]\+(1[1-9]|[2-9]\d)$"
_ROUNDED_REASON = "an id that a spreadsheet has rounded; export the column as text"
_WHOLE = re.compile(r"[-+]?[0-9]{1,20}")


def packed(text: pa.Array) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """The offsets and bytes of an Arrow string array, not copied."""
    _, offsets, data = text.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(text) + 1, 4 * text.offset)
    return bounds, np.frombuffer(data or b"", np.uint8, bounds[-1])


def _bytes_of(text: pa.Array) -> NDArray[np.uint8]:
    """The bytes of all cells. A scan of them shows which slow steps a column can skip."""
    offsets, data = packed(text)
    return data[offsets[0] :]


def first_true(mask: Any) -> int | None:
    """The first row that an Arrow or NumPy mask selects."""
    rows = np.flatnonzero(np.asarray(mask))
    return int(rows[0]) if len(rows) else None


def _first_refused(cells: pa.Array, kind: pa.DataType) -> int | None:
    """The first row that Arrow cannot cast, by bisection, as its error does not say."""

    def fails(row: int) -> bool:
        try:
            cells[: row + 1].cast(kind)
        except pa.ArrowInvalid:
            return True
        return False

    return bisect.bisect_left(range(len(cells)), True, key=fails) if fails(len(cells)) else None


@dataclass(frozen=True)
class Chunk:
    """Rows of one file. Every failure is a `ValueError` that says where and why."""

    path: Path
    names: tuple[str, ...]
    columns: list[pa.Array]  # as the file has them: text, or Parquet's own types
    lines: NDArray[np.int64]  # from 1
    unit: str = "line"
    decimal: str | None = "."

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, rows: slice) -> Self:
        return replace(self, columns=[c[rows] for c in self.columns], lines=self.lines[rows])

    def error(self, row: int, reason: str) -> ValueError:
        """An error to raise about one of these rows."""
        return ValueError(f"{self.path}, {self.unit} {self.lines[row]}: {reason}")

    def cell_error(self, row: int, column: int, reason: str) -> ValueError:
        """An error to raise about one cell. `reason` follows "column X holds 'value', "."""
        value = self.columns[column][row].as_py()
        shown = "nothing" if value in (None, "") else repr(str(value)[:60])
        return self.error(row, f"column {self.names[column]} holds {shown}, {reason}")

    def text(self, column: int) -> pa.Array:
        """The cells as strings, without spaces around them, and with no nulls."""
        cells = self.columns[column]
        if not pa.types.is_string(cells.type):
            try:
                cells = cells.cast(pa.string())
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
                raise self.cell_error(0, column, f"of type {cells.type}, not text") from None
        if cells.null_count:
            cells = cells.fill_null("")
        spaced = _bytes_of(cells).min(initial=255) <= ord(" ")
        return pc.ascii_trim_whitespace(cells) if spaced else cells

    def hashes(self, column: int, salt: str = "") -> NDArray[np.int64]:
        """`hash_text` of each cell of `text`."""
        return hash_packed(*packed(self.text(column)), salt)

    def category_hashes(self, column: int, salt: str) -> NDArray[np.int64]:
        """`hashes`, after accents are composed (NFC) and 12.0 has become 12."""
        cells = self.text(column)
        data = _bytes_of(cells)
        if data.min(initial=255) <= ord("."):
            if (data == ord("+")).any():
                self._refuse(pc.match_substring_regex(cells, _ROUNDED), column, _ROUNDED_REASON)
            if (data == ord(".")).any():
                cells = _without_point_zero(cells)
        if data.max(initial=0) >= 128:
            # Arrow's own `utf8_normalize` does not compose.
            distinct = cells.dictionary_encode()
            words = [unicodedata.normalize("NFC", w) for w in distinct.dictionary.to_pylist()]
            cells = pa.array(words, pa.string()).take(distinct.indices)
        return hash_packed(*packed(cells), salt)

    def numbers(
        self, column: int, dtype: DTypeLike = np.float32, missing: float | None = None
    ) -> NDArray[Any]:
        """The cells as finite floats. Empty cells and NA become `missing`, or else are errors."""
        cells = self.columns[column]
        kind = pa.float32() if np.dtype(dtype) == np.float32 else pa.float64()
        if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
            cells = cells.cast(kind, safe=False)
        elif pa.types.is_boolean(cells.type):
            cells = cells.cast(kind)
        else:
            cells = self._parse_numbers(column, kind)
        values: NDArray[Any] = cells.to_numpy(zero_copy_only=False)
        if missing is not None:
            values = np.where(np.isnan(values), values.dtype.type(missing), values)
        self._refuse(~np.isfinite(values), column, f"not a finite {np.dtype(dtype).name} number")
        return values.astype(dtype, copy=False)

    def ids(self, column: int) -> NDArray[np.int64]:
        """The cells as exact ids; those of 2**63 and more map by their bits."""
        if pa.types.is_floating(self.columns[column].type):
            raise self.cell_error(0, column, "a float, which cannot hold every id exactly")
        cells = self.text(column)
        if _bytes_of(cells).max(initial=0) <= ord("9"):  # Arrow would read 0x10 too.
            for kind in pa.int64(), pa.uint64():
                try:
                    return np.asarray(cells.cast(kind)).view(np.int64)
                except pa.ArrowInvalid:
                    continue
        ids = [self._parse_id(row, column, cell) for row, cell in enumerate(cells.to_pylist())]
        return np.array(ids, np.uint64).view(np.int64)

    def _parse_id(self, row: int, column: int, cell: str) -> int:
        whole, point, zeros = cell.partition(".")
        if _WHOLE.fullmatch(whole) and not zeros.strip("0") and not _is_thousands(cell):
            value = int(whole)
            if point and abs(value) >= 2**53:
                raise self.cell_error(row, column, "an id that has been rounded to a float")
            if -(2**63) <= value < 2**64:
                return value % 2**64
        reason = _ROUNDED_REASON if re.match(_ROUNDED, cell) else "not a whole number of 64 bits"
        raise self.cell_error(row, column, reason)

    def _parse_numbers(self, column: int, kind: pa.DataType) -> pa.Array:
        cells = self.text(column)
        if self.decimal != "." and (_bytes_of(cells) == ord(".")).any():
            self._check_points(cells, column)
        if self.decimal == ",":
            cells = pc.replace_substring(cells, ",", ".")
        offsets, _ = packed(cells)
        filled = pa.py_buffer(np.packbits(offsets[1:] != offsets[:-1], bitorder="little"))
        buffers = [filled, pa.py_buffer(offsets), cells.buffers()[2]]
        cells = pa.Array.from_buffers(pa.string(), len(cells), buffers)
        try:
            return cells.cast(kind)
        except pa.ArrowInvalid:
            absent = pc.is_in(pc.ascii_lower(cells), pa.array(MISSING))
            cells = pc.if_else(absent, None, pc.replace_substring(cells, "\N{MINUS SIGN}", "-"))
        if (row := _first_refused(cells, kind)) is not None:
            raise self.cell_error(row, column, "not a plain number such as -1234.5")
        return cells.cast(kind)

    def _check_points(self, cells: pa.Array, column: int) -> None:
        """Refuse 1.234 unless the file, or another of these cells, shows that it is a fraction."""
        doubtful = pc.match_substring(cells, ".")
        thousands = pc.match_substring_regex(cells, r"^[-+]?[1-9]\d{0,2}(\.\d{3})+$")
        if self.decimal == "," or doubtful.equals(thousands):
            reason = "whose point may mark thousands or a fraction; save with commas between fields"
            self._refuse(doubtful, column, reason)

    def _refuse(self, mask: Any, column: int, reason: str) -> None:
        if (row := first_true(mask)) is not None:
            raise self.cell_error(row, column, reason)


def _is_thousands(cell: str) -> bool:
    return re.fullmatch(r"[-+]?[1-9]\d{0,2}\.000", cell) is not None


def _without_point_zero(cells: pa.Array) -> pa.Array:
    if not pc.any(pc.ends_with(cells, ".0")).as_py():
        return cells
    return pc.replace_substring_regex(cells, r"^(-?\d+)\.0$", r"\1")
