"""Attachments are cut into records of a space of their own, and so are versioned, checksummed and
compacted as rows are. Piece `i` of the attachment in slot `s` has the id `s * 2**32 + i`."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from embervault.ffi.stores import Engine
from embervault.ffi.tables import EngineTable, Layout
from embervault.storage._settings import check_name
from embervault.storage.catalog import Catalog
from embervault.storage.errors import CorruptionError

PIECE = np.dtype("V4096")


def _ids(slot: int, size: int) -> NDArray[np.int64]:
    return (slot << 32) + np.arange(-(-size // PIECE.itemsize), dtype=np.int64)


def _lost(folder: Path, name: str) -> CorruptionError:
    return CorruptionError(f"the log in {folder} has lost part of the attachment {name!r}")


def check_attachments(attachments: object) -> dict[str, bytes | None]:
    """Names and bytes, or `None` for one to remove."""
    if not isinstance(attachments, Mapping):
        raise TypeError(f"attachments must map names to bytes, not be {type(attachments).__name__}")
    for name, value in attachments.items():
        check_name("an attachment's name", name)
        if not isinstance(value, bytes | bytearray | memoryview | None):
            raise TypeError(f"attachment {name!r} must be bytes, not {type(value).__name__}")
    return {name: None if value is None else bytes(value) for name, value in attachments.items()}


class Attachments(Mapping[str, bytes]):
    """Those of the live catalog. Each is read at first use."""

    def __init__(self, engine: Engine, folder: Path) -> None:
        self._engine, self._folder = engine, folder
        self._table: EngineTable | None = None
        self._space = 0
        self._places: Mapping[str, tuple[int, int]] = {}
        self._values: dict[str, bytes] = {}

    def show(self, catalog: Catalog) -> None:
        """Follow a catalog that was restored."""
        self._open(catalog.attachment_space)
        self._places, self._values = catalog.attachments, {}

    def _open(self, space: int) -> None:
        if space != self._space:
            if self._table:
                self._table.set_layout(None)
            layout = Layout("attachments", space, PIECE.itemsize)
            self._table, self._space = self._engine.table(layout) if space else None, space

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __getitem__(self, name: str) -> bytes:
        slot, size = self._places[name]
        if name not in self._values:
            if not self._table or size > self._engine.tally(self._space).rows * PIECE.itemsize:
                raise _lost(self._folder, name)
            ids = _ids(slot, size)
            pieces = np.empty(len(ids), PIECE)
            if not self._table.find(ids, pieces).all():
                raise _lost(self._folder, name)
            self._values[name] = pieces.view(np.uint8)[:size].tobytes()
        return self._values[name]

    def __repr__(self) -> str:
        return f"<attachments { {name: size for name, (_, size) in self._places.items()} }>"

    def changes(self, wanted: Mapping[str, bytes | None]) -> dict[str, bytes | None]:
        """Those of `wanted` that would change anything."""

        def is_stored(name: str, value: bytes | None) -> bool:
            if value is None or name not in self._places:
                return value is None and name not in self._places
            return self._places[name][1] == len(value) and self[name] == value

        return {name: value for name, value in wanted.items() if not is_stored(name, value)}

    def store(self, catalog: Catalog, changes: Mapping[str, bytes | None]) -> Catalog:
        """Write `changes`, all or none, and return the catalog that has them."""
        if changes:
            self._write(changes)
        return dataclasses.replace(catalog, attachment_space=self._space, attachments=self._places)

    def _write(self, changes: Mapping[str, bytes | None]) -> None:
        self._open(self._space or self._engine.create_space())
        assert self._table
        places = {name: place for name, place in self._places.items() if name not in changes}
        taken = {slot for slot, _ in self._places.values()}
        free_slots = (slot for slot in itertools.count() if slot not in taken)
        written = {name: value for name, value in changes.items() if value is not None}
        for name, value in written.items():
            places[name] = (next(free_slots), len(value))
            ids, whole = _ids(*places[name]), len(value) // PIECE.itemsize
            rest = value[whole * PIECE.itemsize :]
            self._table.assign(ids[:whole], np.frombuffer(value, PIECE, whole))
            if rest:
                padded = rest.ljust(PIECE.itemsize, b"\0")
                self._table.assign(ids[whole:], np.frombuffer(padded, PIECE))
        replaced = [_ids(*self._places[name]) for name in changes if name in self._places]
        values = {k: v for k, v in self._values.items() if k not in changes} | written
        self._places, self._values = places, values
        # Last, so that an interruption can only leave pieces over.
        if replaced:
            self._table.delete(np.concatenate(replaced))

    def of_version(self, version: int, catalog: Catalog) -> dict[str, bytes]:
        """All those of a kept version."""
        if not catalog.attachments:
            return {}
        pieces: dict[int, bytes] = {}
        for ids, records in self._engine.scan(catalog.attachment_space, PIECE, version):
            pieces.update(zip(ids.tolist(), records.tolist(), strict=True))
        values = {}
        for name, (slot, size) in catalog.attachments.items():
            wanted = _ids(slot, min(size, (len(pieces) + 1) * PIECE.itemsize)).tolist()
            if not all(piece in pieces for piece in wanted):
                raise _lost(self._folder, name)
            values[name] = b"".join(pieces[piece] for piece in wanted)[:size]
        return values
