"""safetensors: the tensors `ids` and `rows`, and one for each slot and counter.

The format has no text, so `words` is a tensor of UTF-8 bytes with a NUL after each word.
Nor has it checksums, so the metadata holds a CRC-32 of each tensor.
"""

import json
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embervault.storage.extras import require
from embervault.tools.exchange.arrays import Parts, StoredArray, open_at, read_arrays, stream_parts
from embervault.tools.exchange.model import SETTINGS_KEY, Incoming, Outgoing, ReadOptions
from embervault.tools.exchange.regions import RegionFile

SUFFIXES = (".safetensors",)
_TYPES = {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind in "fiu"
    for size in (1, 2, 4, 8)
    if (kind, size) != ("f", 1)
}
_HEADER_ROOM = 1024
_CRC_PREFIX = "crc32:"


def _checked(parts: Parts, crc: str, error: str) -> Parts:
    def checked(rows: int) -> Iterator[NDArray[Any]]:
        found = 0
        for part in parts(rows):
            found = zlib.crc32(part.data, found)
            yield part
        if f"{found:08x}" != crc:
            raise ValueError(error)

    return checked


def _stored_array(path: Path, start: int, name: str, header: dict[str, Any]) -> StoredArray:
    entry = header[name]
    shape, dtype = tuple(entry["shape"]), _TYPES[entry["dtype"].replace("BF", "U")]
    open_data = partial(open_at, path, start + entry["data_offsets"][0])
    parts = stream_parts(path, open_data, dtype, shape)
    if crc := (header.get("__metadata__") or {}).get(_CRC_PREFIX + name):
        parts = _checked(parts, crc, f"{path} is damaged: the tensor {name} fails its checksum")
    if entry["dtype"] != "BF16":
        return StoredArray(dtype, shape, parts)

    def widened(rows: int) -> Iterator[NDArray[Any]]:
        return ((part.astype(np.uint32) << 16).view(np.float32) for part in parts(rows))

    return StoredArray(np.dtype(np.float32), shape, widened, "bfloat16")


def _split_words(packed: StoredArray) -> StoredArray:
    text = b"".join(part.tobytes() for part in packed.parts(2**24)).decode()
    words = np.array(text.split("\0")[:-1], object)
    return StoredArray(
        words.dtype, words.shape, lambda n: (words[i : i + n] for i in range(0, len(words), n))
    )


def read(path: Path, options: ReadOptions) -> Incoming:
    """The library checks the header. It cannot hand NumPy bfloat16, so the rows are read here."""
    library = require("safetensors", "files")
    try:
        with library.safe_open(path, "numpy") as checked:
            names, settings = checked.keys(), (checked.metadata() or {}).get(SETTINGS_KEY)
    except library.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is no safetensors file: {error}") from None
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    usable = [name for name in names if header[name]["dtype"] in (*_TYPES, "BF16")]
    arrays = {name: _stored_array(path, start, name, header) for name in usable}
    if settings is not None and "words" in arrays:
        arrays["words"] = _split_words(arrays["words"])
    return read_arrays(path, arrays, settings, options)


def _entry(kind: np.dtype[Any], count: int, offset: int) -> dict[str, Any]:
    return {
        "dtype": next(name for name, own in _TYPES.items() if own == kind.base),
        "shape": [count, *kind.shape],
        "data_offsets": [offset, offset + count * kind.itemsize],
    }


def write(path: Path, table: Outgoing) -> None:
    """The library needs whole tensors in memory, so the file is laid out here."""
    kinds = {"ids": np.dtype("<i8"), **table.fields}
    metadata = {SETTINGS_KEY: table.settings}
    header: dict[str, Any] = {"__metadata__": metadata}
    end = text_bytes = 0
    for name in sorted(kinds, key=lambda name: -kinds[name].base.itemsize):  # Keeps each aligned.
        header[name] = _entry(kinds[name], table.count, end)
        end = header[name]["data_offsets"][1]
    # The header is written last, and has room for the checksums and the entry of the words.
    start = (len(json.dumps(header)) // _HEADER_ROOM + 2) * _HEADER_ROOM
    with RegionFile(path) as file:
        regions = {name: file.region(start + header[name]["data_offsets"][0]) for name in kinds}
        if table.has_words:
            regions["words"] = file.region(start + end)
        for batch in table.batches:
            for name, values in {"ids": batch.ids, **batch.fields}.items():
                regions[name].append(values)
            if batch.words:
                text = "".join(f"{word}\0" for word in batch.words).encode()
                if text.count(0) != len(batch.words):
                    raise ValueError("safetensors cannot hold a word with a NUL; export as Parquet")
                regions["words"].append(np.frombuffer(text, np.uint8))
                text_bytes += len(text)
        if table.has_words:
            header["words"] = _entry(np.dtype(np.uint8), text_bytes, end)
        metadata |= {_CRC_PREFIX + name: f"{region.crc:08x}" for name, region in regions.items()}
        size = start - 8
        file.write(size.to_bytes(8, "little") + json.dumps(header).encode().ljust(size), 0)
