"""The words behind a table's ids. They are kept in the attachment `words/TABLE`."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from embervault.storage.protocol import Ids
from embervault.tools.streams import is_among, positions


def attachment_name(table: str) -> str:
    """The attachment that holds the words of `table`."""
    return f"words/{table}"


@dataclass(frozen=True)
class Words:
    """Stored as a count, the sorted ids, where each word ends (all int64), then UTF-8 text."""

    ids: Ids
    bounds: NDArray[np.int64]
    text: bytes

    @classmethod
    def of_table(cls, attachments: Mapping[str, bytes], table: str) -> Self | None:
        """The words that imports have left for `table`, if any."""
        stored = attachments.get(attachment_name(table))
        if stored is None:
            return None
        count = int.from_bytes(stored[:8], "little")
        if len(stored) < 8 + 16 * count:
            raise ValueError(f"the attachment {attachment_name(table)} is not a list of words")
        numbers = np.frombuffer(stored, "<i8", 2 * count, 8)
        return cls(numbers[:count], np.append(0, numbers[count:]), stored[8 + 16 * count :])

    @classmethod
    def of_pairs(cls, ids: Ids, words: Sequence[str]) -> Self:
        """Of several words for one id, the first stays."""
        ordered, first = np.unique(ids, return_index=True)
        encoded = [words[i].encode() for i in first.tolist()]
        bounds = np.fromiter(itertools.accumulate(map(len, encoded), initial=0), np.int64)
        return cls(ordered, bounds, b"".join(encoded))

    def to_bytes(self) -> bytes:
        """The attachment."""
        numbers = np.concatenate([[len(self.ids)], self.ids, self.bounds[1:]], dtype="<i8")
        return numbers.tobytes() + self.text

    def find(self, ids: Ids) -> list[str]:
        """The word of each id, or an empty string."""
        known, found = is_among(ids, self.ids), positions(ids, self.ids)
        starts, ends = self.bounds[found * known], self.bounds[(found + 1) * known]
        spans = zip(starts.tolist(), ends.tolist(), strict=True)
        return [self.text[start:end].decode() for start, end in spans]


def words_for(attachments: Mapping[str, bytes], table: str, ids: Ids) -> list[str | None]:
    """The word of each id, or `None`."""
    words = Words.of_table(attachments, table)
    return [word or None for word in words.find(ids)] if words else [None] * len(ids)
