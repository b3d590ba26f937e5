"""Pooled lookups

`pull_pooled` and `push_pooled` with sums over bags, on 4M cached rows with Adagrad, beside FBGEMM.
"""

from collections.abc import Iterator
from functools import partial
from itertools import product

from bench.cell import Cell
from bench.ours import Ours
from bench.race import UNCOMMITTED, peer_table, race, step_ids
from bench.run import Part, Run
from bench.workloads import FEATURES, TRAINING_PATTERNS


def bags(run: Run, dim: int) -> Iterator[Cell]:
    """From one id a bag to one bag an example."""
    with (
        peer_table("FBGEMM", rows=run.rows, dim=dim) as theirs,
        Ours(run.rows, dim, path=run.folder / "store", options=UNCOMMITTED) as ours,
    ):
        for bag, pattern in product((1, 4, FEATURES), TRAINING_PATTERNS):
            yield race(
                f"bags of {bag}, {pattern}, dim {dim}",
                ours,
                {"FBGEMM": theirs},
                target=1.5,
                pattern=pattern,
                steps=5,
                ids=step_ids(run),
                bag=bag,
            )


PARTS: dict[str, Part] = {f"dim{dim}": partial(bags, dim=dim) for dim in (16, 64)}
