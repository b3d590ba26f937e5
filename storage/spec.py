"""What defines a table, and the layout of its records."""

import dataclasses
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from embervault.ffi.tables import DIM_MAX
from embervault.storage._settings import check_integer, json_fields, settings_fields
from embervault.storage.hashing import hash_text
from embervault.storage.initializers import Initializer, Knots, RandomUniform
from embervault.storage.lifecycle import COUNTERS, Lifecycle, Score
from embervault.storage.optimizers import Optimizer, Slot

__all__ = ["DIM_MAX", "TableSpec", "dtype_name"]

# For each row type: how NumPy holds it (bfloat16 as its bits), and its largest value.
_ROW_TYPES = {
    "float32": ("<f4", float(np.finfo(np.float32).max)),
    "float64": ("<f8", float(np.finfo(np.float64).max)),
    "float16": ("<f2", 65504.0),
    "bfloat16": ("<u2", 255 * 2.0**120),
}


def dtype_name(dtype: DTypeLike) -> str:
    """The name of a row type, from any of NumPy's spellings."""
    name = dtype if isinstance(dtype, str) and dtype in _ROW_TYPES else np.dtype(dtype).name
    if name not in _ROW_TYPES:
        raise ValueError(f"dtype must be one of {', '.join(_ROW_TYPES)}, not {name}")
    return name


@dataclass(frozen=True)
class TableSpec:
    """The arguments of `Store.table`, checked.

    `shape` is set for a dense table: the shape of the array that its rows hold.
    """

    dim: int
    dtype: str = "float32"
    optimizer: Optimizer | None = None
    initializer: Initializer = field(default_factory=RandomUniform)
    vocabulary_size: int | None = None
    average_duplicates: bool = False
    lifecycle: Lifecycle | None = None
    shape: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        checked: dict[str, object] = {
            "dim": check_integer("dim", self.dim, 1, DIM_MAX),
            "dtype": dtype_name(self.dtype),
            "average_duplicates": bool(self.average_duplicates),
        }
        if self.vocabulary_size is not None:
            checked["vocabulary_size"] = check_integer("vocabulary_size", self.vocabulary_size, 1)
        if self.shape is not None:
            checked["shape"] = tuple(check_integer("shape", size, 1) for size in self.shape)
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        for name, kind in ("optimizer", Optimizer), ("lifecycle", Lifecycle):
            if not isinstance(getattr(self, name), kind | None):
                raise TypeError(f"{name} must be an embervault.storage.{kind.__name__} or None")
        if not isinstance(self.initializer, Initializer):
            raise TypeError("initializer must be an embervault.storage.Initializer or an array")
        self._check_initial_values()

    def _check_initial_values(self) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            knots = self.knots
            fits = np.abs(knots).max() <= _ROW_TYPES[self.dtype][1] and np.ptp(knots) < math.inf
        if not fits:
            raise ValueError(f"initializer gives values too large for {self.dtype}")
        if any(slot.initial > float(np.finfo(self.compute_dtype).max) for slot in self.slots):
            raise ValueError(f"initial_accumulator_value is too large for {self.compute_dtype}")

    @cached_property
    def knots(self) -> Knots:
        """The initializer's quantiles for this table."""
        return self.initializer.knots(self.vocabulary_size, self.dim)

    def seed(self, table_name: str) -> int:
        """The unsigned seed of unseen rows and of stochastic rounding."""
        seed: int | None = getattr(self.initializer, "seed", None)
        return (int(hash_text([table_name])[0]) if seed is None else seed) % 2**64

    def with_seed(self, seed: int) -> Self:
        """The same spec with an explicit seed, if its initializer takes one."""
        initializer: Any = self.initializer
        if not hasattr(initializer, "seed"):
            return self
        return dataclasses.replace(self, initializer=dataclasses.replace(initializer, seed=seed))

    def require_same(self, wanted: Self, table_name: str) -> None:
        """Refuse `wanted` if it differs in anything but the optimizer."""
        for name in json_fields(self):
            stored, given = getattr(self, name), getattr(wanted, name)
            if stored != given and name != "optimizer":
                raise ValueError(f"table {table_name!r} has {name}={stored!r}, not {given!r}")

    @property
    def has_admission(self) -> bool:
        """Whether ids are candidates before they get a row."""
        return self.lifecycle is not None and self.lifecycle.min_count > 1

    @property
    def slots(self) -> tuple[Slot, ...]:
        """The optimizer's state in each record."""
        return self.optimizer.slots if self.optimizer else ()

    @cached_property
    def compute_dtype(self) -> np.dtype[np.floating[Any]]:
        """The type of pulled rows, gradients and slots."""
        return np.dtype(np.float64 if self.dtype == "float64" else np.float32)

    @cached_property
    def record_dtype(self) -> np.dtype[np.void]:
        """A stored record: `weights`, each slot by its name, then the fields of `COUNTERS`."""
        fields: list[tuple[Any, ...]] = [("weights", _ROW_TYPES[self.dtype][0], (self.dim,))]
        fields += [
            (s.name, self.compute_dtype, (1 if s.per_row else self.dim,)) for s in self.slots
        ]
        packed = np.dtype(fields + (COUNTERS.descr if self.lifecycle else []))
        names = packed.names or ()
        # Two-byte weights of odd width are padded, so that what follows is aligned.
        padding = -packed["weights"].itemsize % 4
        starts = np.cumsum([0, *(packed[name].itemsize for name in names[:-1])])
        return np.dtype(
            {
                "names": names,
                "formats": [packed[name] for name in names],
                "offsets": [0, *(starts[1:] + padding).tolist()],
                "itemsize": packed.itemsize + padding,
            }
        )

    def weights_of(self, records: NDArray[np.void]) -> NDArray[np.floating[Any]]:
        """The weights of `records`, as `pull` gives them."""
        weights = records["weights"]
        if self.dtype == "bfloat16":
            return (weights.astype(np.uint32) << 16).view(np.float32)
        return np.ascontiguousarray(weights, dtype=self.compute_dtype)

    def scores_of(self, records: NDArray[np.void]) -> NDArray[np.float64]:
        """The score of each record, by the table's `Score` or else the default one."""
        if self.lifecycle is None:
            raise ValueError("the table keeps no scores: create it with lifecycle=Lifecycle(...)")
        return (self.lifecycle.score or Score()).of(records)

    def to_json(self) -> dict[str, Any]:
        """Plain data that `from_json` reads."""
        return json_fields(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """The inverse of `to_json`."""
        return cls(**settings_fields(stored))
