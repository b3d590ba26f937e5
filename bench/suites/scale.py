"""Ten times the rows

40M rows of dim 16 with Adagrad beside 4M, each in a process of its own with a cache of a tenth of
the table. Memory is the peak of anonymous memory over filling, training and a restart, the
benchmark's batches included. Its bound is the cache, 32 bytes a row and 64 MiB.
"""

from collections.abc import Iterator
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


def measure(path: str, rows: int, ids: int) -> dict[str, float]:
    """Nanoseconds an id for each pattern and a row for `restart`, and `memory` with its `bound`."""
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
        for pattern in PATTERNS:
            rounds = [ours.time(pattern=pattern, steps=8, ids=ids, seed=seed) for seed in range(6)]
            figures[pattern] = float(np.median(rounds[2:])) / ids * 1e9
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
    for name in *PATTERNS, "restart":
        small, large = (figures[name] for figures in sizes.values())
        unit = "ns a row" if name == "restart" else "ns an id"
        yield Cell(f"{name}, 40M rows", large, unit, peer="4M rows", theirs=small, target=0.5)


PARTS: dict[str, Part] = {"ten-times": ten_times}
