"""Messages between clients and servers: a JSON header, then arrays as raw bytes.

    "EVP1" | header length, uint32 | header | array 0 | array 1 | ...

The header is `[op, fields, [[dtype, shape], ...]]`. Each array starts at a multiple of 16 bytes.
A long message travels as a stream of pieces, after its size as a uint64.
"""

import itertools
import json
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from embervault.ps.errors import ClusterError, RolledBackError, UnreachableError
from embervault.storage.buffers import new_rows
from embervault.storage.errors import CorruptionError, StorageError
from embervault.storage.protocol import Records

SERVICE = "embervault.Shard"
MESSAGE_BYTES_MAX = 64 * 2**20
"""The most that one gRPC message holds."""
CALL_BYTES_MAX = 4 * 2**30
"""The most that one call sends to one server, or gets from it."""
HEADER_BYTES_MAX = 16 * 2**20
PIECE_BYTES = 2**20
"""gRPC copies a message several times. Pieces of this size stay in the processor's cache, and one
is sent while another is received, which is up to four times faster than one large message."""

_PREFIX = struct.Struct("<4sI")
_SIZE = struct.Struct("<Q")
_MAGIC = b"EVP1"
_ALIGNMENT = 16
_DTYPES = {code: np.dtype(code) for code in ("<i8", "<i4", "<u4", "<f4", "<f8", "|u1", "|b1")}
# The most specific kind comes first.
_ERRORS = (
    RolledBackError,
    UnreachableError,
    ClusterError,
    CorruptionError,
    StorageError,
    MemoryError,
    TypeError,
    ValueError,
)


class Message(NamedTuple):
    """A request, or a reply (whose `op` is "ok", "error" or "pending")."""

    op: str
    fields: Mapping[str, Any] = {}
    arrays: Sequence[NDArray[Any]] = ()


def ok(*arrays: NDArray[Any], **fields: Any) -> Message:
    """A reply."""
    return Message("ok", fields, arrays)


class Encoded:
    """The bytes of a message, which stay in its arrays until they are asked for."""

    def __init__(self, message: Message) -> None:
        arrays = [np.ascontiguousarray(array) for array in message.arrays]
        layout = [(array.dtype.str, array.shape) for array in arrays]
        header = json.dumps([message.op, message.fields, layout]).encode()
        self._parts: list[Any] = [_PREFIX.pack(_MAGIC, len(header)), header]
        self.size = _PREFIX.size + len(header)
        for array in arrays:
            padding = -self.size % _ALIGNMENT
            self._parts += (bytes(padding), array)
            self.size += padding + array.nbytes
        check_call_size(self.size)

    def whole(self) -> bytes:
        """All of it."""
        return b"".join(self._parts)

    def pieces(self) -> Iterator[bytes]:
        """Its size, then all of it, in even pieces."""
        length = -(-self.size // -(-self.size // PIECE_BYTES))
        piece: list[Any] = [_SIZE.pack(self.size)]
        room = length
        for part in self._parts:
            rest = np.frombuffer(part, np.uint8).data
            while len(rest) >= room:
                yield b"".join([*piece, rest[:room]])
                piece, rest, room = [], rest[room:], length
            piece.append(rest)
            room -= len(rest)
        if room < length:
            yield b"".join(piece)


def encode(message: Message) -> bytes:
    """The bytes of a message."""
    return Encoded(message).whole()


def join_pieces(pieces: Iterator[bytes]) -> memoryview:
    """The inverse of `Encoded.pieces`."""
    first = memoryview(next(pieces, b""))
    size = int.from_bytes(first[: _SIZE.size], "little")
    check_call_size(size)
    # Rounded up, one step's buffer fits the next step's too.
    data, filled = new_rows((size + -size % PIECE_BYTES,), _DTYPES["|u1"]).data[:size], 0
    for piece in itertools.chain([first[_SIZE.size :]], map(memoryview, pieces)):
        if filled + len(piece) > size:
            break
        data[filled : filled + len(piece)] = piece
        filled += len(piece)
        if filled == size:
            return data
    raise ValueError("malformed message: its pieces do not add up to its size")


def decode(data: bytes | memoryview) -> Message:
    """The message in `data`, whose arrays are views of it. Raises `ValueError` if malformed."""
    try:
        magic, length = _PREFIX.unpack_from(data)
        if magic != _MAGIC or length > HEADER_BYTES_MAX:
            raise ValueError("it does not start as one of this release does")
        end = _PREFIX.size + length
        op, fields, layout = json.loads(bytes(data[_PREFIX.size : end]))
        arrays = []
        for code, shape in layout:
            if len(shape) > 8 or not all(type(size) is int and size >= 0 for size in shape):
                raise ValueError("an array has an impossible shape")
            start = end + -end % _ALIGNMENT
            arrays.append(
                np.frombuffer(data, _DTYPES[code], math.prod(shape), start).reshape(shape)
            )
            end = start + arrays[-1].nbytes
        if end != len(data) or not (isinstance(op, str) and isinstance(fields, dict)):
            raise ValueError("its header does not describe its bytes")
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError, struct.error) as error:
        raise ValueError(f"malformed message: {str(error)[:200]}") from None
    return Message(op, fields, arrays)


def pack_attachments(
    attachments: Mapping[str, bytes | None],
) -> tuple[dict[str, bool], list[NDArray[np.uint8]]]:
    """A field that says which names have bytes, and those bytes as arrays."""
    arrays = [np.frombuffer(data, np.uint8) for data in attachments.values() if data is not None]
    return {name: data is not None for name, data in attachments.items()}, arrays


def unpack_attachments(message: Message) -> dict[str, bytes | None]:
    """The inverse of `pack_attachments`, with the field under `attachments`."""
    arrays = iter(message.arrays)
    names = message.fields.get("attachments", {})
    return {name: next(arrays).tobytes() if held else None for name, held in names.items()}


def pack_records(records: NDArray[np.void]) -> NDArray[np.uint8]:
    """Whole records as an array that can travel."""
    return np.ascontiguousarray(records).view(np.uint8)


def unpack_records(reply: Message, dtype: np.dtype[np.void]) -> Records:
    """The caller's own copy of a reply's ids and records."""
    ids, data = reply.arrays
    return Records(ids.copy(), data.copy().view(dtype))


def check_call_size(size: int) -> None:
    """Refuse a request or reply past the limit."""
    if size > CALL_BYTES_MAX:
        raise ValueError(
            f"one call may move {CALL_BYTES_MAX} bytes to or from a server, not {size}: "
            "split the batch"
        )


def error_reply(error: Exception) -> Message:
    """The reply that makes `checked` raise the like of `error`."""
    kind = next((kind for kind in _ERRORS if isinstance(error, kind)), None)
    if kind is None:
        text = f"the server could not follow the request: {type(error).__name__}: {error}"
        return Message("error", {"kind": "ValueError", "text": text[:2000]})
    return Message("error", {"kind": kind.__name__, "text": str(error)[:2000]})


def checked(reply: Message) -> Message:
    """Return a reply, or raise the error that it carries."""
    if reply.op != "error":
        return reply
    kind = next((k for k in _ERRORS if k.__name__ == reply.fields["kind"]), ClusterError)
    raise kind(reply.fields["text"])
