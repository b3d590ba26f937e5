"""Putting one file's rows into one table, and saying where a bad one is."""

import json
import warnings
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embervault.storage import Optimizer, StoreLike, TableLike, TableSpec
from embervault.storage._settings import check_integer
from embervault.storage.protocol import Ids
from embervault.storage.spec import DIM_MAX
from embervault.tools.exchange.exporting import state_fields
from embervault.tools.exchange.model import Batch, Incoming
from embervault.tools.streams import ahead, is_among

_WHOLE = "\0records"  # No field of a file has this name.


@dataclass(frozen=True)
class Settings:
    """What an exported file says about its table. Only a file with state has a `clock`."""

    table: str
    spec: TableSpec
    clock: dict[str, int]

    @classmethod
    def of(cls, path: Path, incoming: Incoming) -> "Settings | None":
        """Those of a file, if `export` wrote it."""
        if incoming.settings is None:
            return None
        try:
            stored = json.loads(incoming.settings)
            table, spec = str(stored.pop("table")), TableSpec.from_json(stored.pop("spec"))
            names = ("pushes", "step", "day") if stored else ()
            return cls(table, spec, {n: check_integer(n, stored[n], -(2**31)) for n in names})
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ValueError(f"{path}: the table's settings in it are damaged: {error}") from None


def open_target(
    store: StoreLike, name: str, path: Path, incoming: Incoming, dtype: str | None
) -> TableLike:
    """The table, which is made as the file describes it if it is new."""
    dim, settings = incoming.fields["rows"].shape[0], Settings.of(path, incoming)
    if name in store.tables:
        table = store.table(name, dtype=dtype)
        if table.dim != dim:
            raise ValueError(f"{path} has rows of {dim} numbers, but {name!r} has {table.dim}")
        return table
    if settings and settings.spec.dim == dim:
        spec = settings.spec
        if name != settings.table:  # A default seed comes from the table's name.
            spec = spec.with_seed(spec.seed(settings.table))
    elif 0 < dim <= DIM_MAX:
        spec = TableSpec(dim, incoming.dtype or "float32")
    else:
        raise ValueError(f"{path} has rows of {dim} numbers; a table's have 1 to {DIM_MAX}")
    return store.open_table(name, replace(spec, dtype=dtype or spec.dtype))


def adopt_state(table: TableLike, path: Path, incoming: Incoming) -> list[str]:
    """Ready `table` for the file's slots and counters, and name them."""
    settings = Settings.of(path, incoming)
    if settings is None or not settings.clock:
        return []
    theirs, ours = settings.spec.optimizer, table.spec.optimizer
    if theirs and not ours:
        table.set_optimizer(theirs)
    elif theirs and ours and _layout(theirs) != _layout(ours):
        raise ValueError(
            f"{path} holds the state of {type(theirs).__name__}, which does not fit the "
            f"{type(ours).__name__} of {table.name!r}; pass --no-state to import the weights alone"
        )
    held, wanted = state_fields(settings.spec), state_fields(table.spec)
    for name, kind in held.items():
        if name not in incoming.fields or incoming.fields[name].shape != kind.shape:
            raise ValueError(f"{path} lacks all or part of {name}; pass --no-state to go without")
    if held.keys() - wanted.keys():
        warnings.warn(f"{table.name!r} has no life cycle, so it takes no counters", stacklevel=1)
    table.set_pushes(max(table.pushes, settings.clock["pushes"]))
    return [name for name in held if name in wanted]


def _layout(optimizer: Optimizer) -> list[str]:
    return [optimizer.formula, *(slot.name for slot in optimizer.slots)]


def _fill(records: NDArray[np.void], fields: dict[str, Any]) -> None:
    with np.errstate(over="ignore"):  # The table refuses the infinity, and names its id.
        for name, values in fields.items():
            records[name] = values


class Loader:
    """Loads a file inside `store.atomic()`. Afterwards, its attributes say what it found."""

    def __init__(self, table: TableLike, path: Path, incoming: Incoming, state: list[str]) -> None:
        self._table, self._path, self._incoming, self._state = table, path, incoming, state
        self._spec, self._was_empty = table.spec, not len(table)
        self.rows = self.skipped = 0
        self.word_ids: list[Ids] = []
        self.words: list[str] = []

    def run(self, allowed: Ids | None) -> None:
        """Load the rows that `allowed` lets pass."""
        seen = []
        with closing(ahead(self._prepared(allowed))) as batches:
            for batch in batches:
                self._store_or_blame(batch)
                self.rows += len(batch.ids)
                if not self._was_empty:  # An empty table's length shows duplicates at no cost.
                    seen.append(batch.ids)
                if batch.words is not None:
                    self.word_ids.append(batch.ids[np.array([*map(bool, batch.words)], bool)])
                    self.words += filter(None, batch.words)
        if self._was_empty and len(self._table) != self.rows:
            seen = [batch.ids for batch in self._incoming.batches()]
        self._refuse_duplicates(seen, allowed)

    def _prepared(self, allowed: Ids | None) -> Iterator[Batch]:
        """Where the file has all of a record, its fields become one, of the name `_WHOLE`."""
        spec = self._spec
        whole = spec.dtype == spec.compute_dtype.name and self._state == list(state_fields(spec))
        for batch in self._incoming.batches():
            if allowed is not None:
                self.skipped += len(batch.ids)
                batch = batch.select(np.flatnonzero(is_among(batch.ids, allowed)))
                self.skipped -= len(batch.ids)
            if whole and self._state:
                records = np.empty(len(batch.ids), spec.record_dtype)
                _fill(records, {"weights": batch.fields["rows"]} | self._state_of(batch))
                batch = batch._replace(fields={_WHOLE: records})
            yield batch

    def _state_of(self, batch: Batch) -> dict[str, Any]:
        return {name: batch.fields[name] for name in self._state}

    def _store(self, batch: Batch) -> None:
        if _WHOLE in batch.fields:
            self._table.assign_records(batch.ids, batch.fields[_WHOLE])
            return
        self._table.assign(batch.ids, batch.fields["rows"])
        # The slots of a row that was there belong to weights that are gone.
        fresh = {} if self._was_empty else {slot.name: slot.initial for slot in self._spec.slots}
        if state := fresh | self._state_of(batch):
            records = self._table.pull_records(batch.ids).records
            _fill(records, state)
            self._table.assign_records(batch.ids, records)

    def _store_or_blame(self, batch: Batch) -> None:
        """The table names the id that it refuses; halving the batch finds that id's line."""
        try:
            self._store(batch)
        except ValueError as error:
            if len(batch.ids) <= 1:
                raise ValueError(f"{self._place(batch, 0)}: {error}") from None
            for half in np.array_split(np.arange(len(batch.ids)), 2):
                self._store_or_blame(batch.select(half))
            raise

    def _place(self, batch: Batch, row: int) -> str:
        assert batch.places is not None
        return f"{self._path}, {self._incoming.unit} {batch.places[row]}"

    def _refuse_duplicates(self, seen: list[Ids], allowed: Ids | None) -> None:
        ids = np.concatenate([np.empty(0, np.int64), *seen])
        seen.clear()
        ids.sort()
        repeated = ids[1:][ids[1:] == ids[:-1]]
        if allowed is not None:
            repeated = repeated[is_among(repeated, allowed)]
        if not len(repeated):
            return
        first_places = np.zeros(len(repeated), np.int64)
        for batch in self._incoming.batches():
            assert batch.places is not None
            for row in np.flatnonzero(is_among(batch.ids, repeated)).tolist():
                at = np.searchsorted(repeated, batch.ids[row])
                if first_places[at]:
                    word = batch.words[row] if batch.words else None
                    key = f"the word {word!r}" if word else f"the id {batch.ids[row]}"
                    first = f"{self._incoming.unit} {first_places[at]}"
                    raise ValueError(f"{self._place(batch, row)}: {key} is a duplicate of {first}")
                first_places[at] = batch.places[row]
        raise ValueError(f"{self._path} changed while it was being read")
