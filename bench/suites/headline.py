"""Training step, all rows cached

A pull and a push with Adagrad on a filled table of 4M rows, in a store with default settings.
The figure is the median step. The targets are set against tf-index, the fastest peer.
"""

from collections.abc import Iterator
from functools import partial
from statistics import geometric_mean

from bench.cell import Cell
from bench.ours import Ours
from bench.race import peer_table, race, step_ids
from bench.run import Part, Run
from bench.workloads import TRAINING_PATTERNS

DIMS = 64, 16


def _steps(run: Run, peer: str, dim: int, target: float, steps: int) -> Iterator[Cell]:
    with (
        peer_table(peer, rows=run.rows, dim=dim) as theirs,
        Ours(run.rows, dim, path=run.folder / "store") as ours,
    ):
        ours.store.checkpoint().wait()
        for pattern in TRAINING_PATTERNS:
            yield race(
                f"{pattern}, dim {dim}",
                ours,
                {peer: theirs},
                target=target,
                rounds=3,
                pattern=pattern,
                steps=steps,
                ids=step_ids(run),
            )


def tf_index(run: Run) -> Iterator[Cell]:
    """The six headline cells, and their mean."""
    ratios = []
    for dim in DIMS:
        for cell in _steps(run, "tf-index", dim, target=2.5, steps=12):
            ratios.append(cell.ratio or 0)
            yield cell
    mean = geometric_mean(ratios)
    yield Cell("geometric mean of the six ratios", mean, "", target=3.3, higher_is_better=True)


def other_peer(run: Run, peer: str) -> Iterator[Cell]:
    """The same cells beside a slower peer."""
    for dim in DIMS:
        yield from _steps(run, peer, dim, target=1, steps=4)


PARTS: dict[str, Part] = {
    "tf-index": tf_index,
    "tfra": partial(other_peer, peer="TFRA"),
    "fbgemm": partial(other_peer, peer="FBGEMM"),
}
