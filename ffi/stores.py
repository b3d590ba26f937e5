"""The engine's store. `engine/embervault.h` states what each call does."""

import enum
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from embervault.ffi import devices
from embervault.ffi._engine import ffi, lib
from embervault.ffi.calls import pointer
from embervault.ffi.heads import BACKENDS, Head, Tally, head_from
from embervault.ffi.status import check
from embervault.ffi.tables import EngineTable, Layout, layout_structs

WINDOW_MAX: int = lib.EV_WINDOW_MAX
_SCAN_BATCH_BYTES = 4 << 20


class State(NamedTuple):
    """`ev_state`."""

    version: int
    version_durable: int
    writes: int
    savepoints: int
    pushed: bool


class FindingKind(enum.IntEnum):
    """`ev_finding_kind`."""

    FILE = lib.EV_DAMAGED_FILE
    BLOCK = lib.EV_DAMAGED_BLOCK
    RECORD = lib.EV_DAMAGED_RECORD
    ODD_VALUE = lib.EV_ODD_VALUE


_FINDING = np.dtype(
    {
        "names": ["kind", "segment", "offset", "space", "born", "died", "id"],
        "formats": ["u4", "u8", "u8", "u8", "u8", "u8", "i8"],
    },
    align=True,
)


class Engine:
    """An open store. It takes over `device`, and closes it."""

    _store: Any = None

    def __init__(
        self, path: Path, backend: str, device: devices.Device | None, **options: int | bool
    ) -> None:
        self._device, self._pid = device, os.getpid()
        struct, alive = devices.wrap(device) if device else (ffi.NULL, None)
        self._alive = struct, alive
        folder, opened = ffi.new("char[]", os.fsencode(path)), ffi.new("ev_store **")
        fields = {"path": folder, "device": struct, "backend": BACKENDS.index(backend), **options}
        try:
            check(lib.ev_open(ffi.new("ev_options *", fields), opened))
        except BaseException:
            self.close()
            raise
        self._store = opened[0]

    def close(self) -> None:
        """Finish the checkpoints in flight, and let go of memory and files."""
        if self._store is not None:
            lib.ev_close(self._store)
        device, self._device = self._device, None
        if device and os.getpid() == self._pid:
            device.close()

    def __del__(self) -> None:
        self.close()
        if self._store is not None:
            lib.ev_free(self._store)
            self._store = None

    def _output(self, call: Any, kind: str, *arguments: Any) -> Any:
        output = ffi.new(kind)
        check(call(self._store, *arguments, output))
        return output[0]

    def head(self) -> Head:
        return head_from(lib.ev_head_of, self._store)

    def state(self) -> State:
        state = self._output(lib.ev_get_state, "ev_state *")
        return State(
            state.version, state.version_durable, state.writes, state.savepoints, state.pushed
        )

    def stats(self, space: int = 0) -> dict[str, Any]:
        stats = self._output(lib.ev_get_stats, "ev_stats *", space)
        return {name: getattr(stats, name) for name in dir(stats)}

    def check_writable(self) -> None:
        check(lib.ev_check_writable(self._store))

    def advise(self, *, page_cache: bool) -> None:
        check(lib.ev_advise(self._store, lib.EV_CACHE_ALWAYS if page_cache else lib.EV_CACHE_NEVER))

    def set_clock(self, step: int, day: int, *, ends_step: bool = False) -> None:
        check(lib.ev_set_clock(self._store, step, day, ends_step))

    def checkpoint(self, name: str | None, catalog: bytes, *, between_steps: bool) -> int:
        arguments = (name or "").encode(), catalog, between_steps
        return int(self._output(lib.ev_checkpoint, "uint64_t *", *arguments))

    def is_durable(self, version: int, *, wait: bool = False) -> bool:
        return bool(self._output(lib.ev_wait, "bool *", version, wait))

    def name_version(self, version: int, name: str | None) -> None:
        check(lib.ev_name_version(self._store, version, (name or "").encode()))

    def compact(self) -> None:
        check(lib.ev_compact(self._store))

    def revert(self, version: int) -> None:
        check(lib.ev_revert(self._store, version))

    def begin_savepoint(self) -> None:
        check(lib.ev_savepoint_begin(self._store))

    def end_savepoint(self, *, undo: bool) -> None:
        check(lib.ev_savepoint_end(self._store, undo))

    def refresh(self, version: int) -> None:
        check(lib.ev_refresh(self._store, version))

    def create_space(self) -> int:
        return int(self._output(lib.ev_space_create, "uint64_t *"))

    def tally(self, space: int) -> Tally:
        tally = self._output(lib.ev_space_tally, "ev_tally *", space)
        return Tally(tally.rows, tally.pushes)

    def set_pushes(self, space: int, pushes: int) -> None:
        check(lib.ev_space_set_pushes(self._store, space, pushes))

    def clear_space(self, space: int) -> None:
        check(lib.ev_space_clear(self._store, space))

    def table(self, layout: Layout) -> EngineTable:
        table = EngineTable(self._store, self)
        table.set_layout(layout)
        return table

    def scan(
        self, space: int, dtype: np.dtype[Any], version: int = 0, unless: int = 0
    ) -> Iterator[tuple[NDArray[np.int64], NDArray[Any]]]:
        """Batches of ids and records. The snapshot is taken now, not at the first batch."""
        batches = self._scan(space, dtype, version, unless)
        next(batches)
        return batches

    def _scan(self, space: int, dtype: np.dtype[Any], version: int, unless: int) -> Iterator[Any]:
        scan, count = ffi.new("ev_scan *"), ffi.new("uint64_t *")
        check(lib.ev_scan_begin(self._store, space, dtype.itemsize, version, unless, scan))
        try:
            yield None
            count[0] = room = _SCAN_BATCH_BYTES // (dtype.itemsize + 8)
            while count[0] == room:
                ids, records = np.empty(room, np.int64), np.empty(room, dtype)
                outputs = pointer("int64_t[]", ids), pointer("uint8_t[]", records.view(np.uint8))
                check(lib.ev_scan_next(self._store, scan, *outputs, count))
                if count[0] == room:
                    yield ids, records
                elif count[0]:
                    # As bytes, since NumPy would not copy the padding between fields.
                    filled = records[: count[0]].view(np.uint8).copy().view(dtype)
                    yield ids[: count[0]].copy(), filled
        finally:
            if self._store is not None:  # the collector may have finalized the store first
                lib.ev_scan_end(self._store)

    def audit(self, segment: int, layouts: Sequence[Layout], weight_max: float) -> None:
        structs, _alive = layout_structs(layouts)
        check(lib.ev_audit(self._store, segment, structs, len(layouts), weight_max))

    def counts_agree(self, version: int) -> bool:
        return bool(self._output(lib.ev_counts_agree, "bool *", version))

    def findings(self) -> NDArray[np.void]:
        """Each `ev_finding`, with its fields by name."""
        first, count = ffi.new("ev_finding **"), ffi.new("uint64_t *")
        check(lib.ev_findings(self._store, first, count))
        data = ffi.buffer(first[0], count[0] * _FINDING.itemsize)[:] if count[0] else b""
        return np.frombuffer(data, _FINDING)
