"""Where a value lies in an LMDB file (data format 1, 64-bit), found with plain reads.

LMDB's own lookup will not do for reading in place: it trusts its pages, so damage can crash it;
its readers must write to a lock file; and the `lmdb` package reads every page of what it finds.
"""

import os
import struct
from bisect import bisect_left, bisect_right
from typing import NamedTuple

_MAGIC, _DATA_FORMAT = 0xBEEFC0DE, 1
_BRANCH, _LEAF = 0x01, 0x02
_IN_OWN_PAGES = 0x01
_DEPTH_MAX = 8
_PAGE_BYTES = (4096, 8192, 16384, 32768)

_HEADER = struct.Struct("=Q2xHH2x")  # The page's number, its kind, and where its node list ends.
_META = struct.Struct("=16xII16xI44x6xH32xQ8xQ")
_NODE = struct.Struct("=IHH")  # A size or a page number, flags, and the key's length.
_PAGE_NUMBER = struct.Struct("=Q")


class Value(NamedTuple):
    """`position` is in the file."""

    key: bytes
    position: int
    size: int


class _Snapshot(NamedTuple):
    magic: int
    data_format: int
    page_bytes: int
    depth: int
    root: int
    transaction: int


def _newest_snapshot(descriptor: int) -> _Snapshot | None:
    position, snapshots = 0, []
    for _ in range(2):
        meta = os.pread(descriptor, _META.size, position).ljust(_META.size, b"\0")
        snapshots.append(snapshot := _Snapshot(*_META.unpack(meta)))
        if snapshot[:2] != (_MAGIC, _DATA_FORMAT) or snapshot.page_bytes not in _PAGE_BYTES:
            return None
        position = snapshot.page_bytes
    return max(snapshots, key=lambda snapshot: snapshot.transaction)


def _seek(descriptor: int, page_bytes: int, number: int, depth: int, key: bytes) -> Value | None:
    page = os.pread(descriptor, page_bytes, number * page_bytes)
    stored_number, kind, list_end = _HEADER.unpack_from(page)
    if (stored_number, kind) != (number, _LEAF if depth == 1 else _BRANCH):
        return None
    nodes = struct.unpack_from(f"={(list_end - _HEADER.size) // 2}H", page, _HEADER.size)

    def key_of(node: int) -> bytes:
        start = node + _NODE.size
        return page[start : start + _NODE.unpack_from(page, node)[2]]

    if depth > 1:
        # A branch's first key counts as the lowest of all.
        first = bisect_right(nodes, key, lo=1, key=key_of) - 1
        for node in nodes[first : first + 2]:
            low, high, _ = _NODE.unpack_from(page, node)
            if value := _seek(descriptor, page_bytes, high << 32 | low, depth - 1, key):
                return value
        return None
    if (at := bisect_left(nodes, key, key=key_of)) == len(nodes):
        return None
    size, flags, key_bytes = _NODE.unpack_from(page, nodes[at])
    (first_page,) = _PAGE_NUMBER.unpack_from(page, nodes[at] + _NODE.size + key_bytes)
    position = first_page * page_bytes + _HEADER.size
    return Value(key_of(nodes[at]), position, size) if flags == _IN_OWN_PAGES else None


def first_from(descriptor: int, key: bytes) -> Value | None:
    """The first value whose key is at least `key`; `None` if there is none, or damage hides it.

    Every value must be at least a page long. LMDB gives such a value pages of its own, and never
    moves them. A writer may be at work: a commit during the search starts it again.
    """
    snapshot = _newest_snapshot(descriptor)
    while True:
        value = None
        if snapshot and 1 <= snapshot.depth <= _DEPTH_MAX:
            try:
                value = _seek(descriptor, snapshot.page_bytes, snapshot.root, snapshot.depth, key)
            except (struct.error, OverflowError):
                value = None
        searched, snapshot = snapshot, _newest_snapshot(descriptor)
        if searched == snapshot:
            return value
