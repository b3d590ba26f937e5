"""Row life cycle

The training step on 4M cached rows with counters, beside the same table without them (target:
at most 15% slower). Then `shrink()` with a score on a table ten times its cache, where half the
rows were clicked and stay. Its memory is the most that anonymous memory grew meanwhile.
"""

from collections.abc import Iterator
from functools import partial
from time import perf_counter

import numpy as np

from bench import machine, workloads
from bench.cell import Cell
from bench.ours import Ours
from bench.race import UNCOMMITTED, race, step_ids
from bench.replay import require
from bench.run import Part, Run
from embervault.storage import Lifecycle, Score

SCORED = Lifecycle(score=Score())


def tracking(run: Run, dim: int) -> Iterator[Cell]:
    """What the counters cost a step."""
    table = partial(Ours, run.rows, dim, options=UNCOMMITTED)
    with (
        table(path=run.folder / "plain") as plain,
        table(path=run.folder / "tracked", lifecycle=SCORED) as tracked,
    ):
        for pattern in workloads.TRAINING_PATTERNS:
            yield race(
                f"{pattern}, dim {dim}",
                tracked,
                {"no counters": plain},
                target=1 / 1.15,
                rounds=8,
                pattern=pattern,
                steps=8,
                ids=step_ids(run),
            )


def shrink(run: Run) -> Iterator[Cell]:
    """One pass, in bounded memory."""
    path, dim = run.folder / "store", 16
    with Ours(run.rows, dim, filled=False, path=path, cache_share=0.1, lifecycle=SCORED) as ours:
        table = ours.opened[0]
        for numbers in workloads.chunks(run.rows):
            grads = workloads.gradients(len(numbers), dim)
            table.push(workloads.ids_of(numbers), grads, clicks=numbers % 2)
        ours.store.checkpoint().wait()
        before, started = machine.memory(), perf_counter()
        with machine.sampling(machine.memory, 0.01) as memory:
            deleted = table.shrink()
        seconds = perf_counter() - started
        require(deleted == run.rows // 2, "shrink() counted the rows with no click")
        for numbers in workloads.chunks(run.rows):
            kept = table.contains(workloads.ids_of(numbers))
            require(np.array_equal(kept, numbers % 2), "just the clicked rows stayed")
    yield Cell(f"`shrink()`, dim {dim}", seconds / run.rows * 1e9, "ns a row")
    yield Cell("`shrink()`: memory", max(0, max(memory) - before) / 2**20, "MiB", target=64)


PARTS: dict[str, Part] = {
    **{f"dim{dim}": partial(tracking, dim=dim) for dim in (16, 64)},
    "shrink": shrink,
}
