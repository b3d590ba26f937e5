"""Weights-only bases and deltas, for replicas to follow."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from embervault.storage.initializers import Zeros
from embervault.storage.pieces.destination import Destination
from embervault.storage.pieces.filters import Filters, Selection
from embervault.storage.pieces.manifest import Piece, PieceError
from embervault.storage.pieces.parts import Change, PartWriter, Progress, changes_in, scratch_store
from embervault.storage.pieces.places import Location
from embervault.storage.pieces.sending import Sender
from embervault.storage.pieces.source import Changes, Sendable, reading
from embervault.storage.protocol import Records, TableLike
from embervault.storage.spec import TableSpec

_MARKS = TableSpec(2, "float64", initializer=Zeros())


class _Baseline(ExitStack):
    """Which rows a filtered model has, and their marks: the replay of its `baseline` parts."""

    def __init__(self) -> None:
        super().__init__()
        self.tables: dict[str, TableLike] = {}
        self._applied: list[str] = []

    def catch_up(self, destination: Destination, chain: Sequence[Piece], names: list[str]) -> None:
        """Stand at the end of `chain`, reading only the pieces that are new."""
        done, ids = self._applied, [piece.id for piece in chain]
        self._applied = []  # A failure below leaves nothing to build on.
        if not done or done != ids[: len(done)]:
            self.close()
            done, self.tables = [], {}
            if names:
                folder = self.enter_context(tempfile.TemporaryDirectory(prefix="embervault-"))
                self._store = self.enter_context(scratch_store(Path(folder)))
                self.tables = {name: self._store.open_table(name, _MARKS) for name in names}
        for piece in chain[len(done) :]:
            for part in (part for part in piece.parts if part.role == "baseline"):
                for change in changes_in(destination, piece, part):
                    change.apply(self.tables[change.table])
        if names:
            self._store.checkpoint()  # Lets the store reclaim the marks that were replaced.
        self._applied = ids


class _TableWriter:
    """Writes one table's share of a piece."""

    def __init__(
        self, selection: Selection, rows: PartWriter, marks: PartWriter, baseline: TableLike | None
    ) -> None:
        self._selection, self._rows, self._marks = selection, rows, marks
        self._baseline = baseline

    def write(self, changes: Changes, *, rescan: bool) -> None:
        for batch in changes.written():
            self._weigh(batch, changed=True)
        if rescan:
            for batch in changes.unchanged():
                self._weigh(batch, changed=False)
        known = self._selection.allows if self._baseline is None else self._baseline.contains
        for ids in changes.deleted():
            self._delete(ids[known(ids)])

    def _weigh(self, batch: Records, *, changed: bool) -> None:
        send = self._selection.passes(batch)
        if self._baseline is not None:
            known = self._baseline.contains(batch.ids)
            self._delete(batch.ids[known & ~send])
            gained = changed and self._selection.has_gained(batch, self._baseline.pull(batch.ids))
            send &= ~known | gained
        if not send.all():
            batch = Records(batch.ids[send], batch.records.compress(send))
        name = self._selection.name
        self._rows.add(Change(name, batch.ids, self._selection.weights_only(batch)))
        if self._baseline is not None:
            marks = np.empty(len(batch.ids), _MARKS.record_dtype)
            marks["weights"] = self._selection.marks(batch)
            self._marks.add(Change(name, batch.ids, marks))

    def _delete(self, ids: NDArray[np.int64]) -> None:
        self._rows.add(Change(self._selection.name, ids, None))
        if self._baseline is not None:
            self._marks.add(Change(self._selection.name, ids, None))


class Publisher:
    """Publishes one model to `url`, again and again. All its state is with the destination.

    `model_id` defaults to the id of the store or cluster. Only the `keep` newest bases stay, each
    with its deltas; None keeps all.
    """

    def __init__(
        self,
        url: Location,
        filters: Filters | None = None,
        *,
        model_id: str | None = None,
        keep: int | None = 2,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._destination = Destination(url, storage_options)
        self._filters, self._model_id, self._keep = filters or Filters(), model_id, keep
        self._baseline = _Baseline()

    def publish(
        self,
        store: Sendable,
        *,
        version: int | str | None = None,
        base: bool = False,
        progress: Progress | None = None,
    ) -> Piece | None:
        """Publish a durable checkpoint. Returns None if it is the newest piece already.

        It is a delta, unless `base` is set or the history since the last piece is gone.
        """
        with reading(store, version) as source:
            tables = self._filters.published_specs(source.specs)
            specs = {name: source.specs[name] for name in tables}
            model, digest = self._model_id or source.id, self._filters.digest(specs)
            sender = Sender(self._destination, source, "model", model, tables, digest, self._keep)
            reason = "it was asked for" if base else sender.reason_for_base()
            if reason is None and sender.up_to_date:
                return None
            marked = [name for name, spec in specs.items() if self._filters.uses_counters(spec)]
            try:
                self._baseline.catch_up(self._destination, [] if reason else sender.chain, marked)
            except PieceError as error:
                reason = str(error)
                self._baseline.catch_up(self._destination, [], marked)
            return sender.send(reason, partial(self._write, sender, progress))

    def _write(
        self, sender: Sender, progress: Progress | None, piece: Piece, since: Sequence[int | None]
    ) -> list[PartWriter]:
        source, baselines = sender.source, self._baseline.tables
        chosen = [Selection(self._filters, source, *table) for table in piece.tables.items()]
        mark_specs = dict.fromkeys(baselines, _MARKS)
        with (
            PartWriter(self._destination, piece, "rows", piece.tables, progress) as rows,
            PartWriter(self._destination, piece, "baseline", mark_specs) as marks,
        ):
            for store, store_since in zip(source.stores, since, strict=True):
                for selection in chosen:
                    rescan = piece.kind == "delta" and selection.can_shift(sender.chain[-1].day)
                    writer = _TableWriter(selection, rows, marks, baselines.get(selection.name))
                    writer.write(Changes(store, selection.name, store_since), rescan=rescan)
            # A model is one store, however many shards trained it.
            rows.end_shard()
            marks.end_shard()
        return [rows, marks]

    def close(self) -> None:
        """Delete the local copy of the baseline."""
        self._baseline.close()
        self._baseline = _Baseline()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def publish(
    store: Sendable,
    url: Location,
    filters: Filters | None = None,
    *,
    version: int | str | None = None,
    base: bool = False,
    model_id: str | None = None,
    keep: int | None = 2,
    storage_options: Mapping[str, Any] | None = None,
) -> Piece | None:
    """Publish once; see `Publisher`."""
    with Publisher(
        url, filters, model_id=model_id, keep=keep, storage_options=storage_options
    ) as p:
        return p.publish(store, version=version, base=base)
