"""Reading files into tables, all or nothing."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import DTypeLike

from embervault.storage import StoreLike
from embervault.storage.spec import dtype_name
from embervault.tools.exchange.allow_list import AllowList, allowed_ids
from embervault.tools.exchange.formats import (
    all_formats,
    compression_of,
    find_format,
    name_of,
    suffix_of,
)
from embervault.tools.exchange.loading import Loader, Settings, adopt_state, open_target
from embervault.tools.exchange.model import Keys, ReadOptions
from embervault.tools.output import is_vacant, new_folder
from embervault.tools.stores import FilePath, Location, open_for_loading, paths_of, writing
from embervault.tools.streams import Progress, no_progress
from embervault.tools.words import Words, attachment_name


@dataclass(frozen=True)
class Imported:
    """One file in one table.

    Attributes:
        rows: Rows stored: `added` new ones, and the rest in place of old ones.
        skipped: Rows that the allow-list kept out.
        words: How many of the rows came with a word.
        state: The slots and counters that came with the weights.
        version: The checkpoint that holds the import.
    """

    table: str
    file: str
    format: str
    rows: int
    added: int
    skipped: int
    words: int
    dim: int
    state: list[str]
    version: int = 0


@dataclass(frozen=True)
class _Choices:
    format: str | None = None
    state: bool = True
    allow: AllowList | None = None
    replace: bool = False
    dtype: DTypeLike | None = None
    keys: Keys = "auto"
    salt: str = ""
    array: str | None = None
    exact_ids: bool = False
    progress: Progress = no_progress


@contextmanager
def _opening(target: Location | StoreLike) -> Iterator[StoreLike]:
    if not isinstance(target, str | os.PathLike | Sequence):
        yield target
    elif len(paths := paths_of(target)) == 1 and is_vacant(paths[0]):
        with new_folder(paths[0]) as draft, open_for_loading(draft) as store:
            yield store
    else:
        with writing(target) as opened:
            yield opened


def _load(
    store: StoreLike, name: str, path: Path, choices: _Choices
) -> tuple[Imported, bytes | None]:
    """Also returns the attachment of the table's words."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder; to import every file in it, pass --all")
    module = find_format(path, choices.format, "read")
    path.open("rb").close()  # Some libraries do not name a file that they cannot open.
    old = store.tables.get(name)
    known = (
        Words.of_table(store.attachments, name) if old is not None and not choices.replace else None
    )
    dtype = None if choices.dtype is None else dtype_name(choices.dtype)
    options = ReadOptions(choices.keys, choices.salt, choices.array, choices.exact_ids, bool(known))
    incoming = module.read(path, options)
    table = open_target(store, name, path, incoming, dtype)
    options = replace(options, dtype=table.spec.compute_dtype, progress=choices.progress)
    incoming = module.read(path, options)
    allowed = None if choices.allow is None else allowed_ids(choices.allow, options)
    if choices.replace:
        table.clear()
    state = adopt_state(table, path, incoming) if choices.state else []
    if state and not store.versions() and (settings := Settings.of(path, incoming)):
        store.set_step(settings.clock["step"])  # The counters' dates are on this clock.
        store.set_day(settings.clock["day"])
    before, loader = len(table), Loader(table, path, incoming, state)
    loader.run(allowed)
    if loader.words:
        ids = np.concatenate(loader.word_ids + ([known.ids] if known else []))
        known = Words.of_pairs(ids, loader.words + (known.find(known.ids) if known else []))
    counts = loader.rows, len(table) - before, loader.skipped, len(loader.words)
    result = Imported(name, str(path), name_of(module), *counts, table.dim, state)
    return result, known.to_bytes() if known else None


def _import(
    target: Location | StoreLike, files: Mapping[str, Path], choices: _Choices
) -> list[Imported]:
    with _opening(target) as store:
        with store.atomic():
            loaded = [_load(store, name, path, choices) for name, path in files.items()]
        words = {attachment_name(result.table): stored for result, stored in loaded}
        (checkpoint := store.checkpoint(attachments=words)).wait()
    return [replace(result, version=checkpoint.version) for result, _ in loaded]


def import_table(
    target: Location | StoreLike,
    table: str,
    file: FilePath,
    *,
    format: str | None = None,
    state: bool = True,
    allow: AllowList | None = None,
    replace: bool = False,
    dtype: DTypeLike | None = None,
    keys: Keys = "auto",
    salt: str = "",
    array: str | None = None,
    exact_ids: bool = False,
    progress: Progress = no_progress,
) -> Imported:
    """Store a file's rows as one new version, making the table and the store if need be.

    If anything in the file is wrong, the `ValueError` says where, and nothing has changed.

    Args:
        format: By default, the one that the file's suffix stands for.
        state: Take the slots, counters and `t`, if the file has them. Otherwise the slots of the
            imported rows start at the optimizer's initial values.
        allow: Store only these ids, or those listed in this file.
        replace: Delete the table's other rows.
        dtype: The row type of a new table. By default the file's, and float32 for text.
        keys: Whether keys in text are `ids` or `words`. By default a column's name decides; or
            else they are ids if most are numbers and the table has no words yet.
        salt: The salt with which `hash_text` turns words into ids.
        array: Which array, or which numbered columns, hold the weights if there are several.
        exact_ids: Accept long ids that look as if a spreadsheet had rounded them.
    """
    choices = _Choices(format, state, allow, replace, dtype, keys, salt, array, exact_ids, progress)
    return _import(target, {table: Path(file)}, choices)[0]


def import_tables(target: Location | StoreLike, folder: FilePath, **options: Any) -> list[Imported]:
    """`import_table` for every file in a folder, as one version. Their names name the tables."""
    choices = _Choices(**options)
    modules = (
        [find_format(Path(), choices.format, "read")] if choices.format else all_formats().values()
    )
    suffixes = {suffix for module in modules for suffix in module.SUFFIXES}
    files: dict[str, Path] = {}
    for path in sorted(Path(folder).iterdir()):
        if path.is_file() and suffix_of(path) in suffixes and not path.name.startswith("."):
            name = unquote((path.with_suffix("") if compression_of(path) else path).stem)
            if files.setdefault(name, path) != path:
                raise ValueError(f"{files[name]} and {path} would both fill the table {name!r}")
    if not files:
        raise ValueError(f"{Path(folder)} holds no file that ends in {' '.join(sorted(suffixes))}")
    return _import(target, files, choices)
