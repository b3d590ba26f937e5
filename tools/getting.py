"""Single rows, with all that is stored for them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from embervault.ps.folders import ShardSet, open_shards
from embervault.storage import COUNTERS
from embervault.storage.batches import as_ids
from embervault.storage.protocol import Ids
from embervault.tools.stores import Location, VersionKey, find_folders, find_table, read_catalog
from embervault.tools.words import words_for


@dataclass(frozen=True)
class Row:
    """An id at one version. If it is not `stored`, `weights` are what a pull would give."""

    id: int
    word: str | None
    version: int
    step: int
    stored: bool
    weights: NDArray[Any]
    slots: dict[str, NDArray[Any]]
    counters: dict[str, int | float]


def _rows_at(shards: ShardSet, name: str, ids: Ids) -> list[Row]:
    spec = find_table(shards.stores[0].tables, name).spec
    words = words_for(shards.attachments, name, ids)
    counters = (COUNTERS.names or ()) if spec.lifecycle else ()
    owners = shards.partition.owners(ids, spec.vocabulary_size).tolist()
    rows = []
    for key, word, owner in zip(ids.tolist(), words, owners, strict=True):
        table = shards.stores[owner].table(name)
        weights, found = table.pull([key])[0], table.pull_records([key]).records
        slots = {slot.name: record[slot.name] for record in found for slot in spec.slots}
        counts = {field: record[field].item() for record in found for field in counters}
        cut = shards.cut
        rows.append(Row(key, word, cut.version, cut.step, len(found) > 0, weights, slots, counts))
    return rows


def get_rows(
    location: Location,
    table: str,
    ids: ArrayLike,
    version: VersionKey = None,
    *,
    history: bool = False,
) -> list[Row]:
    """The rows of `ids`. With `history`, at each kept version up to `version`, oldest first."""
    flat, folders = np.ravel(as_ids(ids)), find_folders(location)
    if not history:
        with open_shards(folders, version) as shards:
            return _rows_at(shards, table, flat)
    catalog = read_catalog(folders)
    last = catalog.find(version)
    cuts = [cut for cut in catalog.cuts if cut.version <= last.version]
    find_table({name: None for cut in cuts for name in catalog.parts(cut)[0].tables}, table)
    by_version = []
    for cut in cuts:
        try:
            shards = open_shards(folders, cut.version)
        except ValueError:
            if cut.version in (kept.version for kept in read_catalog(folders).cuts):
                raise
            continue  # A live writer has just dropped it.
        with shards:
            if table in shards.stores[0].tables:
                by_version.append(_rows_at(shards, table, flat))
    return [row for rows in zip(*by_version, strict=True) for row in rows]
