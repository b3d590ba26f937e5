"""Other shapes of work

Each case changes one thing in the training step on 1M cached rows of dim 64, with Adagrad and the
zipf pattern. The target is to beat the fastest peer that was run. tf-index always gets contiguous
int64 ids, float32 in place of the 16-bit types, and all its rows in DRAM, allocated beforehand even
where every id is new.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import product
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import machine, workloads
from bench.cell import Cell
from bench.ours import Ours
from bench.race import UNCOMMITTED, peer, peer_table, race, step_ids, store_path
from bench.replay import require
from bench.run import Part, Run
from bench.worker import Remote
from bench.workloads import Int64s

DIM = 64


class NarrowIds(Ours):
    """Ids of type int32."""

    def ids_of(self, numbers: Int64s) -> NDArray[Any]:
        return numbers.astype(np.int32)


class Scattered(Ours):
    """Ids that are a column, and gradients that are some columns, of wider arrays."""

    def ids_of(self, numbers: Int64s) -> NDArray[Any]:
        return np.stack([super().ids_of(numbers)] * 2, axis=-1)[..., 0]

    def gradients(self, grads: NDArray[Any]) -> Any:
        return super().gradients(np.tile(grads, 2)[..., : self.dim])


def _standard(run: Run, **changes: Any) -> dict[str, Any]:
    return {"rows": run.rows // 4, "dim": DIM} | changes


def _ours(run: Run, kind: type[Ours] = Ours, /, **changes: Any) -> Ours:
    defaults = _standard(run, path=run.folder / "store", options=UNCOMMITTED)
    return kind(**defaults | changes)


def _race(run: Run, name: str, ours: Ours, peers: dict[str, Remote], **changes: Any) -> Cell:
    workload: dict[str, Any] = {"pattern": "zipf", "steps": 5, "ids": step_ids(run)}
    return race(name, ours, peers, target=1, **workload | changes)


def batch_sizes(run: Run) -> Iterator[Cell]:
    """From one id a call, where a key-value store is the fastest peer, to a million."""
    with (
        peer_table("tf-index", **_standard(run)) as tf_index,
        peer_table("FBGEMM", **_standard(run)) as fbgemm,
        peer_table("LMDB", **_standard(run), path=run.folder / "lmdb") as lmdb,
        _ours(run) as ours,
    ):
        for ids in run.size([1, 10, 100, 1000, 10_000, 1_000_000], [1, 100]):
            peers = {"tf-index": tf_index, "FBGEMM": fbgemm} | (
                {"LMDB": lmdb} if ids <= 100 else {}
            )
            steps = int(np.clip(300_000 // ids, 2, 300))
            yield _race(
                run, f"{ids:,} id{'s' * (ids > 1)} a call", ours, peers, ids=ids, steps=steps
            )


def one_id(run: Run) -> Iterator[Cell]:
    """The least that a call from Python costs."""
    with _ours(run) as ours:
        numbers = workloads.row_numbers("zipf", ours.rows, 1, 20_000)[0]
        pull, seconds, rows = ours.opened[0].pull, [], []
        for calls in workloads.ids_of(numbers).reshape(20, -1, 1):
            batches, started = list(calls), perf_counter()
            rows += [pull(ids) for ids in batches]
            seconds.append((perf_counter() - started) / len(batches))
        expected = workloads.initial_rows(DIM)[numbers % workloads.STEP_IDS]
        require(np.array_equal(np.concatenate(rows), expected), "each pull gave its row")
    yield Cell("a pull of one id", median(seconds) * 1e6, "µs", target=5)


def shapes(run: Run) -> Iterator[Cell]:
    """Row widths and types, and rows that are touched for the first time."""
    cases: dict[str, dict[str, Any]] = {f"dim {dim}": {"dim": dim} for dim in (1, 9, 17, 64, 128)}
    cases["dim 512, 250k rows"] = {"dim": 512, "rows": run.rows // 16}
    cases |= {dtype: {"dtype": dtype} for dtype in ("float64", "float16", "bfloat16")}
    with peer("tf-index") as tf_index:
        for name, case in cases.items():
            in_tf = {} if name.endswith("float16") else case
            with tf_index.table(**_standard(run, **in_tf)) as theirs, _ours(run, **case) as ours:
                yield _race(run, name, ours, {"tf-index": theirs})
        empty = {"rows": run.rows * 2 // 5 + 20_000, "filled": False}
        with tf_index.table(**_standard(run, **empty)) as theirs, _ours(run, **empty) as ours:
            yield _race(run, "every id new", ours, {"tf-index": theirs}, pattern="sequential")


def inputs(run: Run) -> Iterator[Cell]:
    """Regular ids, and arrays that need converting."""
    with peer_table("tf-index", **_standard(run)) as theirs:
        peers = {"tf-index": theirs}
        with _ours(run) as ours:
            yield _race(run, "one id repeated", ours, peers, pattern="single-hot")
        with _ours(run, NarrowIds) as ours:
            yield _race(run, "int32 ids", ours, peers)
            for pattern in "sequential", "strided":
                yield _race(run, f"{pattern} int32 ids", ours, peers, pattern=pattern)
        with _ours(run, Scattered) as ours:
            yield _race(run, "non-contiguous arrays", ours, peers)


def tables(run: Run) -> Iterator[Cell]:
    """The same rows and ids, shared out among tables."""
    with peer("tf-index") as tf_index, peer("FBGEMM") as fbgemm:
        for count in 1, 26, run.size(200, 30):
            split = {"tables": count, "rows": run.rows // 4 // count}
            with (
                tf_index.table(**_standard(run, **split)) as in_tf,
                fbgemm.table(**_standard(run, **split)) as in_fbgemm,
                _ours(run, **split) as ours,
            ):
                name = f"{count} table{'s' * (count > 1)}"
                yield _race(run, name, ours, {"tf-index": in_tf, "FBGEMM": in_fbgemm})


def caches(run: Run) -> Iterator[Cell]:
    """Each backend under caches of three sizes, on the retail pattern."""
    with peer_table("tf-index", **_standard(run)) as theirs:
        for backend, share in product(("mmap", "pmem", "lmdb"), (0.01, 0.1, None)):
            options = {"backend": backend, **UNCOMMITTED}
            with (
                store_path(run, backend) as path,
                _ours(run, path=path, options=options, cache_share=share) as ours,
            ):
                ours.store.checkpoint().wait()
                name = f"{backend}{' (emulated)' * (backend == 'pmem')}, {share or 1:.0%} cached"
                yield _race(
                    run, f"{name}, retail", ours, {"tf-index": theirs}, pattern="retail", steps=12
                )


def cores(run: Run, busy: bool) -> Iterator[Cell]:
    """One core for everything, or a spinning process on every core."""
    if not busy:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with (
        peer_table("tf-index", **_standard(run)) as theirs,
        _ours(run, options=UNCOMMITTED | ({} if busy else {"threads": 1})) as ours,
        ExitStack() as spinners,
    ):
        for _ in range(machine.THREADS * busy):
            # It ends with its parent, even if that is killed.
            spin = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
            spinner = spinners.enter_context(subprocess.Popen([sys.executable, "-c", spin]))
            spinners.callback(spinner.kill)
        name = "busy machine" if busy else "one thread"
        yield _race(run, name, ours, {"tf-index": theirs}, steps=10)


PARTS: dict[str, Part] = {
    "batch-sizes": batch_sizes,
    "one-id": one_id,
    "shapes": shapes,
    "inputs": inputs,
    "tables": tables,
    "caches": caches,
    "one-thread": partial(cores, busy=False),
    "busy": partial(cores, busy=True),
}
