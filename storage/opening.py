"""`store.table(...)`: from its arguments to a table, for any kind of store."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from embervault.storage._settings import check_name
from embervault.storage.initializers import Zeros
from embervault.storage.spec import TableSpec

if TYPE_CHECKING:
    from embervault.storage.protocol import StoreLike, TableLike

_ASSIGNED_VALUES = 1 << 22


def open_or_create(store: "StoreLike", name: str, **arguments: Any) -> "TableLike":
    """`arguments` are the fields of `TableSpec`, or `None` where the caller gave none."""
    given = {argument: value for argument, value in arguments.items() if value is not None}
    existing = store.tables.get(check_name("a table's name", name))
    if existing is not None and not given:
        return existing

    array = given.get("initializer")
    if isinstance(array, np.ndarray):
        if array.ndim != 2:
            raise ValueError(f"an initializer array needs two dimensions, not shape {array.shape}")
        given = {"dim": array.shape[1], "vocabulary_size": len(array)} | given
        given["initializer"] = Zeros()
        if given["dim"] != array.shape[1] or given["vocabulary_size"] < len(array):
            raise ValueError(
                f"an initializer of shape {array.shape} does not fit dim or vocabulary_size"
            )
    if existing is not None:
        return store.open_table(name, dataclasses.replace(existing.spec, **given))
    if "dim" not in given:
        known = ", ".join(map(repr, store.tables)) or "none"
        raise ValueError(f"there is no table {name!r} (tables: {known}); pass dim to create it")
    if not isinstance(array, np.ndarray):
        return store.open_table(name, TableSpec(**given))

    spec = TableSpec(**given)
    with store.atomic():
        table = store.open_table(name, spec)
        for start in range(0, len(array), rows := _ASSIGNED_VALUES // spec.dim):
            piece = array[start : start + rows]
            table.assign(np.arange(start, start + len(piece)), piece)
    return table
