"""A store's head, as plain data."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from embervault.ffi._engine import ffi, lib
from embervault.ffi.status import check

FORMAT: int = lib.EV_FORMAT
BACKENDS = ("mmap", "pmem", "lmdb")  # in the order of `ev_backend`


class Tally(NamedTuple):
    """A space's counts."""

    rows: int = 0
    pushes: int = 0


class StoredVersion(NamedTuple):
    """A kept version. It needs nothing of the log past `tail`, a segment and an offset."""

    number: int
    epoch: int
    tail: tuple[int, int]
    name: str | None
    catalog: bytes
    tallies: dict[int, Tally]


class Head(NamedTuple):
    """`segments` gives the length of each by its number; `versions` are oldest first."""

    id: str
    backend: str
    needed_bytes: int
    segments: dict[int, int]
    versions: list[StoredVersion]


def _version(stored: Any) -> StoredVersion:
    return StoredVersion(
        stored.number,
        stored.epoch,
        (stored.tail_segment, stored.tail_bytes),
        ffi.string(stored.name).decode(errors="replace") or None,
        ffi.string(stored.catalog),
        {t.space: Tally(t.rows, t.pushes) for t in stored.tallies[0 : stored.tally_count]},
    )


def head_from(fill: Any, *arguments: Any) -> Head:
    """Call an engine function whose last argument is an `ev_head` to fill."""
    head = ffi.new("ev_head *")
    check(fill(*arguments, head))
    try:
        return Head(
            ffi.buffer(head.id)[:].hex(),
            BACKENDS[head.backend],
            head.needed_bytes,
            {extent.number: extent.bytes for extent in head.extents[0 : head.extent_count]},
            [_version(version) for version in head.versions[0 : head.version_count]],
        )
    finally:
        lib.ev_head_free(head)


def read_head(folder: Path, *, salvage: bool = False) -> Head:
    """Read a folder's head; with `salvage`, its spare copy if need be."""
    return head_from(lib.ev_head_read, os.fsencode(folder), salvage)


def create_head(folder: Path, backend: str) -> None:
    """Durably make an empty folder a store."""
    if backend == "pmem":
        check(lib.ev_pmem_load())
    identity = ffi.from_buffer("uint64_t[]", bytearray(os.urandom(16)))
    check(lib.ev_head_create(os.fsencode(folder), BACKENDS.index(backend), identity))
