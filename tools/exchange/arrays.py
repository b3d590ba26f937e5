"""Reading the formats that are a set of named arrays: npy, npz and safetensors."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from embervault.storage.hashing import hash_text
from embervault.tools.exchange.model import (
    ID_NAMES,
    WORD_NAMES,
    Batch,
    Incoming,
    ReadOptions,
    as_ids,
    choose_rows,
    find_name,
    row_bytes,
)
from embervault.tools.streams import batch_rows

Parts = Callable[[int], Iterator[NDArray[Any]]]


@dataclass(frozen=True)
class StoredArray:
    """An array in a file. `parts(n)` reads it `n` rows at a time."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    parts: Parts
    row_type: str | None = None  # where `dtype` cannot say it: bfloat16


def stream_parts(
    path: Path,
    open_stream: Callable[[], AbstractContextManager[IO[bytes]]],
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
) -> Parts:
    """`StoredArray.parts` for a stream that starts at the array's first byte."""

    def parts(rows: int) -> Iterator[NDArray[Any]]:
        with open_stream() as stream:
            for start in range(0, shape[0], rows):
                part = np.empty((min(rows, shape[0] - start), *shape[1:]), dtype)
                if stream.readinto(part.reshape(-1).view(np.uint8)) != part.nbytes:  # type: ignore[attr-defined]
                    raise ValueError(f"{path} is cut short, after row {start}")
                yield part

    return parts


def open_at(path: Path, offset: int) -> IO[bytes]:
    """The file, from `offset` on."""
    file = path.open("rb")
    file.seek(offset)
    return file


def _key_names(path: Path, arrays: Mapping[str, StoredArray]) -> tuple[str | None, str | None]:
    lists = [name for name, array in arrays.items() if len(array.shape) == 1]
    texts = [name for name in lists if arrays[name].dtype.kind in "OSU"]
    words = find_name(texts, WORD_NAMES + ID_NAMES)
    ids = find_name([name for name in arrays if name != words], ID_NAMES)
    if ids is not None and arrays[ids].shape[1:] not in ((), (1,)):
        raise ValueError(f"{path}: {ids} has the shape {arrays[ids].shape}, not one id a row")
    return ids, words


def _choose_fields(
    path: Path, arrays: Mapping[str, StoredArray], ours: bool, options: ReadOptions
) -> dict[str, str]:
    """The array for each field, and for `ids` and `words` if the file has them."""
    ids, words = _key_names(path, arrays)
    numeric = [n for n, a in arrays.items() if a.dtype.kind in "fiu" and n != ids and a.shape]
    rows = choose_rows(path, [n for n in numeric if len(arrays[n].shape) == 2], options.array)
    count = arrays[rows].shape[:1]
    if ids is None and words is None and options.keys != "ids":
        keys = [n for n, a in arrays.items() if a.shape == count and a.dtype.kind in "iuOSU"]
        if keys:
            raise ValueError(
                f"{path} has no array named ids or words; rename {keys[0]}, "
                "or pass --keys ids to number the rows from 0"
            )
    state = {name: name for name in numeric if name != "rows"} if ours and rows == "rows" else {}
    named = {"ids": ids, "words": words, "rows": rows, **state}
    chosen = {field: name for field, name in named.items() if name is not None}
    for name in chosen.values():
        if arrays[name].shape[:1] != count:
            raise ValueError(f"{path} has {arrays[name].shape[0]} {name} but {count[0]} {rows}")
    return chosen


def read_arrays(
    path: Path, arrays: Mapping[str, StoredArray], settings: str | None, options: ReadOptions
) -> Incoming:
    """The table that `arrays` hold. With neither ids nor words, rows are numbered from 0."""
    names = _choose_fields(path, arrays, settings is not None, options)
    chosen = {field: arrays[name] for field, name in names.items()}
    kinds = {field: np.dtype((array.dtype, array.shape[1:])) for field, array in chosen.items()}
    weights = chosen["rows"]

    def batches() -> Iterator[Batch]:
        step, done = batch_rows(row_bytes(kinds)), 0
        for parts in zip(*(array.parts(step) for array in chosen.values()), strict=True):
            fields = dict(zip(chosen, parts, strict=True))
            numbers = np.arange(done, done := done + len(fields["rows"]))
            words = fields.pop("words").astype(str).tolist() if "words" in fields else None
            if "ids" in fields:
                ids = as_ids(path, names["ids"], fields.pop("ids").reshape(-1))
            else:
                ids = numbers if words is None else hash_text(words, options.salt)
            options.progress(done, weights.shape[0])
            yield Batch(ids, fields, words, numbers + 1)

    fields = {field: kind for field, kind in kinds.items() if field not in ("ids", "words")}
    row_type = weights.row_type or (weights.dtype.name if weights.dtype.kind == "f" else None)
    return Incoming(fields, batches, settings, dtype=row_type)
