"""word2vec binary: a line with the count and width, then each word, a space and its float32s."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from embervault.storage.spec import DIM_MAX
from embervault.tools.exchange.model import Batch, Incoming, ReadOptions
from embervault.tools.streams import batch_rows

SUFFIXES = (".bin",)
COMPRESSIBLE = True
_WORD_BYTES_MAX = 2**16


def _read_shape(path: Path, stream: "io.BufferedReader[io.RawIOBase]") -> tuple[int, int]:
    match = re.fullmatch(rb"\s*(\d+) (\d+)\s*\n", stream.readline(64))
    if match is None or not 0 < int(match[2]) <= DIM_MAX:
        raise ValueError(
            f"{path} is not word2vec binary: its first line must give the count and a width "
            f"of up to {DIM_MAX}"
        )
    return int(match[1]), int(match[2])


def _read_word(stream: "io.BufferedReader[io.RawIOBase]") -> str:
    word = b""
    while not word.endswith(b" ") and len(word) < _WORD_BYTES_MAX and (coming := stream.peek()):
        word += stream.read(coming.find(b" ") + 1 or len(coming))
    if not word.endswith(b" "):
        raise ValueError("the file is cut short, or its width is wrong")
    try:
        return word[:-1].lstrip(b"\n").decode()
    except UnicodeDecodeError:
        raise ValueError(f"the word {word[:40]!r} is not UTF-8, or the width is wrong") from None


def read(path: Path, options: ReadOptions) -> Incoming:
    """With a line break after each vector, as the C tool writes it, or without, as gensim does."""
    from embervault.tools.exchange.keys import KeyReader
    from embervault.tools.exchange.text import open_bytes, pa
    from embervault.tools.tabular import Chunk

    with open_bytes(path) as (_, raw):
        count, dim = _read_shape(path, io.BufferedReader(raw))

    def batches() -> Iterator[Batch]:
        reader, step = KeyReader(options), batch_rows(4 * dim)
        with open_bytes(path) as (_, raw):
            _read_shape(path, stream := io.BufferedReader(raw))
            for start in range(0, count, step):
                rows, words = np.empty((min(step, count - start), dim), "<f4"), []
                for number, row in enumerate(rows, start + 1):
                    try:
                        words.append(_read_word(stream))
                        if stream.readinto(row.data) != row.nbytes:
                            raise ValueError("the file is cut short")
                    except ValueError as error:
                        raise ValueError(f"{path}, vector {number}: {error}") from None
                places = np.arange(start + 1, start + 1 + len(rows))
                keys = Chunk(path, ("key",), [pa.array(words, pa.string())], places, "vector")
                ids, known = reader.read(keys, 0)
                options.progress(start + len(rows), count)
                yield Batch(ids, {"rows": rows}, known, places)
            if stream.read(64).strip():
                raise ValueError(f"{path} has more than the {count} vectors that it announces")
        reader.finish()

    return Incoming({"rows": np.dtype(("<f4", (dim,)))}, batches, unit="vector")
