"""Vector files: a key and its numbers on each line, with spaces between them."""

import io
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from embervault.tools.exchange.keys import KeyReader
from embervault.tools.exchange.model import Batch, Incoming, Outgoing, ReadOptions
from embervault.tools.exchange.text import (
    join_lines,
    numbers_as_text,
    open_bytes,
    pa,
    pc,
    write_text,
)
from embervault.tools.streams import Progress, no_progress
from embervault.tools.tabular import Chunk
from embervault.tools.tabular.chunk import first_true
from embervault.tools.tabular.layout import is_number

_SAMPLE_LINES = 100
_LINE_LENGTH_MAX = 2**21  # also the size of a chunk


def _filled_lines(path: Path, progress: Progress) -> Iterator[Chunk]:
    """Chunks of one column, which has each line's tokens."""
    with open_bytes(path) as (file, stream):
        text = io.TextIOWrapper(stream, "utf-8-sig", errors="surrogateescape")
        done = 0
        while block := text.read(_LINE_LENGTH_MAX):
            block += (end := text.readline(_LINE_LENGTH_MAX))
            try:
                cells = pa.array(block.encode().split(b"\n"), pa.string())
            except UnicodeEncodeError as error:
                line = done + 1 + block.count("\n", 0, error.start)
                reason = "the text is not UTF-8; save the file as UTF-8"
                raise ValueError(f"{path}, line {line}: {reason}") from None
            chunk = Chunk(path, ("line",), [cells], np.arange(done + 1, done + 1 + len(cells)))
            done += len(cells) - 1
            if len(end) == _LINE_LENGTH_MAX:
                raise chunk.error(-1, f"the line is over {_LINE_LENGTH_MAX:,} characters long")
            cells = pc.ascii_trim_whitespace(cells)
            filled = np.asarray(pc.not_equal(cells, ""))
            progress(file.tell(), file.size())
            if filled.any():
                tokens = pc.ascii_split_whitespace(cells.filter(filled))
                yield Chunk(path, chunk.names, [tokens], chunk.lines[filled])


def _shape(path: Path) -> tuple[int | None, int]:
    """The count of vectors, if a first line states it, and their width."""
    first = next(_filled_lines(path, no_progress), None)
    if first is None:
        raise ValueError(f"{path} is empty")
    lines = first.columns[0][:_SAMPLE_LINES].to_pylist()
    widths = [len(tokens) - 1 for tokens in lines]
    if widths[0] == 1 and all(t.isascii() and t.isdigit() and len(t) < 20 for t in lines[0]):
        count, dim = map(int, lines[0])
        if dim == 1 or set(widths[1:]) != {1}:  # Otherwise it is an id, and its only number.
            return count, dim
    dim = max(widths, key=widths.count)
    if not dim:
        raise first.error(
            0, "no spaces divide it into a key and numbers; for CSV, pass --format csv"
        )
    return None, dim


def _words_with_spaces(chunk: Chunk, words: Any, dim: int) -> Any:
    """The keys of lines that do not all have `dim + 1` tokens. GloVe has words such as `. . .`."""
    keys = words.to_pylist()
    for row in np.flatnonzero(np.diff(chunk.columns[0].offsets) != dim + 1).tolist():
        tokens = chunk.columns[0][row].as_py()
        if len(tokens) <= dim or is_number(tokens[-dim - 1]):
            raise chunk.error(row, f"{len(tokens) - 1} numbers where {dim} are expected")
        keys[row] = " ".join(tokens[:-dim])
    return pa.array(keys, pa.string())


def _parse(chunk: Chunk, dim: int, reader: KeyReader, options: ReadOptions) -> Batch:
    tokens = chunk.columns[0]
    bounds = np.asarray(tokens.offsets)
    keys = tokens.values.take(bounds[:-1])
    if (np.diff(bounds) != dim + 1).any():
        keys = _words_with_spaces(chunk, keys, dim)
    cells = tokens.values.take((bounds[1:, None] + np.arange(-dim, 0)).reshape(-1))
    numbers = Chunk(chunk.path, ("vector",), [cells], np.repeat(chunk.lines, dim))
    rows = numbers.numbers(0, options.dtype).reshape(-1, dim)
    ids, words = reader.read(Chunk(chunk.path, ("key",), [keys], chunk.lines), 0)
    return Batch(ids, {"rows": rows}, words, chunk.lines)


def read_vectors(path: Path, options: ReadOptions) -> Incoming:
    """With word2vec's first line of count and width, or without it as in GloVe."""
    count, dim = _shape(path)

    def batches() -> Iterator[Batch]:
        chunks = _filled_lines(path, options.progress)
        first = next(chunks)[count is not None :]
        reader, found = KeyReader(options), 0
        for chunk in filter(len, itertools.chain([first], chunks)):
            found += len(chunk)
            yield _parse(chunk, dim, reader, options)
        if count not in (None, found):
            raise ValueError(f"{path} has {found} vectors, but its first line says {count}")
        reader.finish()

    return Incoming({"rows": np.dtype((options.dtype, (dim,)))}, batches, unit="line")


def _keys(batch: Batch, notes: set[str]) -> Any:
    ids = numbers_as_text(batch.ids, " ")
    if batch.words is None:
        return ids
    words = pa.array(batch.words, pa.string())
    unreadable = r"[\t\n\v\f\r]|^ | $|  | [-+.]?[0-9][^ ]*$"
    if (row := first_true(pc.match_substring_regex(words, unreadable))) is not None:
        raise ValueError(f"a vector file cannot hold the word {batch.words[row]!r}; export as CSV")
    if any(" " in word for word in batch.words):
        notes.add("some words hold spaces, which not every reader of vector files accepts")
    if not all(batch.words):
        notes.add("some rows have no word, so their ids stand in; CSV and Parquet keep both")
    return pc.if_else(pc.equal(words, ""), ids, words)


def write_vectors(path: Path, table: Outgoing, first_line: str) -> None:
    """The key is the word, or the id where there is none."""
    notes: set[str] = set()
    parts = (
        join_lines([_keys(batch, notes), numbers_as_text(batch.fields["rows"], " ")], " ")
        for batch in table.batches
    )
    write_text(path, table.compression, first_line, parts)
    for note in sorted(notes):
        warnings.warn(note, stacklevel=1)
