"""What a version holds besides records: its step, its tables, and where its attachments are."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from embervault.ffi.tables import Layout
from embervault.storage._settings import check_integer, check_name, check_number
from embervault.storage.errors import CorruptionError
from embervault.storage.lifecycle import COUNTERS
from embervault.storage.spec import TableSpec

DAY_LIMITS = (-(2**31), 2**31 - 1)
_SPACE_MAX = 2**32 - 2


@dataclass(frozen=True)
class TableEntry:
    """A table's spec, and the engine's spaces that hold its rows and its candidates."""

    spec: TableSpec
    space: int
    candidate_space: int = 0

    @cached_property
    def encoded(self) -> str:
        """As JSON. It is kept, as every checkpoint needs it and must return at once."""
        fields = {"space": self.space, "candidate_space": self.candidate_space}
        return json.dumps(fields | {"spec": self.spec.to_json()}, separators=(",", ":"))

    def layout(self, name: str) -> Layout:
        """How the engine is to read the table's records."""
        spec, optimizer = self.spec, self.spec.optimizer
        settings = dataclasses.asdict(optimizer) if optimizer else {}
        settings.pop("initial_accumulator_value", None)
        return Layout(
            name,
            self.space,
            spec.record_dtype.itemsize,
            self.candidate_space,
            spec.dim,
            spec.dtype,
            optimizer.formula if optimizer else None,
            {setting: value for setting, value in settings.items() if value is not None},
            [(1 if slot.per_row else spec.dim, slot.initial, slot.signed) for slot in spec.slots],
            spec.knots.tolist(),
            spec.seed(name),
            spec.vocabulary_size or 0,
            spec.average_duplicates,
            spec.lifecycle is not None,
            spec.lifecycle.min_count if spec.lifecycle else 1,
        )

    def candidate_layout(self, name: str) -> Layout:
        """The same for the candidates."""
        return Layout(name, self.candidate_space, COUNTERS.itemsize)


def _entry(stored: dict[str, Any]) -> TableEntry:
    spec = TableSpec.from_json(stored["spec"])
    has_candidates = int(spec.has_admission)
    return TableEntry(
        spec,
        check_integer("space", stored["space"], 1, _SPACE_MAX),
        check_integer(
            "candidate_space",
            stored["candidate_space"],
            has_candidates,
            has_candidates * _SPACE_MAX,
        ),
    )


@dataclass(frozen=True)
class Catalog:
    """`attachments` gives each one's slot in `attachment_space`, and its length."""

    step: int = 0
    day: int = 0
    tables: Mapping[str, TableEntry] = field(default_factory=dict)
    attachment_space: int = 0
    attachments: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    time: float = field(default=0.0, compare=False)

    def encode(self, time: float) -> bytes:
        """As JSON, stamped with `time`."""
        fields = {
            "step": self.step,
            "day": self.day,
            "time": time,
            "attachment_space": self.attachment_space,
            "attachments": self.attachments,
        }
        tables = ",".join(f"{json.dumps(name)}:{e.encoded}" for name, e in self.tables.items())
        return f'{json.dumps(fields)[:-1]}, "tables": {{{tables}}}}}'.encode()

    @classmethod
    def decode(cls, encoded: bytes, folder: object, *, with_tables: bool = True) -> Self:
        """The inverse of `encode`. Leaving out the tables spares checking every spec."""
        try:
            stored = json.loads(encoded)
            tables = stored["tables"] if with_tables else {}
            return cls(
                check_integer("step", stored["step"]),
                check_integer("day", stored["day"], *DAY_LIMITS),
                {check_name("a table", name): _entry(entry) for name, entry in tables.items()},
                check_integer("attachment_space", stored["attachment_space"], 0, _SPACE_MAX),
                {
                    name: (check_integer("slot", slot, 0, 2**31 - 1), check_integer("size", size))
                    for name, (slot, size) in stored["attachments"].items()
                },
                check_number("time", stored["time"]),
            )
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise CorruptionError(f"{folder}/HEAD holds a damaged catalog: {error!r}") from error
