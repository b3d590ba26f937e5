"""Which rows are published, and in what form."""

import dataclasses
import hashlib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from embervault.storage._settings import check_integer, check_number
from embervault.storage.batches import as_ids
from embervault.storage.pieces.source import IdSet, Source
from embervault.storage.protocol import Ids, Records
from embervault.storage.spec import TableSpec


@dataclass(frozen=True, eq=False)
class Filters:
    """By default every row is published as it is. A row that stops passing is deleted.

    The first four apply to tables with a life cycle. None applies to a dense table.

    Attributes:
        min_score: Publish rows that score at least this.
        min_gain: Send a changed row again only once its score has moved this far.
        max_days_unseen: Publish rows that were pushed within this many days.
        hottest: Publish this fraction of each table: the rows that score highest.
        allow: Publish only these ids, of every table or by table name.
        tables: Publish only these tables.
        float16: Round the rows to half precision.
    """

    min_score: float | None = None
    min_gain: float | None = None
    max_days_unseen: int | None = None
    hottest: float | None = None
    allow: ArrayLike | Mapping[str, ArrayLike] | None = None
    tables: Collection[str] | None = None
    float16: bool = False

    def __post_init__(self) -> None:
        for name, low in ("min_score", -math.inf), ("min_gain", 0):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_number(name, getattr(self, name), low))
        if self.max_days_unseen is not None:
            days = check_integer("max_days_unseen", self.max_days_unseen)
            object.__setattr__(self, "max_days_unseen", days)
        if self.hottest is not None:
            object.__setattr__(self, "hottest", check_number("hottest", self.hottest))
            if not 0 < self.hottest <= 1:
                raise ValueError(f"hottest is a fraction above 0 and up to 1, not {self.hottest}")
        if isinstance(self.tables, str):
            raise TypeError(f"tables must be a list of names, such as [{self.tables!r}]")

    @property
    def _by_counters(self) -> tuple[float | None, ...]:
        return self.min_score, self.min_gain, self.max_days_unseen, self.hottest

    def uses_counters(self, spec: TableSpec) -> bool:
        """Whether a table's rows are chosen by their counters."""
        return spec.lifecycle is not None and any(x is not None for x in self._by_counters)

    def allowed(self, name: str, spec: TableSpec) -> Ids | None:
        """A table's allow-list, sorted."""
        ids = self.allow.get(name) if isinstance(self.allow, Mapping) else self.allow
        return None if ids is None or spec.shape is not None else np.unique(as_ids(ids))

    def published_specs(self, specs: Mapping[str, TableSpec]) -> dict[str, TableSpec]:
        """The tables that replicas get, from those of the store."""
        for name in *(self.tables or ()), *(self.allow if isinstance(self.allow, Mapping) else ()):
            if name not in specs:
                raise ValueError(f"there is no table {name!r}; the store has {sorted(specs)}")
        chosen = {n: spec for n, spec in specs.items() if self.tables is None or n in self.tables}
        wanted = any(value is not None for value in self._by_counters)
        if wanted and not any(spec.lifecycle for spec in chosen.values()):
            raise ValueError("filters by score or by days need a table with a life cycle")
        return {name: self._published_spec(spec) for name, spec in chosen.items()}

    def _published_spec(self, spec: TableSpec) -> TableSpec:
        narrow = self.float16 and spec.shape is None and spec.dtype != "bfloat16"
        dtype = "float16" if narrow else spec.dtype
        return dataclasses.replace(spec, optimizer=None, lifecycle=None, dtype=dtype)

    def digest(self, specs: Mapping[str, TableSpec]) -> str:
        """Changes whenever the choice of rows does."""
        digest = hashlib.sha256(repr(self._by_counters).encode())
        for name, spec in sorted(specs.items()):
            allowed = self.allowed(name, spec)
            digest.update(
                repr((self.uses_counters(spec), allowed is None or len(allowed))).encode()
            )
            digest.update(b"" if allowed is None else allowed.tobytes())
        return digest.hexdigest()[:32]


class Selection:
    """The filters, applied to one table at one checkpoint."""

    def __init__(self, filters: Filters, source: Source, name: str, published: TableSpec) -> None:
        self.name, self.spec, self._published = name, source.specs[name], published
        self.uses_counters = filters.uses_counters(self.spec)
        self._filters, self._day = filters, source.stores[0].day
        allowed = filters.allowed(name, self.spec)
        self._allowed = None if allowed is None else IdSet([allowed])
        self._coldest = None
        if self.uses_counters and filters.hottest is not None:
            self._coldest = self._find_coldest(source, filters.hottest)

    def _find_coldest(self, source: Source, fraction: float) -> tuple[float, int] | None:
        """The score and id of the last of the hottest rows. Among equals, lower ids win."""
        scored = [
            (ids.copy(), self.spec.scores_of(records))
            for store in source.stores
            for ids, records in store.records_at(self.name, store.version)
        ]
        if not any(len(ids) for ids, _ in scored):
            return None
        scores = np.concatenate([batch for _, batch in scored])
        count = max(1, round(fraction * len(scores)))
        scores.partition(-count)
        score = scores[-count]
        ties = np.sort(np.concatenate([ids[batch == score] for ids, batch in scored]))
        return float(score), int(ties[count - np.count_nonzero(scores > score) - 1])

    def can_shift(self, day_before: int) -> bool:
        """Whether a row may start or stop passing although it did not change."""
        aged = self._filters.max_days_unseen is not None and day_before != self._day
        return self.uses_counters and (aged or self._coldest is not None)

    def allows(self, ids: Ids) -> NDArray[np.bool_]:
        """Which ids the allow-list lets through."""
        return np.ones(len(ids), np.bool_) if self._allowed is None else self._allowed.contains(ids)

    def passes(self, batch: Records) -> NDArray[np.bool_]:
        """Which rows belong in the published model."""
        passes, filters = self.allows(batch.ids), self._filters
        if not self.uses_counters:
            return passes
        scores = self.spec.scores_of(batch.records)
        if filters.min_score is not None:
            passes &= scores >= filters.min_score
        if filters.max_days_unseen is not None:
            days = self._day - batch.records["last_day"].astype(np.int64)
            passes &= days <= filters.max_days_unseen
        if self._coldest is not None:
            score, last_id = self._coldest
            passes &= (scores > score) | ((scores == score) & (batch.ids <= last_id))
        return passes

    def marks(self, batch: Records) -> NDArray[np.float64]:
        """What the baseline remembers of a published row: its score and count of pushes."""
        return np.stack([self.spec.scores_of(batch.records), batch.records["count"]], axis=1)

    def has_gained(self, batch: Records, before: NDArray[Any]) -> NDArray[np.bool_]:
        """Which changed rows are worth sending again, given their `marks` when last sent."""
        if not self._filters.min_gain:
            return np.ones(len(batch.ids), np.bool_)
        # A fall counts too, or decay would hide the gains of the hottest rows for ever.
        moved = np.abs(self.marks(batch) - before)
        gained: NDArray[np.bool_] = (moved[:, 0] >= self._filters.min_gain) & (moved[:, 1] > 0)
        return gained

    def weights_only(self, batch: Records) -> NDArray[np.void]:
        """The records as they are published."""
        if batch.records.dtype == self._published.record_dtype:
            return batch.records
        records = np.zeros(len(batch.ids), self._published.record_dtype)
        with np.errstate(over="ignore"):
            records["weights"] = batch.records["weights"]
        if self._published.dtype != self.spec.dtype:
            too_large = np.isinf(records["weights"]).any(axis=1)
            if too_large.any():
                row = batch.ids[too_large][0]
                raise ValueError(f"row {row} of table {self.name!r} is too large for float16")
        return records
