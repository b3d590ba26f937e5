"""The hash that turns words and categories into ids. It is part of the format, and never changes.

In wrapping unsigned 64-bit arithmetic, with `mix` as SplitMix64's finaliser, G as
0x9E3779B97F4A7C15, and the text cut into little-endian 8-byte words, the last padded with zeros:

    h(text, key) = mix(key + len(text) * G + sum(mix(word[i] + key + (i + 1) * G)))
    id           = h(value, h(salt, 0))
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from embervault.ffi import arithmetic


def hash_packed(
    offsets: NDArray[np.integer], data: NDArray[np.uint8], salt: str = ""
) -> NDArray[np.int64]:
    """The id of each `data[offsets[i]:offsets[i + 1]]`: strings as Arrow holds them."""
    bounds = np.ascontiguousarray(offsets, dtype=np.int64)
    text = np.frombuffer(data, np.uint8)
    if bounds.ndim != 1 or not len(bounds):
        raise ValueError("offsets must be a flat array with one more entry than there are strings")
    if bounds[0] < 0 or bounds[-1] > len(text) or (bounds[1:] < bounds[:-1]).any():
        raise ValueError("offsets must rise, and stay within data")
    seasoning = np.frombuffer(salt.encode(), np.uint8)
    key = arithmetic.hash_text(np.array([0, len(seasoning)], np.int64), seasoning, 0)
    return arithmetic.hash_text(bounds, text, int(key[0]) % 2**64)


def hash_text(values: Iterable[str | bytes], salt: str = "") -> NDArray[np.int64]:
    """The id of each value; a string counts as its UTF-8. Give each column its own `salt`."""
    if isinstance(values, str | bytes):
        raise TypeError("values must be a sequence of strings, not one string")
    encoded = [value.encode() if isinstance(value, str) else value for value in values]
    offsets = np.cumsum([0, *map(len, encoded)])
    return hash_packed(offsets, np.frombuffer(b"".join(encoded), np.uint8), salt)
