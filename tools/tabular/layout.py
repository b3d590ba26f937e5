"""Working out, from its first lines, how a text file lays out its table."""

import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

SEPARATORS = "\t;,|"  # Of two that fit equally well, the first is less likely to be in a value.
_SAMPLE_ROWS = 200
_TITLE_ROWS_MAX = 20

_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")

HeaderTest = Callable[[list[str]], bool]


@dataclass(frozen=True)
class Layout:
    """Where the table is, and how it is written."""

    separator: str
    quoted: bool
    header: tuple[str, ...] | None
    lines_above: int  # before the first data row, the header included
    skipped: tuple[int, ...]  # the lines among those that were taken as a title
    fields: int  # on each line
    width: int  # `fields`, less empty columns at the end
    decimal: str | None  # `None` where 1.234 might be a fraction or a thousand


class _Row(NamedTuple):
    lines_above: int
    last_line: int
    cells: list[str]


def column_key(name: str) -> str:
    """A column's name, without the differences of case and spacing that do not count."""
    return "_".join(unicodedata.normalize("NFC", name).casefold().split())


def is_number(cell: str) -> bool:
    """Whether `cell` is a number, with either decimal mark."""
    return _NUMBER.fullmatch(cell) is not None


def csv_reader(lines: Iterable[str], separator: str, quoted: bool) -> Any:
    """A `csv.reader` of `lines`."""
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=separator, quoting=quoting)  # type: ignore[arg-type]


def _split(sample: str, separator: str, quoted: bool, skip_lines: int) -> list[_Row]:
    """The first rows that are not empty."""
    lines = itertools.islice(io.StringIO(sample, newline=""), skip_lines, None)
    reader = csv_reader(lines, separator, quoted)
    rows: list[_Row] = []
    above = skip_lines
    try:
        for cells in reader:
            if any(cells := [cell.strip(" \t\r\n") for cell in cells]):
                rows.append(_Row(above, skip_lines + reader.line_num, cells))
            above = skip_lines + reader.line_num
            if len(rows) == _SAMPLE_ROWS:
                break
    except csv.Error:
        pass  # An open quote or a huge cell ends the sample; reading the file reports it.
    return rows


def _usual_fields(rows: list[_Row]) -> tuple[int, int]:
    """The commonest number of fields (the larger, on a tie), and how many rows have it."""
    counts = Counter(len(row.cells) for row in rows)
    return max(counts.items(), key=lambda item: item[::-1], default=(1, 0))


def _best_separator(sample: str, quoted: bool, skip_lines: int) -> str:
    def fit(separator: str) -> int:
        rows = _split(sample, separator, quoted, skip_lines)
        fields, count = _usual_fields([row for row in rows if len(row.cells) > 1])
        return count if fields > 1 and 4 * count >= len(rows) else 0

    return max(SEPARATORS, key=fit)


def _is_title(cells: list[str], fields: int) -> bool:
    filled = [cell for cell in cells if cell]
    return len(filled) <= min(2, fields // 2) and not is_number(filled[0])


def _decimal_mark(rows: list[_Row], separator: str) -> str | None:
    if separator in ", ":
        return "."
    numbers = [cell for row in rows for cell in row.cells if is_number(cell)]
    telling = "".join(cell for cell in numbers if not _THOUSANDS.fullmatch(cell))
    if "." in telling:
        return "."
    if "," in telling:
        return ","
    # Thousands would have some plain numbers among them. Semicolons come from their locales.
    columns = zip(*(row.cells for row in rows[1:]), strict=False)
    fixed_point = any(all(map(_THOUSANDS.fullmatch, column)) for column in columns)
    return "." if fixed_point and separator != ";" else None


def _filled_width(rows: list[_Row]) -> int:
    return max(max(i for i, cell in enumerate(row.cells, 1) if cell) for row in rows)


def find_layout(
    path: Path,
    sample: str,
    *,
    separator: str | None,
    quoted: bool,
    skip_lines: int,
    is_header: HeaderTest | None,
    header_with: str | None,
    width_min: int,
) -> Layout:
    """The layout of the file that starts with `sample`. `open_sheet` explains the arguments."""
    separator = separator or _best_separator(sample, quoted, skip_lines)
    rows = _split(sample, separator, quoted, skip_lines)
    if not rows:
        problem = "starts with an open quote or a huge cell" if len(sample) > 2**17 else "is empty"
        raise ValueError(f"{path} {problem}")
    fields, _ = _usual_fields(rows)
    top = list(enumerate(rows[:_TITLE_ROWS_MAX]))
    wanted = None if header_with is None else column_key(header_with)
    named = [i for i, row in top if wanted and wanted in map(column_key, row.cells)]
    untitled = [i for i, row in top if not _is_title(row.cells, fields)]
    start = next(iter([i for i in named if i in untitled] or named or untitled), 0)
    first, rest = rows[start], rows[start + 1 :]
    is_header = is_header or (lambda cells: not any(map(is_number, cells)))
    has_header = start in named or is_header(first.cells)
    whole = [row for row in rest if len(row.cells) == fields]
    if has_header and not _filled_width([first]) <= fields <= len(first.cells) + 1:
        fields, whole = len(first.cells), []  # The header decides, and the rows are at fault.
    width = min(fields, max(width_min, _filled_width([first, *whole])))
    return Layout(
        separator=separator,
        quoted=quoted,
        header=(*first.cells, "")[:width] if has_header else None,
        lines_above=first.last_line if has_header else first.lines_above,
        skipped=tuple(row.last_line for row in rows[:start]),
        fields=fields,
        width=width,
        decimal=_decimal_mark(rows[start:], separator),
    )
