"""Memory for results. Fresh pages cost more than a pull, so large blocks are used again."""

import collections
import math
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

_RECYCLED_BYTES_MIN = 1 << 20
_RECYCLED_BYTES_MAX = 1 << 29

# Blocks that no array points into any more. A training loop needs only a few.
_spare: collections.deque[NDArray[np.uint8]] = collections.deque(maxlen=2)


def _block_of(size: int) -> NDArray[np.uint8]:
    try:
        for _ in range(len(_spare)):
            block = _spare.popleft()
            if size <= len(block) <= 2 * size:
                return block
            _spare.append(block)
    except IndexError:  # another thread took the last one
        pass
    unaligned = np.empty(size + 64, np.uint8)
    return unaligned[-unaligned.ctypes.data % 64 :][:size]


def new_rows(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Like `np.empty`."""
    count = math.prod(shape)
    if not _RECYCLED_BYTES_MIN <= count * dtype.itemsize <= _RECYCLED_BYTES_MAX:
        return np.empty(shape, dtype)
    block = _block_of(count * dtype.itemsize)
    # Through a memoryview, `lent` and not `block` is the base that every view keeps alive.
    lent = np.frombuffer(block.data, dtype, count)
    weakref.finalize(lent, _spare.append, block).atexit = False
    return lent.reshape(shape)


def release_spare_blocks() -> None:
    """Give the memory back."""
    _spare.clear()
