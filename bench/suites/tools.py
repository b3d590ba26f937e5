"""Offline commands

A table with Adagrad's slot, at three sizes. `--help` and `inspect` are whole processes; the rest
are calls of the Python API. `verify` is set against one thread that reads the same files in 4 MiB
pieces, both from the device and from the page cache. Export and import move weights and slots,
from files in the page cache, and end when the result is durable. TFRA saves from memory without a
sync, and restores into memory. Each imported store is compared with the original, and `diff` with
the rows that were pushed. Memory is the growth of the process's anonymous memory.
"""

import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from bench import machine, workloads
from bench.cell import Cell
from bench.ours import Ours
from bench.race import peer_table
from bench.replay import require
from bench.run import Part, Run
from embervault import tools
from embervault.storage import Store

_CHANGED_ROWS = 10_000
_START_SECONDS = 0.3
_VERIFY_SHARE = 0.7


def _seconds(call: Callable[[], Any]) -> float:
    started = perf_counter()
    call()
    return perf_counter() - started


def _measured(call: Callable[[], Any]) -> tuple[float, str]:
    before = machine.memory()
    with machine.sampling(machine.memory, 0.02) as samples:
        seconds = _seconds(call)
    return seconds, f"{max(max(samples) - before, 0) / 2**20:.0f} MiB of memory"


def _command_seconds(*arguments: str) -> float:
    command = [sys.executable, "-m", "embervault.tools", *arguments]
    call = partial(subprocess.run, command, check=True, capture_output=True)
    return statistics.median(_seconds(call) for _ in range(3))


def _read(*files: Path) -> None:
    buffer = bytearray(2**22)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _evict(*files: Path) -> None:
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _fill(path: Path, rows: int, dim: int) -> np.ndarray[Any, Any]:
    """Version 1 is the filled table. Returns the sorted ids that version 2 changes."""
    ids = workloads.ids_of(np.arange(0, rows, rows // _CHANGED_ROWS))
    options = {"checkpoint_seconds": None, "cache_bytes": 2**28}
    with Ours(rows, dim, path=path, options=options).store as store:
        store.checkpoint().wait()
        store.table("t0").push(ids, workloads.gradients(len(ids), dim))
    return np.sort(ids)


def _digest(path: Path) -> tuple[int, int]:
    """The count of rows, and a sum over every id and value that does not depend on their order."""
    rows = total = 0
    with Store(path, readonly=True) as store:
        for ids, records in store.table("t0").scan_records():
            words = records.view(np.int64).reshape(len(ids), -1)
            rows += len(ids)
            total += int(words @ np.arange(1, 2 * words.shape[1], 2) @ (ids | 1))
    return rows, total % 2**64


def _verifying(size: str, path: Path) -> Iterator[Cell]:
    files = list(path.iterdir())

    def verify() -> None:
        require(tools.verify_store(path).ok, "the store is whole")

    def read() -> None:
        _read(*files)

    for where, evicted in ("device", files), ("page cache", []):
        seconds = []
        for call in (verify, read) * 3:
            _evict(*evicted)
            seconds.append(_seconds(call))
        ours, theirs = statistics.median(seconds[::2]), statistics.median(seconds[1::2])
        name = f"verify, {size}, from the {where}"
        yield Cell(name, ours, "s", peer="reading", theirs=theirs, target=_VERIFY_SHARE)


def _exchanging(size: str, path: Path, suffix: str, tfra: dict[str, float]) -> Iterator[Cell]:
    file, copy = path.with_name(f"table.{suffix}"), path.with_name("copy")
    _read(*path.iterdir())
    seconds, note = _measured(lambda: tools.export_table(path, "t0", file, state=True))
    note += f"; TFRA's sync would add {tfra['sync']:.2g} s"
    yield Cell(
        f"export {suffix}, {size}",
        seconds,
        "s",
        peer="TFRA",
        theirs=tfra["save"],
        target=1,
        note=note,
    )
    _read(file)
    seconds, note = _measured(lambda: tools.import_table(copy, "t0", file))
    file.unlink()
    require(_digest(copy) == _digest(path), f"{suffix} brings back every row")
    shutil.rmtree(copy)
    yield Cell(
        f"import {suffix}, {size}",
        seconds,
        "s",
        peer="TFRA",
        theirs=tfra["restore"],
        target=1,
        note=note,
    )


def commands(run: Run, tenths: int, dim: int, suffixes: tuple[str, ...]) -> Iterator[Cell]:
    """Every command with a target, on a table of `tenths` of the standard rows."""
    rows, path = max(run.rows * tenths // 10, _CHANGED_ROWS), run.folder / "store"
    size = f"{rows / 1e6:g}M rows of dim {dim}"
    with peer_table("TFRA", rows=rows, dim=dim) as peer:
        tfra = peer.call("save_and_restore", folder=str(run.folder / "tfra"))
    shutil.rmtree(run.folder / "tfra")
    changed = _fill(path, rows, dim)
    yield Cell(
        f"inspect, {size}", _command_seconds("inspect", str(path)), "s", target=_START_SECONDS
    )
    yield from _verifying(size, path)
    diff = partial(tools.diff_versions, path, 1, 2)
    require(np.array_equal(diff().tables["t0"].changed, changed), "diff finds the pushed rows")
    yield Cell(f"diff of {len(changed):,} rows, {size}", 1000 * _seconds(diff), "ms")
    for suffix in suffixes:
        yield from _exchanging(size, path, suffix, tfra)


def start(run: Run) -> Iterator[Cell]:
    """The command with nothing to do."""
    yield Cell("--help", _command_seconds("--help"), "s", target=_START_SECONDS)


_BINARY = "safetensors", "npz", "parquet"
PARTS: dict[str, Part] = {
    "start": start,
    "small": partial(commands, tenths=1, dim=64, suffixes=_BINARY),
    "standard": partial(commands, tenths=10, dim=64, suffixes=_BINARY),
    "large": partial(commands, tenths=100, dim=8, suffixes=_BINARY[:1]),
}
