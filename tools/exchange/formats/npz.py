"""NumPy's `.npz`: the arrays `ids` and `rows`, and one for each slot and counter."""

import io
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from embervault.tools.exchange.arrays import read_arrays
from embervault.tools.exchange.formats.npy import stored_array
from embervault.tools.exchange.model import SETTINGS_KEY, Incoming, Outgoing, ReadOptions
from embervault.tools.exchange.regions import RegionFile
from embervault.tools.streams import batch_rows

SUFFIXES = (".npz",)
_COMMENT_START = f"{SETTINGS_KEY} ".encode()


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged, or is no .npz file: {error}") from None


@contextmanager
def _open_member(path: Path, member: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
    with _open_archive(path) as archive, archive.open(member) as stream:
        yield stream


def read(path: Path, options: ReadOptions) -> Incoming:
    """Compressed or not. Each array's checksum is checked."""
    with _open_archive(path) as archive:
        members, comment = archive.infolist(), archive.comment
    arrays = {
        m.filename[:-4]: stored_array(path, partial(_open_member, path, m), m.file_size)
        for m in members
        if m.filename.endswith(".npy")
    }
    ours = comment.startswith(_COMMENT_START)
    settings = comment.removeprefix(_COMMENT_START).decode(errors="replace") if ours else None
    return read_arrays(path, arrays, settings, options)


def _header(kind: np.dtype[Any], count: int) -> bytes:
    header = {"descr": kind.base.str, "fortran_order": False, "shape": (count, *kind.shape)}
    npy.write_array_header_1_0(out := io.BytesIO(), header)
    return out.getvalue()


def _add_words(archive: zipfile.ZipFile, words: list[str]) -> None:
    kind = np.dtype(f"<U{max(map(len, words), default=0) or 1}")
    step = batch_rows(kind.itemsize)
    with archive.open("words.npy", "w", force_zip64=True) as member:
        member.write(_header(kind, len(words)))
        for start in range(0, len(words), step):
            member.write(np.array(words[start : start + step], kind).tobytes())


def write(path: Path, table: Outgoing) -> None:
    """`zipfile` writes one member at a time, so the arrays are laid out here, in one pass."""
    members: dict[str, zipfile.ZipInfo] = {}
    words: list[str] = []
    with RegionFile(path) as file:
        regions, end = {}, 0
        for name, kind in {"ids": np.dtype("<i8"), **table.fields}.items():
            header = _header(kind, table.count)
            member = members[name] = zipfile.ZipInfo(f"{name}.npy")
            member.header_offset, member.CRC = end, 0
            member.file_size = member.compress_size = len(header) + table.count * kind.itemsize
            start = end + len(member.FileHeader(zip64=True))
            file.write(header, start)
            regions[name] = file.region(start + len(header), zlib.crc32(header))
            end = start + member.file_size
        for batch in table.batches:
            words += batch.words or ()
            for name, values in {"ids": batch.ids, **batch.fields}.items():
                regions[name].append(values)
        for name, member in members.items():
            member.CRC = regions[name].crc
            file.write(member.FileHeader(zip64=True), member.header_offset)
    with path.open("r+b") as stream:
        stream.seek(end)
        with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.filelist += members.values()
            archive.comment = _COMMENT_START + table.settings.encode()
            if table.has_words:
                _add_words(archive, words)
