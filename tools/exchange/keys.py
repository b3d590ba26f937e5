"""Turning a file's keys, which are ids or words, into ids."""

import re
import unicodedata
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embervault.storage.hashing import hash_text
from embervault.storage.protocol import Ids
from embervault.tools.exchange.model import WORD_NAMES, Keys, ReadOptions, as_ids
from embervault.tools.tabular import Chunk, column_key
from embervault.tools.tabular.chunk import first_true

_NUMERIC = r'^"?[-+]?[0-9][0-9.,;| ]*([eE][-+]?[0-9]+)?"?$'
_SPREADSHEET_DIGITS = 15
_POWERS_OF_TEN = 10 ** np.arange(20, dtype=np.uint64)


def kind_named(name: str) -> Keys:
    """What a column's name says that it holds: `id` and `item_id` ids, `word` words."""
    if column_key(name) in WORD_NAMES:
        return "words"
    is_id = re.search(r"(^|[_.-])ids?$", column_key(name)) or re.search(r"[a-z]I[dD]s?$", name)
    return "ids" if is_id else "auto"


def looks_like_ids(cells: pa.Array) -> bool:
    """Whether most are numbers. A vocabulary has a few; a list of ids may have a bad line."""
    numeric = np.asarray(pc.match_substring_regex(cells, _NUMERIC))
    return bool(2 * np.count_nonzero(numeric) > len(cells))


class KeyReader:
    """Reads one column of keys, chunk after chunk. Call `finish` after the last."""

    def __init__(self, options: ReadOptions, named: Keys = "auto") -> None:
        self._options = options
        self._kind = named if options.keys == "auto" else options.keys
        self._guessed = self._kind == "auto"
        self._exact = options.exact_ids
        self._lost_digits = 0
        self._decomposed = False
        self._rounded: ValueError | None = None

    def read(self, chunk: Chunk, column: int) -> tuple[Ids, list[str] | None]:
        """The ids, and the words if the keys are words."""
        cells = chunk.columns[column]
        if pa.types.is_integer(cells.type) and not cells.null_count and self._kind != "words":
            return as_ids(chunk.path, chunk.names[column], np.asarray(cells)), None
        if self._kind == "auto":
            numbers = not self._options.worded and looks_like_ids(chunk.text(column))
            self._kind = "ids" if numbers else "words"
        if self._kind == "ids":
            return self._ids(chunk, column), None
        text = chunk.text(column)
        if (row := first_true(pc.equal(text, ""))) is not None:
            raise chunk.cell_error(row, column, "not a word")
        words = text.to_pylist()
        self._note_decomposed(chunk, words)
        return hash_text(words, self._options.salt), words

    def finish(self) -> None:
        """Refuse a file whose long ids all end in zeros. One such digit may be chance."""
        if self._rounded and not self._exact and self._lost_digits > 1:
            raise self._rounded

    def _note_decomposed(self, chunk: Chunk, words: list[str]) -> None:
        """Vocabularies hold both spellings as different words, so they are not merged."""
        if not self._decomposed and not unicodedata.is_normalized("NFC", " ".join(words)):
            self._decomposed = True
            row = next(i for i, w in enumerate(words) if not unicodedata.is_normalized("NFC", w))
            reason = f"{words[row]!a} is not in Unicode's composed form (NFC), so has another id"
            warnings.warn(str(chunk.error(row, reason)), stacklevel=1)

    def _ids(self, chunk: Chunk, column: int) -> Ids:
        try:
            ids = chunk.ids(column)
        except ValueError as error:
            hint = "; if the keys are words, pass --keys words" if self._guessed else ""
            raise ValueError(f"{error}{hint}") from None
        if not self._exact:
            self._look_for_rounding(chunk, column, ids)
        return ids

    def _look_for_rounding(self, chunk: Chunk, column: int, ids: Ids) -> None:
        negative = np.asarray(pc.starts_with(chunk.text(column), "-"))
        sizes = np.where(negative, -ids, ids).view(np.uint64)
        lost = (np.searchsorted(_POWERS_OF_TEN, sizes, "right") - _SPREADSHEET_DIGITS).clip(0)
        self._exact = bool((sizes % _POWERS_OF_TEN[lost]).any())
        self._lost_digits += int(lost.sum())
        if self._rounded is None and (row := first_true(lost)) is not None:
            self._rounded = chunk.cell_error(
                row,
                column,
                f"and every long id has only zeros after {_SPREADSHEET_DIGITS} digits, as when a "
                "spreadsheet has rounded it; export the column as text, or pass --exact-ids",
            )
