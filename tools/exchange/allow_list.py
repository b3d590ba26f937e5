"""Reading a list of the ids or words that may pass."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from embervault.storage.batches import as_ids
from embervault.storage.protocol import Ids
from embervault.tools.exchange.model import Keys, ReadOptions

AllowList = str | os.PathLike[str] | ArrayLike
"""A file for `read_allow_list`, or the ids themselves."""


def read_allow_list(
    path: str | os.PathLike[str],
    *,
    keys: Keys = "auto",
    salt: str = "",
    exact_ids: bool = False,
) -> Ids:
    """The sorted, distinct ids in a file: one key a line, a table's key column, or `.npy`."""
    return allowed_ids(Path(path), ReadOptions(keys, salt, exact_ids=exact_ids))


def allowed_ids(allow: AllowList, options: ReadOptions) -> Ids:
    """The sorted, distinct ids of an allow-list."""
    if not isinstance(allow, str | os.PathLike):
        ids = as_ids(allow)
    elif Path(allow).suffix.lower() == ".npy":
        try:
            ids = as_ids(np.load(allow, mmap_mode="r", allow_pickle=False))
        except (ValueError, TypeError, EOFError) as error:
            raise ValueError(f"{Path(allow)} is not a NumPy array of ids: {error}") from None
    else:
        from embervault.tools.exchange.key_lists import read_keys

        ids = read_keys(Path(allow), options)
    ids = np.sort(ids, axis=None)
    return np.delete(ids, np.flatnonzero(ids[1:] == ids[:-1]))
