"""Filling, checkpoints and restart

4M rows of dim 64 with Adagrad. Both systems fill from empty, a step's ids at a time, and neither
is told the final size. A restart runs from opening the store to the end of the first pull, with
the files in the page cache, as TFRA's are. The bound on a checkpoint's size is the changed records,
24 bytes for each, and 64 KiB.
"""

from collections.abc import Iterator
from statistics import median
from time import perf_counter

import numpy as np

from bench import workloads
from bench.cell import Cell
from bench.contender import WARM_UP_STEPS
from bench.ours import Ours
from bench.race import peer_table, step_ids
from bench.replay import require
from bench.run import Part, Run

DIM = 64
STEPS_BETWEEN_CHECKPOINTS = 5


def fill_and_restore(run: Run) -> Iterator[Cell]:
    """Against TFRA, which can also grow and be saved."""
    with peer_table("TFRA", rows=run.rows, dim=DIM, presized=False) as tfra:
        fill = tfra.call("fill_seconds")
        files = tfra.call("save_and_restore", folder=run.folder / "tfra")
    with Ours(run.rows, DIM, path=run.folder / "store") as ours:
        total, worst = sum(ours.fill_seconds), max(ours.fill_seconds) * 1e3
        yield Cell("fill from empty", total, "s", peer="TFRA", theirs=sum(fill), target=5)
        note = f"TFRA: {max(fill) * 1e3:,.0f} ms"
        yield Cell("slowest call of the fill", worst, "ms", target=50, note=note)
        started = perf_counter()
        ours.store.checkpoint().wait()
        seconds, saving = perf_counter() - started, files["save"] + files["sync"]
        yield Cell("first checkpoint, until durable", seconds, "s", peer="TFRA", theirs=saving)
        ours.time(pattern="zipf", steps=3, ids=step_ids(run))
        seconds = median(ours.restart(step_ids(run)) for _ in range(3))
        yield Cell("restart", seconds, "s", peer="TFRA", theirs=files["restore"], target=10)


def checkpoints(run: Run) -> Iterator[Cell]:
    """What a checkpoint costs its caller and the device."""
    ids, calls = step_ids(run), []
    with Ours(run.rows, DIM, path=run.folder / "store") as ours:
        ours.store.checkpoint().wait()
        for pattern in workloads.TRAINING_PATTERNS:
            written = bound = 0
            for seed in range(3):
                before = ours.store.stats()
                ours.time(pattern=pattern, steps=STEPS_BETWEEN_CHECKPOINTS, ids=ids, seed=seed)
                started = perf_counter()
                checkpoint = ours.store.checkpoint()
                calls.append((perf_counter() - started) * 1e3)
                checkpoint.wait()
                after = ours.store.stats()
                written += after.written_bytes - before.written_bytes
                written -= after.compacted_bytes - before.compacted_bytes
                steps = STEPS_BETWEEN_CHECKPOINTS + WARM_UP_STEPS
                changed = len(np.unique(workloads.row_numbers(pattern, run.rows, steps, ids, seed)))
                bound += changed * (ours.spec.record_dtype.itemsize + 24) + 2**16
            require(written > 0, "the checkpoints wrote something")
            yield Cell(f"checkpoint size, {pattern}", written / 3e6, "MB", target=bound / 3e6)
        ours.restart(ids)
    note = f"slowest of {len(calls)}: {max(calls):.3g} ms"
    yield Cell("`checkpoint()` returns in", median(calls), "ms", target=1, note=note)


PARTS: dict[str, Part] = {"fill-and-restore": fill_and_restore, "checkpoints": checkpoints}
