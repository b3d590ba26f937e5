"""Parquet: the columns `id`, `word` if there are words, and `row`, a list of fixed size."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from embervault.storage.extras import require
from embervault.tools.exchange.model import (
    COUNTER_NAMES,
    SETTINGS_KEY,
    Batch,
    Fields,
    Incoming,
    Outgoing,
    ReadOptions,
    choose_rows,
    row_bytes,
)
from embervault.tools.exchange.regions import RegionFile, RegionStream
from embervault.tools.streams import batch_rows

if TYPE_CHECKING:
    from embervault.tools.tabular import Chunk

SUFFIXES = (".parquet", ".pq")


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    pa, parquet = require("pyarrow", "files"), require("pyarrow.parquet", "files")
    with pa.OSFile(os.fsencode(path)) as file:
        try:
            yield parquet.ParquetFile(
                file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            )
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise ValueError(f"{path} is damaged, or is no Parquet file: {error}") from None


def _values(chunk: "Chunk", column: int, kind: np.dtype[Any]) -> NDArray[Any]:
    cells = chunk.columns[column]
    if not kind.shape:
        return np.asarray(cells)
    widths = np.asarray(cells.value_lengths().fill_null(0))
    for row in np.flatnonzero(widths != kind.shape[0])[:1]:
        raise chunk.error(row, f"{widths[row]} numbers where {kind.shape[0]} are expected")
    return np.asarray(cells.flatten()).reshape(-1, *kind.shape)


def _layout(
    path: Path, file: Any, ours: bool, options: ReadOptions
) -> tuple[dict[str, str], Fields]:
    """The column and the type of each field. Empty if no column is a list of numbers."""
    types, schema = require("pyarrow.types", "files"), file.schema_arrow
    inner = {
        f.name: f.type.value_type
        for f in schema
        if types.is_nested(f.type) and hasattr(f.type, "value_type")
    }
    lists = [name for name, t in inner.items() if types.is_floating(t) or types.is_integer(t)]
    if not lists:
        return {}, {}
    rows = choose_rows(path, lists, options.array)
    state = [n for n in schema.names if n != rows and (n in lists or n in COUNTER_NAMES)]
    columns = {"rows": rows} | ({name: name for name in state} if ours and rows == "row" else {})
    first = next(file.iter_batches(1, columns=list(columns.values())), None)
    fields = {}
    for field, name in columns.items():
        kind = schema.field(name).type
        width = getattr(kind, "list_size", 0)
        if name in lists and not width and first is not None:
            width = len(first[name][0].as_py() or ())
        number = inner.get(name, kind).to_pandas_dtype()
        fields[field] = np.dtype((number, (width,) if name in lists else ()))
    return columns, fields


def read(path: Path, options: ReadOptions) -> Incoming:
    """Vectors may be lists of fixed or varying size, or have a column for each number."""
    from embervault.tools.exchange.keys import KeyReader
    from embervault.tools.exchange.sheets import KeyColumns, read_sheet
    from embervault.tools.tabular import Chunk

    with _open(path) as file:
        names, count = tuple(file.schema_arrow.names), file.metadata.num_rows
        stored = (file.schema_arrow.metadata or {}).get(SETTINGS_KEY.encode())
        columns, fields = _layout(path, file, stored is not None, options)
    if not fields:
        return read_sheet(path, options)
    keys = KeyColumns.find(names, options.keys)
    if names[keys.key] in columns.values():
        raise ValueError(f"{path} has no column named id or word")

    def batches() -> Iterator[Batch]:
        reader, done = KeyReader(options, keys.kind), 0
        with _open(path) as file:
            for part in file.iter_batches(batch_rows(row_bytes(fields))):
                places = np.arange(done + 1, (done := done + len(part)) + 1)
                chunk = Chunk(path, names, part.columns, places, "row")
                ids, words = keys.read(reader, chunk)
                values = {f: _values(chunk, names.index(c), fields[f]) for f, c in columns.items()}
                options.progress(done, count)
                yield Batch(ids, values, words, places)
        reader.finish()

    kind = fields["rows"].base
    settings = stored and stored.decode(errors="replace")
    return Incoming(fields, batches, settings, dtype=kind.name if kind.kind == "f" else None)


def write(path: Path, table: Outgoing) -> None:
    """Trained weights do not compress, so they are stored plain."""
    pa, parquet = require("pyarrow", "files"), require("pyarrow.parquet", "files")

    def arrow_type(kind: np.dtype[Any]) -> Any:
        number = pa.from_numpy_dtype(kind.base)
        return pa.list_(pa.field("element", number, False), *kind.shape) if kind.shape else number

    def column(values: NDArray[Any], kind: Any) -> Any:
        flat = pa.array(np.ascontiguousarray(values).reshape(-1))
        return pa.FixedSizeListArray.from_arrays(flat, type=kind) if values.ndim > 1 else flat

    kinds = {name: arrow_type(kind) for name, kind in table.fields.items()}
    columns = [pa.field("id", pa.int64(), False)]
    columns += [pa.field("word", pa.string())] if table.has_words else []
    columns += [pa.field("row" if n == "rows" else n, kind, False) for n, kind in kinds.items()]
    schema = pa.schema(columns, {SETTINGS_KEY: table.settings})
    with (
        RegionFile(path) as regions,
        pa.output_stream(RegionStream(regions.region(0)), buffer_size=2**22) as file,
        parquet.ParquetWriter(
            file,
            schema,
            compression="none",
            use_dictionary=False,
            write_statistics=["id"],
            write_page_checksum=True,
        ) as writer,
    ):
        for batch in table.batches:
            arrays = [pa.array(batch.ids)]
            if batch.words is not None:
                arrays.append(pa.array([word or None for word in batch.words], pa.string()))
            arrays += [column(values, kinds[name]) for name, values in batch.fields.items()]
            writer.write_batch(pa.record_batch(arrays, schema=schema))
