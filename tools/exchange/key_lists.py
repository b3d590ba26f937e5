"""Allow-lists in text and Parquet."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from embervault.storage.protocol import Ids
from embervault.tools.exchange.formats import suffix_of
from embervault.tools.exchange.keys import KeyReader, kind_named, looks_like_ids
from embervault.tools.exchange.model import ReadOptions
from embervault.tools.exchange.sheets import KeyColumns, note_title, unescaped_chunks
from embervault.tools.streams import no_progress
from embervault.tools.tabular import Sheet, open_sheet


def _names_a_key(cells: list[str]) -> bool:
    return any(kind_named(cell) != "auto" for cell in cells)


def _holds_ids(sheet: Sheet, options: ReadOptions) -> bool:
    if options.keys != "auto" or options.worded:
        return options.keys == "ids"
    first = next(sheet.chunks(), None)
    return first is not None and looks_like_ids(first.text(0))


def _open(path: Path, options: ReadOptions) -> Sheet:
    """Outside CSV, a line is one word, commas and quotes included."""
    lines = open_sheet(
        path,
        separator="\t",
        quoted=False,
        is_header=lambda cells: _names_a_key(re.split(r'[\t,;|"]', "\t".join(cells))),
    )
    if _holds_ids(lines, options):
        return open_sheet(path, header_with="id", is_header=_has_no_digit)
    if lines.header or suffix_of(path) in (".csv", ".tsv"):
        return open_sheet(path, is_header=_names_a_key)
    return lines


def _has_no_digit(cells: list[str]) -> bool:
    return not re.search("[0-9]", "".join(cells))


def read_keys(path: Path, options: ReadOptions) -> Ids:
    """The ids in a list of ids or words, or in a table's key column."""
    options = replace(options, progress=no_progress)
    sheet = _open(path, options)
    note_title(sheet)
    keys = KeyColumns.find(sheet.names, options.keys)
    if sheet.width > 1 and keys.kind == "auto":
        raise ValueError(
            f"{path} has {sheet.width} columns; give one key a line, or name a column id or word"
        )
    reader = KeyReader(options, keys.kind)
    parts = [reader.read(chunk, keys.key)[0] for chunk in unescaped_chunks(sheet, keys, options)]
    reader.finish()
    return np.concatenate([np.empty(0, np.int64), *parts])
