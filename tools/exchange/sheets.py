"""Tables with a column for each number: CSV, TSV, and Parquet without lists."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embervault.storage.lifecycle import COUNTERS
from embervault.storage.protocol import Ids
from embervault.tools.exchange.formats import suffix_of
from embervault.tools.exchange.keys import KeyReader, kind_named
from embervault.tools.exchange.model import (
    COUNTER_NAMES,
    ID_NAMES,
    SETTINGS_KEY,
    WORD_NAMES,
    Batch,
    Incoming,
    Keys,
    Outgoing,
    ReadOptions,
)
from embervault.tools.exchange.text import join_lines, numbers_as_text, pa, pc, write_text
from embervault.tools.tabular import Chunk, Sheet, column_key, open_sheet
from embervault.tools.tabular.layout import is_number

# A spreadsheet runs a cell that starts like this, unless an apostrophe comes first.
_FORMULA = r"'*[=+\-@\t\r]"
_NUMBERED = re.compile(r"(.*?)_?([0-9]{1,6})")


@dataclass(frozen=True)
class KeyColumns:
    """Which column has the keys, and which the words that go with ids."""

    key: int
    kind: Keys
    words: int | None

    @classmethod
    def find(cls, names: tuple[str, ...], asked: Keys) -> "KeyColumns":
        """By name; or else the first column."""
        keys = [column_key(name) for name in names]
        kinds = [kind_named(name) for name in names]
        ids = [keys.index(name) for name in ID_NAMES if name in keys]
        ids += [column for column, kind in enumerate(kinds) if kind == "ids"]
        words = next((keys.index(name) for name in WORD_NAMES if name in keys), None)
        if words is not None and (not ids or asked == "words"):
            return cls(words, "words", None)
        return cls(ids[0], kinds[ids[0]], words) if ids else cls(0, "auto", None)

    def read(self, reader: KeyReader, chunk: Chunk) -> tuple[Ids, list[str] | None]:
        """A chunk's ids and words."""
        ids, words = reader.read(chunk, self.key)
        if self.words is not None:
            words = chunk.columns[self.words].cast(pa.string()).fill_null("").to_pylist()
        return ids, words


def _is_header(cells: list[str]) -> bool:
    """Also `id,0,1,2`, as pandas writes it."""
    numbers = list(filter(is_number, cells))
    counts = any(numbers == [str(i + first) for i in range(len(numbers))] for first in (0, 1))
    named = not cells[0] or kind_named(cells[0]) != "auto"
    return not numbers or (counts and named)


def note_title(sheet: Sheet) -> None:
    """Say which lines were taken as a title."""
    if sheet.skipped:
        lines = ", ".join(map(str, sheet.skipped))
        warnings.warn(f"{sheet.path}: skipped line {lines}, above the table", stacklevel=1)


def unescaped_chunks(sheet: Sheet, keys: KeyColumns, options: ReadOptions) -> Iterator[Chunk]:
    """With the apostrophes that `write_sheet` adds taken off again."""
    column = keys.key if keys.words is None else keys.words
    for chunk in sheet.chunks(options.progress):
        if chunk.unit == "line":
            cells = pc.replace_substring_regex(chunk.columns[column], f"^'({_FORMULA})", r"\1")
            chunk.columns[column] = cells
        yield chunk


def _value_columns(sheet: Sheet, others: list[int], array: str | None) -> list[int]:
    """The weights in a file of someone else's: numbered columns in order, or else all of them."""
    groups = _numbered_groups(sheet, others)
    if array is not None:
        if (chosen := groups.get(column_key(array).rstrip("_"))) is None:
            raise ValueError(f"{sheet.path} has no numbered columns such as {array}_0")
        return chosen
    prefix, largest = max(groups.items(), key=lambda group: len(group[1]), default=("", []))
    if not sheet.header:
        return others
    others = _without_text(sheet, others, largest if len(largest) > 1 else [])
    if len(largest) < 2:
        return others
    if extra := [sheet.names[column] for column in others if column not in largest]:
        raise ValueError(
            f"{sheet.path} has the column {extra[0]} besides {sheet.names[largest[0]]} to "
            f"{sheet.names[largest[-1]]}; remove it, or pass --array {prefix!r} to take only those"
        )
    return largest


def _without_text(sheet: Sheet, columns: list[int], numbered: list[int]) -> list[int]:
    """A column of remarks, with no number at its top, is no part of the vectors."""
    if (first := next(sheet.chunks(), None)) is None:
        return columns
    kept = []
    for column in columns:
        if column in numbered or any(map(is_number, first.text(column).to_pylist())):
            kept.append(column)
        else:
            name = sheet.names[column]
            warnings.warn(
                f"{sheet.path}: skipped the column {name}, which has no numbers", stacklevel=1
            )
    return kept


def _numbered_groups(sheet: Sheet, columns: list[int]) -> dict[str, list[int]]:
    found = defaultdict(list)
    for column in columns:
        if match := _NUMBERED.fullmatch(column_key(sheet.names[column])):
            found[match[1]].append((int(match[2]), column))
    return {prefix: [column for _, column in sorted(group)] for prefix, group in found.items()}


def _stored_settings(sheet: Sheet) -> str | None:
    if (column := sheet.find(SETTINGS_KEY)) is None:
        return None
    cells = (pc.max(chunk.text(column)).as_py() for chunk in sheet.chunks())
    return next(filter(None, cells), None)


def _field(chunk: Chunk, name: str, columns: list[int], options: ReadOptions) -> NDArray[Any]:
    if name not in COUNTER_NAMES:
        return np.array([chunk.numbers(column, options.dtype) for column in columns]).T
    return chunk.numbers(columns[0]) if COUNTERS[name].kind == "f" else chunk.ids(columns[0])


def read_sheet(path: Path, options: ReadOptions) -> Incoming:
    """A key and numbers on each line, with or without a header."""
    sheet = open_sheet(path, is_header=_is_header)
    note_title(sheet)
    keys = KeyColumns.find(sheet.names, options.keys)
    # A first column with no name, beside a column of keys, is the row number that pandas adds.
    taken = {keys.key, keys.words, sheet.find(SETTINGS_KEY)}
    taken |= {0} if sheet.header and sheet.header[0] in ("", "Unnamed: 0") else set()
    others = [column for column in range(sheet.width) if column not in taken]
    if (settings := _stored_settings(sheet)) is None:
        columns = {"rows": _value_columns(sheet, others, options.array)}
    else:
        columns = _numbered_groups(sheet, others)
        columns["rows"] = columns.pop("row", [])
        columns |= {name: [at] for name in COUNTER_NAMES if (at := sheet.find(name)) is not None}
    if not columns["rows"]:
        raise ValueError(f"{path} has keys, but no columns of numbers")

    def batches() -> Iterator[Batch]:
        reader = KeyReader(options, keys.kind)
        for chunk in unescaped_chunks(sheet, keys, options):
            ids, words = keys.read(reader, chunk)
            fields = {name: _field(chunk, name, at, options) for name, at in columns.items()}
            yield Batch(ids, fields, words, chunk.lines)
        reader.finish()

    fields = {
        name: COUNTERS[name] if name in COUNTER_NAMES else np.dtype((options.dtype, (len(at),)))
        for name, at in columns.items()
    }
    return Incoming(fields, batches, settings, "row" if suffix_of(path) == ".parquet" else "line")


def _text_cells(texts: list[str]) -> Any:
    cells = pc.replace_substring_regex(pa.array(texts, pa.string()), f"^({_FORMULA})", r"'\1")
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(cells, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(cells, r'["\s,;|]'), quoted, cells)


def write_sheet(path: Path, table: Outgoing, separator: str) -> None:
    """A file with state has a last column, whose first cell holds the table's settings."""
    names = ["id", "word"] if table.has_words else ["id"]
    for name, kind in table.fields.items():
        prefix = "row" if name == "rows" else name
        names += [f"{prefix}_{i}" for i in range(kind.shape[0])] if kind.shape else [name]
    with_state = len(table.fields) > 1

    def parts() -> Iterator[Any]:
        settings = table.settings
        for batch in table.batches:
            columns = [numbers_as_text(batch.ids, separator)]
            columns += [] if batch.words is None else [_text_cells(batch.words)]
            columns += [numbers_as_text(values, separator) for values in batch.fields.values()]
            if with_state:
                columns.append(_text_cells([settings] + [""] * (len(batch.ids) - 1)))
                settings = ""
            yield join_lines(columns, separator)

    header = separator.join([*names, SETTINGS_KEY] if with_state else names)
    write_text(path, table.compression, header + "\n", parts())
