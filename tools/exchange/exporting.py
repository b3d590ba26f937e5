"""Writing tables to files."""

import json
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import quote

import numpy as np

from embervault.storage import Records, StoreLike, TableLike, TableSpec
from embervault.storage.protocol import Ids
from embervault.tools.exchange.allow_list import AllowList, allowed_ids
from embervault.tools.exchange.formats import compression_of, find_format, name_of
from embervault.tools.exchange.model import Batch, Fields, Keys, Outgoing, ReadOptions
from embervault.tools.heat import heat_of
from embervault.tools.output import new_file
from embervault.tools.stores import FilePath, Location, VersionKey, find_table, reading
from embervault.tools.streams import Leaders, Progress, ahead, batch_rows, is_among, no_progress
from embervault.tools.words import Words


@dataclass(frozen=True)
class Exported:
    """One table in one file. `state` names the slots and counters that went with the weights."""

    table: str
    file: str
    format: str
    rows: int
    dim: int
    state: list[str]
    bytes: int


@dataclass(frozen=True)
class Selection:
    """Which rows, and what of them. `export_table` explains the fields."""

    state: bool = False
    allow: AllowList | None = None
    hottest: int | None = None
    keys: Keys = "auto"
    salt: str = ""
    exact_ids: bool = False


def state_fields(spec: TableSpec) -> Fields:
    """A table's slots and counters."""
    return {name: spec.record_dtype[name] for name in (spec.record_dtype.names or ())[1:]}


def _hottest(table: TableLike, count: int, allowed: Ids | None) -> Ids:
    if (heat := heat_of(table.spec)) is None:
        raise ValueError(
            f"the table {table.name!r} does not record which rows are hot: that takes a life "
            "cycle, or the accumulator of Adagrad or Ftrl"
        )
    if count < 1:
        raise ValueError(f"hottest must be 1 or more, not {count}")
    leaders = Leaders(count)
    for ids, records in table.scan_records():
        chosen = slice(None) if allowed is None else is_among(ids, allowed)
        leaders.add(ids[chosen], heat.of(records)[chosen])
    return leaders.result()[0]


def _select(table: TableLike, selection: Selection, worded: bool) -> tuple[int, Iterator[Records]]:
    ids = None
    if selection.allow is not None:
        options = ReadOptions(selection.keys, selection.salt, None, selection.exact_ids, worded)
        ids = allowed_ids(selection.allow, options)
        if (size := table.spec.vocabulary_size) is not None:
            ids = ids[(ids >= 0) & (ids < size)]
    if selection.hottest is not None:
        ids = _hottest(table, selection.hottest, ids)
    elif ids is None:
        return len(table), table.scan_records()
    else:
        ids = ids[table.contains(ids)]
        if len(table) and not len(ids):
            warnings.warn(f"no row of {table.name!r} is on the allow-list", stacklevel=1)
    step = batch_rows(table.spec.record_dtype.itemsize)
    return len(ids), (table.pull_records(ids[i : i + step]) for i in range(0, len(ids), step))


def _write(
    store: StoreLike,
    name: str,
    path: Path,
    draft: Path,
    module: ModuleType,
    selection: Selection,
    progress: Progress,
) -> Exported:
    if selection.state and not getattr(module, "HOLDS_STATE", True):
        raise ValueError(f"{name_of(module)} files have no place for optimizer state")
    table = find_table(store.tables, name)
    spec, words = table.spec, Words.of_table(store.attachments, name)
    state = state_fields(spec) if selection.state else {}
    count, found = _select(table, selection, words is not None)

    def batches() -> Iterator[Batch]:
        done = 0
        for ids, records in filter(lambda batch: len(batch.ids), found):
            if (done := done + len(ids)) > count:
                break
            as_stored = spec.dtype == spec.compute_dtype.name
            fields = {"rows": records["weights"] if as_stored else spec.weights_of(records)}
            fields |= {field: records[field] for field in state}
            yield Batch(ids, fields, words.find(ids) if words else None)
            progress(done, count)
        if done != count:
            raise ValueError(f"the table {name!r} changed during the export; export a version")

    clock = {"pushes": table.pushes, "step": store.step, "day": store.day} if state else {}
    settings = json.dumps({"table": name, "spec": spec.to_json(), **clock})
    fields = {"rows": np.dtype((spec.compute_dtype, (spec.dim,))), **state}
    with closing(ahead(batches())) as coming:
        outgoing = Outgoing(count, fields, settings, bool(words), coming, compression_of(path))
        module.write(draft, outgoing)
    size = draft.stat().st_size
    return Exported(name, str(path), name_of(module), count, spec.dim, list(state), size)


def export_table(
    source: Location | StoreLike,
    table: str,
    file: FilePath,
    *,
    version: VersionKey = None,
    format: str | None = None,
    state: bool = False,
    allow: AllowList | None = None,
    hottest: int | None = None,
    keys: Keys = "auto",
    salt: str = "",
    exact_ids: bool = False,
    force: bool = False,
    progress: Progress = no_progress,
) -> Exported:
    """Write a table's rows to a file, in bounded memory. The file appears whole or not at all.

    Args:
        format: By default, the one that the file's suffix stands for.
        state: Also write the slots, the counters and the optimizer's `t`.
        allow: Write only these ids, or those listed in this file.
        hottest: Write only this many rows, the most used first.
        keys, salt, exact_ids: How to read the file `allow`; see `import_table`.
    """
    path = Path(file)
    module = find_format(path, format, "write")
    selection = Selection(state, allow, hottest, keys, salt, exact_ids)
    with reading(source, version) as store, new_file(path, force) as draft:
        return _write(store, table, path, draft, module, selection, progress)


def export_tables(
    source: Location | StoreLike,
    folder: FilePath,
    *,
    version: VersionKey = None,
    format: str | None = None,
    force: bool = False,
    progress: Progress = no_progress,
    **selection: Any,
) -> list[Exported]:
    """`export_table` for every table of one version, by default as Parquet.

    Each file is named after its table, percent-encoded. None appears until all are written.
    """
    folder = Path(folder)
    module = find_format(Path(), format or "parquet", "write")
    chosen, results = Selection(**selection), []
    with reading(source, version) as store, ExitStack() as files:
        folder.mkdir(parents=True, exist_ok=True)
        paths = {name: folder / (_file_stem(name) + module.SUFFIXES[0]) for name in store.tables}
        drafts = {name: files.enter_context(new_file(path, force)) for name, path in paths.items()}
        for name, path in paths.items():
            results.append(_write(store, name, path, drafts[name], module, chosen, progress))
    return results


def _file_stem(table: str) -> str:
    """No name may climb out of the folder, or hide its file."""
    return re.sub(r"^\.|[^\w.-]", lambda m: "%2E" if m[0] == "." else quote(m[0], safe=""), table)
