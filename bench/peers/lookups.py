"""Closed-loop lookups of 1,000 rows, in Redis or in a replica, and the deltas that they meet.

Delta `k` (from 0) adds 1 to the rows whose number is `k` modulo 100.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.replay import require
from bench.workloads import STEP_IDS, Int64s, ids_of, initial_rows, row_numbers

DIM, IDS, SPACING = 64, 1000, 100

_CHECK_EVERY = 25

Lookup = Callable[[Int64s], tuple[NDArray[Any], int | None]]
"""From ids to their rows, and the number of deltas in them if the server says."""


def rows_after(numbers: Int64s, deltas: int) -> NDArray[np.float32]:
    """What the rows are after some deltas."""
    changed = (numbers % SPACING < deltas).astype(np.float32)
    return initial_rows(DIM)[numbers % STEP_IDS] + changed[:, None]


def _redis(address: str) -> Lookup:
    import redis

    require(redis.utils.HIREDIS_AVAILABLE, "redis-py uses hiredis")
    client = redis.Redis("127.0.0.1", int(address.rpartition(":")[2]))

    def look_up(ids: Int64s) -> tuple[NDArray[Any], None]:
        values = client.execute_command("MGET", *ids.view("V8").tolist())
        return np.frombuffer(b"".join(values), np.float32).reshape(len(ids), DIM), None

    return look_up


def _replica(address: str) -> Lookup:
    from embervault.ps.serving import connect_replicas

    model = connect_replicas(address, timeout=60)

    def look_up(ids: Int64s) -> tuple[NDArray[Any], int]:
        rows, version = model.lookup({"items": ids})
        return rows["items"], version.number - 1

    return look_up


class Client:
    """One connection, which sends its next request when the last is answered."""

    def __init__(self, kind: str, address: str, rows: int, seed: int) -> None:
        self._look_up = {"redis": _redis, "replica": _replica}[kind](address)
        self._numbers = row_numbers("uniform", rows, 2000, IDS, seed)
        self._ids = ids_of(self._numbers)

    def run(self, seconds: float) -> list[float]:
        """The seconds that each request took. Some of the answers are checked afterwards."""
        times: list[float] = []
        kept = []
        end = time.perf_counter() + seconds
        while (start := time.perf_counter()) < end:
            at = len(times) % len(self._ids)
            rows, deltas = self._look_up(self._ids[at])
            times.append(time.perf_counter() - start)
            if len(times) % _CHECK_EVERY == 1:
                kept.append((self._numbers[at][::10], rows[::10].copy(), deltas))
        for numbers, rows, deltas in kept:
            # Redis has no versions: each row may be from before or after its delta.
            options = (0, SPACING) if deltas is None else (deltas,)
            right = [(rows == rows_after(numbers, count)).all(axis=1) for count in options]
            require(np.any(right, axis=0).all(), "a lookup gave the published rows")
        return times
