"""Which table a layer gets."""

import re
from typing import Any

import numpy as np

from embervault.storage.protocol import StoreLike, TableLike
from embervault.storage.spec import TableSpec
from embervault.tfbridge.steps import steps_of
from embervault.tfbridge.tables import TableBinding
from embervault.tfbridge.temporary import TemporaryStore

_ASSIGN_VALUES = 2**22


def is_automatic(name: str) -> bool:
    """Whether Keras chose the name, which then shifts each time that a model is rebuilt."""
    return re.fullmatch(r"embedding(_\d+)?", name) is not None


def next_automatic_name(store: StoreLike) -> str:
    """Numbered for each opened store, so that a rebuilt model finds its tables again."""
    steps = steps_of(store)
    while True:
        name = f"embedding_{steps.unnamed}" if steps.unnamed else "embedding"
        steps.unnamed += 1
        if name not in steps.bindings:
            return name


def open_temporary(name: str, spec: TableSpec, seed: int | None) -> TableBinding:
    """A new table in the temporary store, whose default seed is `seed` or comes from `name`."""
    temporary = TemporaryStore.get()
    unique = temporary.new_name(name)
    temporary.store.open_table(unique, spec.with_seed(spec.seed(name) if seed is None else seed))
    binding = TableBinding.of(temporary.store, unique)
    temporary.drop_after(binding, unique)
    return binding


def open_stored(store: StoreLike, name: str, spec: TableSpec) -> TableBinding:
    """Create the table, or open it. An existing one keeps its initializer, as it keeps its rows."""
    if name not in store.tables:
        store.open_table(name, spec)
    stored = store.table(name).spec
    wanted = {"dim": spec.dim, "compute_dtype": spec.compute_dtype}
    optional = {"vocabulary_size": spec.vocabulary_size, "lifecycle": spec.lifecycle}
    if spec.dtype != spec.compute_dtype.name:
        wanted["dtype"] = spec.dtype
    for field, value in (wanted | {k: v for k, v in optional.items() if v is not None}).items():
        if getattr(stored, field) != value:
            raise ValueError(
                f"the store's table {name!r} has {field} {getattr(stored, field)}, but the layer "
                f"has {value}: change the layer, or give it another name or store"
            )
    return TableBinding.of(store, name)


def check_matrix(matrix: Any, input_dim: int | None, dim: int) -> Any:
    """`matrix` as an array that has a row for each id from 0."""
    matrix = np.asarray(matrix)
    if matrix.ndim != 2 or matrix.shape[1] != dim or input_dim not in (None, len(matrix)):
        expected = (input_dim, dim)
        raise ValueError(f"weights has shape {matrix.shape}, but the layer has {expected}")
    return matrix


def assign_matrix(table: TableLike, matrix: Any) -> None:
    """Store `matrix` as the rows of ids 0, 1, 2..."""
    rows_max = _ASSIGN_VALUES // table.dim
    for start in range(0, len(matrix), rows_max):
        rows = np.asarray(matrix[start : start + rows_max], table.spec.compute_dtype)
        table.assign(np.arange(start, start + len(rows)), rows)
