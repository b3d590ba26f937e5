"""Copying a table, with all its state, from one store to another."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from embervault.storage.protocol import Ids, StoreLike, TableLike


def copy_table(
    source: TableLike,
    target: StoreLike,
    name: str | None = None,
    keep: Callable[[Ids], NDArray[np.bool_]] | None = None,
) -> TableLike:
    """Copy records, candidates and `t` into the table `name`; only the ids that `keep` marks."""
    spec, name = source.spec, name or source.name
    if name != source.name:
        spec = spec.with_seed(spec.seed(source.name))
    copy = target.open_table(name, spec)
    for candidates in (False, True):
        for ids, records in source.scan_records(candidates=candidates):
            kept = keep(ids) if keep else slice(None)
            copy.assign_records(ids[kept], records[kept])
    copy.set_pushes(source.pushes)
    return copy
