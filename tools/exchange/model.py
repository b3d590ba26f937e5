"""What passes between a file format and the code that imports and exports."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from embervault.storage.lifecycle import COUNTERS
from embervault.storage.protocol import Ids
from embervault.tools.streams import Progress, no_progress
from embervault.tools.wording import some

SETTINGS_KEY = "embervault"
"""The name under which a file holds its table's settings, as JSON."""

COUNTER_NAMES = COUNTERS.names or ()
ID_NAMES = ("ids", "id", "keys", "key")
WORD_NAMES = ("words", "word", "tokens", "token")
_ROW_NAMES = ("rows", "row", "vectors", "vector", "embeddings", "embedding", "weights", "values")

Fields = dict[str, np.dtype[Any]]
"""The type and shape of what each row has: `rows` (its weights), then any slots and counters."""
Keys = Literal["auto", "ids", "words"]


class Batch(NamedTuple):
    """Some rows, with one array for each of the `Fields`."""

    ids: Ids
    fields: dict[str, NDArray[Any]]
    words: list[str] | None = None  # an empty string where an id has no word
    places: NDArray[np.int64] | None = None  # in a file that is read: lines or rows, from 1

    def select(self, rows: NDArray[np.intp]) -> "Batch":
        """Only the rows at these positions."""
        return Batch(
            self.ids[rows],
            {name: values[rows] for name, values in self.fields.items()},
            None if self.words is None else [self.words[row] for row in rows.tolist()],
            None if self.places is None else self.places[rows],
        )


@dataclass(frozen=True)
class Outgoing:
    """What a format's `write` is given."""

    count: int
    fields: Fields
    settings: str
    has_words: bool
    batches: Iterable[Batch]
    compression: str | None = None


@dataclass(frozen=True)
class ReadOptions:
    """What a format's `read` is given. `import_table` explains the fields."""

    keys: Keys = "auto"
    salt: str = ""
    array: str | None = None
    exact_ids: bool = False
    worded: bool = False  # the table has words, so keys that look like numbers are words too
    dtype: DTypeLike = np.float32  # what to parse text as
    progress: Progress = no_progress


@dataclass(frozen=True)
class Incoming:
    """What a format's `read` returns. Each call of `batches` reads the file from its start."""

    fields: Fields
    batches: Callable[[], Iterator[Batch]]
    settings: str | None = None
    unit: str = "row"
    dtype: str | None = None  # the row type that the file states


def find_name(names: Iterable[str], wanted: Sequence[str]) -> str | None:
    """The one of `names` that comes first in `wanted`, in any letter case."""
    own = {name.casefold(): name for name in names}
    return next((own[name] for name in wanted if name in own), None)


def choose_rows(path: Path, matrices: Sequence[str], chosen: str | None) -> str:
    """Which of a file's two-dimensional arrays holds the weights."""
    if chosen in matrices:
        return str(chosen)
    if chosen is None and (name := find_name(matrices, _ROW_NAMES)):
        return name
    if chosen is None and len(matrices) == 1:
        return matrices[0]
    if not matrices:
        raise ValueError(f"{path} holds no two-dimensional array of numbers")
    raise ValueError(f"{path} holds the arrays {some(matrices)}; choose one with --array")


def as_ids(path: Path, name: str, values: NDArray[Any]) -> Ids:
    """A binary file's ids. Unsigned ones map by their bits."""
    if values.dtype.kind not in "iu":
        raise ValueError(f"{path}: {name} is of type {values.dtype}; ids must be integers")
    return values.astype(np.int64, copy=False)


def row_bytes(fields: Mapping[str, np.dtype[Any]]) -> int:
    """The size of one row with all its fields."""
    return sum(kind.itemsize for kind in fields.values())
