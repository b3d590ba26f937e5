"""Every optimizer

The zipf pattern on 1M cached rows, beside tf-index with TensorFlow's sparse kernel for the same
optimizer (target 2x). Where TensorFlow has none, tf-index gathers, computes and scatters, and the
target is only to win.
"""

from collections.abc import Iterator
from functools import partial

from bench.cell import Cell
from bench.formulas import FORMULAS
from bench.ours import Ours
from bench.peers.tf_kernels import KERNELS
from bench.race import UNCOMMITTED, peer, race, step_ids
from bench.run import Part, Run


def every_optimizer(run: Run, dim: int) -> Iterator[Cell]:
    """One cell for each optimizer."""
    rows = run.rows // 4
    with peer("tf-index") as tf_index:
        for name in FORMULAS:
            with (
                tf_index.table(rows=rows, dim=dim, optimizer=name) as theirs,
                Ours(rows, dim, name, path=run.folder / "store", options=UNCOMMITTED) as ours,
            ):
                yield race(
                    f"{name}, dim {dim}",
                    ours,
                    {"tf-index": theirs},
                    target=2 if name == "sgd" or name in KERNELS else 1,
                    pattern="zipf",
                    steps=4,
                    ids=step_ids(run),
                )


PARTS: dict[str, Part] = {
    f"dim{dim}": partial(every_optimizer, dim=dim) for dim in (1, 9, 16, 64, 128)
}
