"""Dense tables: one array of a fixed shape, held as the rows of an ordinary table."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from embervault.storage._settings import check_integer, check_number
from embervault.storage.batches import as_reals
from embervault.storage.initializers import Zeros
from embervault.storage.opening import open_or_create
from embervault.storage.spec import DIM_MAX

if TYPE_CHECKING:
    from embervault.storage.protocol import Rows, StoreLike, TableLike


def _rows_and_dim(shape: tuple[int, ...]) -> tuple[int, int]:
    """The last axis is a row, unless it is too long for one."""
    dim = min(shape[-1], DIM_MAX) if shape else 1
    return -(-math.prod(shape) // dim), dim


def _as_rows(array: NDArray[Any]) -> NDArray[Any]:
    rows, dim = _rows_and_dim(array.shape)
    padding = rows * dim - array.size
    return (np.pad(array.reshape(-1), (0, padding)) if padding else array).reshape(rows, dim)


class DenseTable:
    """Made by `store.dense`. `table` is the table that holds it."""

    def __init__(self, table: "TableLike") -> None:
        if table.spec.shape is None:
            raise ValueError(f"table {table.name!r} is not dense: open it with store.table")
        self.table, self.shape = table, table.spec.shape
        self._ids = np.arange(_rows_and_dim(self.shape)[0])

    def _rows(self, name: str, values: ArrayLike) -> NDArray[Any]:
        if np.shape(values) != self.shape:
            raise ValueError(f"{name} has shape {np.shape(values)}, but the table has {self.shape}")
        return _as_rows(as_reals(name, values, self.shape, self.table.spec.compute_dtype))

    def pull(self) -> "Rows":
        """The array."""
        return self.table.pull(self._ids).reshape(-1)[: math.prod(self.shape)].reshape(self.shape)

    def push(self, grads: ArrayLike, learning_rate: float | None = None) -> None:
        """Apply the optimizer to the whole array."""
        self.table.push(self._ids, self._rows("grads", grads), learning_rate)

    def assign(self, array: ArrayLike) -> None:
        """Replace the array, and keep the optimizer's state."""
        self.table.assign(self._ids, self._rows("array", array))

    def decay(self, factor: float) -> None:
        """Multiply the array by `factor`, from 0 to 1."""
        self.assign(self.pull() * check_number("factor", factor, 0, math.nextafter(1, 2)))


def open_dense(
    store: "StoreLike", name: str, shape: Sequence[int] | None, initializer: Any, **arguments: Any
) -> DenseTable:
    """`store.dense(...)`."""
    if isinstance(initializer, np.ndarray):
        if shape is not None and tuple(shape) != initializer.shape:
            raise ValueError(f"initializer has shape {initializer.shape}, not {tuple(shape)}")
        shape, initializer = initializer.shape, _as_rows(initializer)
    if name not in store.tables:
        if shape is None:
            raise ValueError(f"there is no dense table {name!r}; pass shape to create it")
        initializer = Zeros() if initializer is None else initializer
    if shape is not None:
        arguments["shape"] = tuple(check_integer("shape", size, 1) for size in shape)
        arguments["vocabulary_size"], arguments["dim"] = _rows_and_dim(arguments["shape"])
    return DenseTable(open_or_create(store, name, initializer=initializer, **arguments))
