"""A table as a JSON header and checksummed chunks, which every way of saving a model carries."""

import contextlib
import dataclasses
import json
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embervault.storage import COUNTERS, CorruptionError
from embervault.storage.protocol import TableLike
from embervault.storage.spec import TableSpec
from embervault.tfbridge.compat import keras_frames
from embervault.tfbridge.tables import TableBinding

Bytes = NDArray[np.uint8]
Put = Callable[[str, Bytes], None]
Get = Callable[[str], Bytes]

HEADER = "table"
_FORMAT = 1
_CHUNK_BYTES = 16 * 2**20
_FOLDER = "folder"


def portable_spec(table: TableLike) -> TableSpec:
    """The table's spec, such that a table of any name reads the same unseen rows."""
    return table.spec.with_seed(table.spec.seed(table.name))


@contextlib.contextmanager
def replacing_rows(binding: TableBinding) -> Iterator[None]:
    """A block that rewrites the table, wholly or not at all."""
    try:
        with binding.store.atomic():
            yield
            binding.steps.note_rewrite(binding.store)
    except BaseException:
        binding.reopen()
        raise


def _recreate(binding: TableBinding, spec: TableSpec) -> None:
    binding.store.drop(binding.name)
    binding.store.open_table(binding.name, spec)
    binding.reopen()


def adopt_unseen_rows(binding: TableBinding, saved: TableSpec) -> None:
    """Rows that were never trained are weights too. Taking others' empties the table."""
    own = portable_spec(binding.table)
    for field in ("dim", "compute_dtype", "vocabulary_size"):
        if getattr(saved, field) != getattr(own, field):
            raise ValueError(
                f"the saved table has {field} {getattr(saved, field)}, "
                f"but table {binding.name!r} has {getattr(own, field)}"
            )
    if saved.initializer != own.initializer:
        _recreate(binding, dataclasses.replace(own, initializer=saved.initializer))


def _as_bytes(array: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _batches(binding: TableBinding) -> Iterator[tuple[str, NDArray[Any], NDArray[Any]]]:
    table = binding.table
    yield from (("records", *batch) for batch in table.scan_records())
    if table.spec.lifecycle:
        yield from (("candidates", *batch) for batch in table.scan_records(candidates=True))
    if binding.accumulated:
        yield "accumulated", binding.accumulated[0].numpy(), binding.accumulated[1].numpy()


def write_table(binding: TableBinding, put: Put) -> Bytes:
    """Hand the table to `put` a chunk at a time. Returns the header."""
    chunks: list[tuple[str, int, int]] = []
    for kind, ids, values in _batches(binding):
        rows_max = _CHUNK_BYTES // (8 + values[:1].nbytes)
        for start in range(0, len(ids), rows_max):
            rows = slice(start, start + rows_max)
            chunk = np.concatenate([_as_bytes(ids[rows]), _as_bytes(values[rows])])
            put(f"chunk-{len(chunks)}", chunk)
            chunks.append((kind, len(ids[rows]), zlib.crc32(chunk.data)))
    table, store = binding.table, binding.store
    header = {"format": _FORMAT, "spec": portable_spec(table).to_json(), "chunks": chunks}
    header |= {"pushes": table.pushes, "step": store.step, "day": store.day}
    return np.frombuffer(json.dumps(header).encode(), np.uint8)


def _read_chunks(header: Any, get: Get, source: str) -> Iterator[tuple[str, Any, Bytes]]:
    for number, (kind, rows, checksum) in enumerate(header["chunks"]):
        try:
            chunk = get(f"chunk-{number}")
        except (KeyError, OSError, zipfile.BadZipFile) as error:
            raise CorruptionError(f"{source} has lost rows of a table: {error}") from error
        if zlib.crc32(chunk.data) != checksum:
            raise CorruptionError(f"{source} is damaged: a table's rows fail their checksum")
        yield kind, chunk[: 8 * rows].view(np.int64), chunk[8 * rows :]


def read_table(binding: TableBinding, stored: Bytes, get: Get, source: str) -> None:
    """Replace the table by the one that `write_table` wrote to `source`."""
    try:
        header = json.loads(stored.tobytes())
    except ValueError as error:
        raise CorruptionError(f"{source} is damaged: a table's header is unreadable") from error
    if header["format"] > _FORMAT:
        raise ValueError(f"{source} was saved by a newer EmberVault: upgrade to load it")
    spec = TableSpec.from_json(header["spec"])
    pending = [(np.zeros(0, np.int64), np.zeros((0, spec.dim), spec.compute_dtype))]
    with replacing_rows(binding):
        adopt_unseen_rows(binding, spec)
        _recreate(binding, spec)
        for kind, ids, data in _read_chunks(header, get, source):
            if kind == "accumulated":
                pending.append((ids, data.view(spec.compute_dtype).reshape(-1, spec.dim)))
            else:
                layout = spec.record_dtype if kind == "records" else COUNTERS
                binding.table.assign_records(ids, data.view(layout))
        binding.table.set_pushes(header["pushes"])
    if spec.lifecycle:  # its counters are stamped with the store's step and day
        binding.store.set_step(header["step"])
        binding.store.set_day(header["day"])
    if len(pending) > 1 or binding.accumulated:
        for variable, parts in zip(binding.accumulator(), zip(*pending, strict=True), strict=True):
            variable.assign(np.concatenate(parts))


def _keras_locals() -> Iterator[Any]:
    for frame in keras_frames():
        if frame.f_globals["__name__"].endswith("saving_lib"):
            yield from frame.f_locals.values()


def _open_archive() -> zipfile.ZipFile | None:
    return next((found for found in _keras_locals() if isinstance(found, zipfile.ZipFile)), None)


def save_to_keras(binding: TableBinding, entry: Any) -> None:
    """Save into a layer's entry in a weights file.

    Keras builds the weights file of a `.keras` archive in memory, and does not load assets in
    `load_weights`. So there the chunks become members of the archive itself.
    """
    archive = _open_archive()
    if archive is None:
        entry[HEADER] = write_table(binding, entry.__setitem__)
        return
    folder = uuid.uuid4()
    entry[_FOLDER] = np.frombuffer(folder.bytes, np.uint8)
    entry[HEADER] = write_table(
        binding, lambda key, chunk: archive.writestr(f"tables/{folder}/{key}", chunk.data)
    )


def load_from_keras(binding: TableBinding, entry: Any) -> None:
    """The inverse of `save_to_keras`."""
    archive = _open_archive()
    files = (found.h5_file.filename for found in _keras_locals() if hasattr(found, "h5_file"))
    source = (archive.filename if archive else next(files, None)) or "the weights file"
    keys = entry.keys()  # some releases' entries have no `in`
    if HEADER not in keys:
        raise ValueError(f"{source} holds no rows for table {binding.name!r}")
    in_archive = _FOLDER in keys
    folder = uuid.UUID(bytes=np.asarray(entry[_FOLDER]).tobytes()) if in_archive else None

    def get(key: str) -> Bytes:
        if not in_archive:
            return np.asarray(entry[key])
        if archive is None:
            raise ValueError(f"the rows of {source} are in its .keras archive: load that")
        member = archive.getinfo(f"tables/{folder}/{key}")
        if member.file_size > _CHUNK_BYTES:
            raise KeyError(f"{member.filename} is larger than any chunk")
        return np.frombuffer(archive.read(member), np.uint8)

    read_table(binding, np.asarray(entry[HEADER]), get, source)
