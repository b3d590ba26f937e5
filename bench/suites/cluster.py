"""Parameter server, on loopback

One worker and one server process, with a filled table of 4M rows and Adagrad. The figure is the
median pull, push and `end_step()`, with default settings; every result is checked by a replay.

"TF server" is tf-index placed on a `tf.distribute.Server` task, with duplicates removed and their
gradients summed on the worker. "engine + gRPC" is the same step on an embedded store, plus two
calls to an empty grpcio server that carry the step's distinct ids, rows and gradients, whole
or in pieces, whichever is faster.
Worker and servers share the machine's cores, so more shards show their cost here, not their gain.

The lead over TensorFlow is bounded by grpcio, which copies every byte several times: at dim 64,
engine + gRPC alone takes about half of TensorFlow's step, or more. Over that floor the client adds
what an embedded store does not need: finding the distinct ids of a pull, and copying rows between
the batch and the message.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from bench import workloads
from bench.cell import Cell
from bench.contender import Contender
from bench.environments import TF216
from bench.ours import Ours
from bench.race import UNCOMMITTED, race, step_ids
from bench.run import Part, Run
from bench.worker import Remote, Worker
from embervault import ps
from embervault.ps.launch import local_servers

STEPS, ROUNDS = 8, 3


@dataclass
class Connected(Ours):
    """The same tables, behind the servers at `addresses`."""

    addresses: Sequence[str] = ()

    def open(self) -> None:
        store: Any = ps.connect(self.addresses, hold_pushes=self.tables > 1)
        self.store = store
        self.opened = [store.open_table(f"t{n}", self.spec) for n in range(self.tables)]

    def pull(self, batch: Any) -> tuple[Any, Any]:
        pulled = self.store.pull_many({table.name: ids for table, ids in batch[0]})
        return list(pulled.values()), batch


@contextmanager
def _cluster(run: Run, shards: int, **table: Any) -> Iterator[Connected]:
    path = run.folder / "cluster"
    with local_servers([path / f"shard-{n}" for n in range(shards)]) as addresses:
        ours = Connected(**table, path=path, addresses=addresses)
        with ours.store:
            ours.store.checkpoint().wait()
            yield ours


@contextmanager
def _tf_server(**table: Any) -> Iterator[Remote]:
    with Worker(TF216) as worker:
        worker.call("bench.peers.network:isolate")
        worker.create("bench.peers.tf_server:Task")
        yield worker.create("bench.peers.tf_server:TfParameterServer", **table)


def against_tensorflow(run: Run, dim: int, shards: int = 1, tables: int = 1) -> Iterator[Cell]:
    """Three patterns, beside TensorFlow's server."""
    table = {"rows": run.rows // tables, "dim": dim, "tables": tables}
    shape = (
        f"dim {dim}" + (f", {shards} shards") * (shards > 1) + f", {tables} tables" * (tables > 1)
    )
    with _tf_server(**table) as theirs, _cluster(run, shards, **table) as ours:
        for pattern in workloads.TRAINING_PATTERNS:
            yield race(
                f"{pattern}, {shape}",
                ours,
                {"TF server": theirs},
                target=2 if shards == 1 else None,
                rounds=ROUNDS,
                pattern=pattern,
                steps=STEPS,
                ids=step_ids(run),
            )


def against_floor(run: Run, dim: int) -> Iterator[Cell]:
    """Three patterns, beside the sum of what the engine and gRPC each need."""
    from bench.peers.bare_grpc import time_steps

    with ExitStack() as stack:
        bare = stack.enter_context(Worker()).create("bench.peers.bare_grpc:Server").call("address")
        ours = stack.enter_context(_cluster(run, 1, rows=run.rows, dim=dim))
        engine = Ours(run.rows, dim, path=run.folder / "embedded", options=UNCOMMITTED)
        stack.enter_context(engine).store.checkpoint().wait()
        for pattern in workloads.TRAINING_PATTERNS:
            numbers = workloads.row_numbers(pattern, run.rows, 1, step_ids(run))
            distinct = len(np.unique(numbers))
            seconds: dict[str, list[float]] = defaultdict(list)
            contenders: dict[str, Contender] = {"ours": ours, "engine": engine}
            for seed in range(ROUNDS):
                for name, contender in contenders.items():
                    seconds[name] += contender.time(
                        pattern=pattern, steps=STEPS, ids=step_ids(run), seed=seed
                    )
                for name in ("whole", "pieces"):
                    sizes = distinct * 8, distinct * dim * 4
                    seconds[name] += time_steps(
                        bare, *sizes, STEPS // 2, in_pieces=name == "pieces"
                    )
            ms = {name: median(values) * 1e3 for name, values in seconds.items()}
            ms["grpc"] = min(ms["whole"], ms["pieces"])
            yield Cell(
                f"{pattern}, dim {dim}",
                ms["ours"],
                "ms",
                peer="engine + gRPC",
                theirs=ms["engine"] + ms["grpc"],
                target=1 / 1.5,
                note=f"engine {ms['engine']:.3g} ms, gRPC {ms['grpc']:.3g} ms, {distinct:,} rows",
            )


PARTS: dict[str, Part] = {
    "tf-dim64": partial(against_tensorflow, dim=64),
    "tf-dim16": partial(against_tensorflow, dim=16),
    "tf-tables": partial(against_tensorflow, dim=16, tables=26),
    "tf-shards": partial(against_tensorflow, dim=64, shards=2),
    "floor-dim64": partial(against_floor, dim=64),
    "floor-dim16": partial(against_floor, dim=16),
}
