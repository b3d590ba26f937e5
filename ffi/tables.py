"""The engine's tables. Arrays are contiguous, and of the right type and length."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from embervault.ffi._engine import ffi, lib
from embervault.ffi.calls import Batch, Reals, Update, batch_struct, pointer, update_struct
from embervault.ffi.ports import Port
from embervault.ffi.status import check

DIM_MAX: int = lib.EV_DIM_MAX
_DTYPES = ("float32", "float64", "float16", "bfloat16", "bytes")  # in the order of `ev_dtype`
_from_buffer = ffi.from_buffer
_IDS = ffi.typeof("int64_t[]")


class Layout(NamedTuple):
    """`ev_layout`. With only the first three, records are bytes that mean nothing to the engine."""

    name: str
    space: int
    record_bytes: int
    candidate_space: int = 0
    dim: int = 0
    dtype: str = "bytes"
    formula: str | None = None
    settings: Mapping[str, float | bool] = {}
    slots: Sequence[tuple[int, float, bool]] = ()
    knots: Sequence[float] = ()
    seed: int = 0
    vocabulary_size: int = 0
    average_duplicates: bool = False
    has_counters: bool = False
    min_count: int = 1


def layout_structs(layouts: Sequence[Layout]) -> tuple[Any, object]:
    """An array of `ev_layout`, and what must stay alive as long as it does."""
    initializers = []
    for layout in layouts:
        fields = layout._asdict()
        formula = fields.pop("formula")
        fields["optimizer"] = {
            "formula": ffi.new("char[]", formula.encode()) if formula else ffi.NULL,
            **fields.pop("settings"),
        }
        initializers.append(
            fields
            | {
                "name": ffi.new("char[]", repr(layout.name[:200]).encode()),
                "dtype": _DTYPES.index(layout.dtype),
                "slots": list(layout.slots),
                "slot_count": len(layout.slots),
                "knots": ffi.new("double[]", list(layout.knots)),
                "knot_count": len(layout.knots),
            }
        )
    return ffi.new("ev_layout[]", initializers), initializers


class EngineTable:
    """Made by `Engine.table`. `owner` keeps the store's pointer valid."""

    def __init__(self, store: Any, owner: object) -> None:
        created = ffi.new("ev_table **")
        check(lib.ev_table_create(store, created))
        self._table = ffi.gc(created[0], lib.ev_table_free)
        self._owner = owner

    def set_layout(self, layout: Layout | None) -> None:
        """Point the table at a space, or with `None` at nothing."""
        structs, _alive = layout_structs([layout]) if layout else (ffi.NULL, None)
        check(lib.ev_table_set_layout(self._table, structs))

    def port(self) -> Port:
        """The way in for native callers."""
        return Port(lib.ev_table_port(self._table), self)

    def pull_ids(self, ids: NDArray[np.int64], out: Reals) -> None:
        """Fill `out` with one row an id."""
        if status := lib.ev_pull_ids(
            self._table, _from_buffer(_IDS, ids), ids.size, _from_buffer(out)
        ):
            check(status)

    def pull(self, batch: Batch, out: Reals) -> None:
        """Fill `out`."""
        check(lib.ev_pull(self._table, batch_struct(batch), _from_buffer(out)))

    def push(self, batch: Batch, update: Update, check_only: bool = False) -> None:
        """Apply the optimizer."""
        check(lib.ev_push(self._table, batch_struct(batch), update_struct(update, check_only)))

    def assign(
        self, ids: NDArray[np.int64], values: NDArray[Any], check_only: bool = False
    ) -> None:
        """Store rows of reals, or whole records if `values` is of any other type."""
        whole = values.dtype.kind != "f"
        start = _from_buffer(values.reshape(-1).view(np.uint8))
        check(
            lib.ev_assign(self._table, _from_buffer(_IDS, ids), ids.size, start, whole, check_only)
        )

    def delete(self, ids: NDArray[np.int64]) -> None:
        """Forget ids."""
        check(lib.ev_delete(self._table, _from_buffer(_IDS, ids), ids.size))

    def find(
        self, ids: NDArray[np.int64], records: NDArray[Any] | None = None
    ) -> NDArray[np.bool_]:
        """Which ids have a record. Those records are packed at the start of `records`."""
        found = np.empty(ids.shape, np.bool_)
        packed = pointer("uint8_t[]", None if records is None else records.view(np.uint8))
        arguments = _from_buffer(_IDS, ids), ids.size, pointer("bool[]", found), packed
        check(lib.ev_find(self._table, *arguments))
        return found

    def prefetch(self, ids: NDArray[np.int64]) -> None:
        """Load cold rows, and wait for that."""
        check(lib.ev_prefetch(self._table, _from_buffer(_IDS, ids), ids.size))
