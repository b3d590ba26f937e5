"""Ten times the rows

40M rows of dim 16 with Adagrad beside 4M, each in a process of its own with a cache of a tenth of
the table. Memory is the peak of anonymous memory over filling, training and a restart, the
benchmark's batches included. Its bound is the cache, 32 bytes a row and 64 MiB.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from bench import machine, workloads
from bench.cell import Cell
from bench.ours import Ours
from bench.race import step_ids
from bench.replay import Replay, sample_of
from bench.run import Part, Run
from bench.worker import Worker

DIM = 16
PATTERNS = "retail", "uniform"
WARM_UP_ROWS = 2_000_000  # A round of warm-up for every so many rows lets the cache find hot ones.


def measure(path: str, rows: int, ids: int) -> dict[str, float]:
    """Each pattern's ns an id and bytes read, `restart` in ns a row, `memory` and its `bound`."""
    first = workloads.initial_rows(DIM)
    replay = Replay(first[np.newaxis, sample_of(rows) % len(first)])
    workloads.gradients(ids, DIM)
    before, figures = machine.memory(), {}
    with (
        machine.sampling(machine.memory, 0.02) as memory,
        Ours(rows, DIM, path=Path(path), cache_share=0.1) as ours,
    ):
        ours.replay = replay  # Made beforehand, so that it does not count as the store's memory.
        ours.store.checkpoint().wait()
        time = partial(ours.time, steps=8, ids=ids)
        for seed in range(rows // WARM_UP_ROWS):
            time(pattern="retail", seed=100 + seed)
        for pattern in PATTERNS:
            read = machine.bytes_read()
            rounds = [time(pattern=pattern, seed=seed) for seed in range(3)]
            figures[pattern] = float(np.median(rounds)) / ids * 1e9
            figures[f"{pattern} read"] = machine.bytes_read() - read
        figures["restart"] = median(ours.restart(ids) for _ in range(3)) / rows * 1e9
    bound = ours.options["cache_bytes"] + 32 * rows + 2**26
    return figures | {"memory": (max(memory) - before) / 2**20, "bound": bound / 2**20}


def ten_times(run: Run) -> Iterator[Cell]:
    """The large table's figures, with the small one as its peer."""
    sizes = {}
    for label, rows in ("4M rows", run.rows), ("40M rows", run.rows * 10):
        with Worker() as worker:
            figures = sizes[label] = worker.call(
                f"{__name__}:measure", path=run.folder / "store", rows=rows, ids=step_ids(run)
            )
        yield Cell(f"memory, {label}", figures["memory"], "MiB", target=figures["bound"])
    small, large = sizes.values()

    def compared(name: str, unit: str, note: str = "") -> Cell:
        title, theirs = f"{name}, 40M rows", small[name]
        return Cell(title, large[name], unit, peer="4M rows", theirs=theirs, target=0.5, note=note)

    for pattern in PATTERNS:
        reads = " and ".join(f"{each[f'{pattern} read'] / 1e6:,.0f}" for each in (large, small))
        yield compared(pattern, "ns an id", f"{reads} MB came from the device")
    yield compared("restart", "ns a row")


PARTS: dict[str, Part] = {"ten-times": ten_times}
