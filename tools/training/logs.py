"""Examples from click logs in text or Parquet files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from embervault.tools.tabular import Chunk, Sheet, column_key
from embervault.tools.training.columns import Columns, position_of
from embervault.tools.training.examples import Examples, Progress

_LABEL_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_LABEL_NUMBERS = {1.0: 1.0, 0.0: 0.0, -1.0: 0.0}


def _label_of(cell: str) -> float:
    try:
        return _LABEL_NUMBERS.get(float(cell.replace(",", ".")), np.nan)
    except ValueError:
        return _LABEL_WORDS.get(cell.lower(), np.nan)


def _labels(chunk: Chunk, column: int) -> NDArray[np.float32]:
    cells = chunk.text(column).dictionary_encode()
    meanings = np.array([_label_of(cell) for cell in cells.dictionary.to_pylist()], np.float32)
    labels: NDArray[np.float32] = meanings[np.asarray(cells.indices)]
    if np.isnan(meanings).any():
        raise chunk.cell_error(int(np.isnan(labels).argmax()), column, "but a label is 0 or 1")
    return labels


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


class _Log:
    """One file, and where it keeps the columns."""

    def __init__(self, sheet: Sheet, columns: Columns) -> None:
        self.sheet = sheet
        self.stamp = _stamp(sheet.path)
        self.examples: int | None = None  # known once it has been read to its end
        self._label = position_of(sheet, columns.label)
        self._counts = [position_of(sheet, name) for name in columns.counts]
        self._salts = {position_of(sheet, name): column_key(name) for name in columns.categories}

    def read(self, start: int, progress: Progress) -> Iterator[Examples]:
        seen = 0
        for chunk in self.sheet.chunks(progress):
            self._check_unchanged()
            if seen + len(chunk) > start:
                yield self._convert(chunk[start - seen :] if start > seen else chunk)
            seen += len(chunk)
        self._check_unchanged()
        self.examples = seen

    def _check_unchanged(self) -> None:
        if _stamp(self.sheet.path) != self.stamp:
            raise ValueError(f"{self.sheet.path} changed while it was being read")

    def _convert(self, chunk: Chunk) -> Examples:
        labels = _labels(chunk, self._label)
        ids = [chunk.category_hashes(column, salt) for column, salt in self._salts.items()]
        counts = np.empty((len(chunk), len(self._counts)), np.float32)
        for i, column in enumerate(self._counts):
            try:
                counts[:, i] = chunk.numbers(column, missing=0)
            except ValueError as error:
                advice = f"if it is no count, pass --categories {chunk.names[column]}"
                raise ValueError(f"{error} ({advice})") from None
        return Examples(np.ascontiguousarray(np.transpose(ids)), counts, labels)


class Logs:
    """Files read one after another. Each may order its columns in its own way."""

    def __init__(self, sheets: Sequence[Sheet], columns: Columns) -> None:
        self.columns = columns
        self._logs = [_Log(sheet, columns) for sheet in sheets]

    def read(self, start: int = 0, progress: Progress | None = None) -> Iterator[Examples]:
        """Every example from number `start` on. `progress` counts bytes."""
        bytes_before, total = 0, sum(log.stamp[0] for log in self._logs)

        def report(done: float, _: float) -> None:
            if progress:
                progress(bytes_before + done, total)

        for log in self._logs:
            if log.examples is None or start < log.examples:
                yield from log.read(start, report)
            start = max(0, start - (log.examples or 0))
            bytes_before += log.stamp[0]
