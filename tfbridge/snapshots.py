"""`get_weights` and `set_weights` for tables, and so `EarlyStopping(restore_best_weights=True)`."""

import tempfile
import weakref
from collections.abc import Iterator
from typing import IO, Any, Self

import numpy as np

from embervault.storage.protocol import Ids, Rows
from embervault.storage.spec import TableSpec
from embervault.tfbridge.saving import adopt_unseen_rows, portable_spec, replacing_rows
from embervault.tfbridge.tables import TableBinding
from embervault.tfbridge.temporary import scratch_folder

_NO_ROWS = (
    "this array does not hold the rows of an EmberVault Embedding. Pass set_weights the very "
    "arrays that get_weights returned, or use save_weights and load_weights"
)


class Snapshot(np.ndarray[Any, Any]):
    """An array of shape (0, dim), which owns an unnamed file of a table's ids and weights."""

    file: IO[bytes]
    spec: TableSpec
    batches: int

    @classmethod
    def of(cls, binding: TableBinding) -> Self:
        """Copy the weights as they are now."""
        snapshot = cls((0, binding.dim), binding.dtype.as_numpy_dtype)
        snapshot.file = tempfile.TemporaryFile(dir=scratch_folder())  # noqa: SIM115
        weakref.finalize(snapshot, snapshot.file.close)
        snapshot.spec, snapshot.batches = portable_spec(binding.table), 0
        for ids, rows in binding.table.scan():
            np.save(snapshot.file, ids)
            np.save(snapshot.file, rows)
            snapshot.batches += 1
        return snapshot

    def scan(self) -> Iterator[tuple[Ids, Rows]]:
        """Batches of ids and weights."""
        self.file.seek(0)
        return ((np.load(self.file), np.load(self.file)) for _ in range(self.batches))

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def restore_snapshot(binding: TableBinding, array: Any) -> None:
    """Make the table's weights those of the snapshot. Its optimizer state stays, as in Keras."""
    snapshot = array if isinstance(array, Snapshot) else array.base  # tf-keras passes a view
    if not hasattr(snapshot, "file"):
        raise ValueError(_NO_ROWS)
    kept = np.concatenate([np.zeros(0, np.int64), *(ids for ids, _ in snapshot.scan())])
    kept.sort()
    with replacing_rows(binding):
        adopt_unseen_rows(binding, snapshot.spec)
        for ids, _ in binding.table.scan_records():
            binding.table.delete(ids[kept.searchsorted(ids) == kept.searchsorted(ids, "right")])
        for ids, rows in snapshot.scan():
            binding.table.assign(ids, rows)
