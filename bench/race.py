"""Times EmberVault and its peers in turns, so that a drifting machine slows all alike."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from bench.cell import Cell, digits
from bench.contender import Contender
from bench.environments import FBGEMM, LMDB, ROCKSDB, TF216
from bench.run import Run
from bench.worker import Remote, Worker
from bench.workloads import STEP_IDS

_PEERS = {
    "tf-index": (TF216, "bench.peers.tf_index:TfIndex"),
    "TFRA": (TF216, "bench.peers.tfra:Tfra"),
    "FBGEMM": (FBGEMM, "bench.peers.fbgemm:Fbgemm"),
    "LMDB": (LMDB, "bench.peers.key_value:Lmdb"),
    "RocksDB": (ROCKSDB, "bench.peers.key_value:RocksDb"),
}

UNCOMMITTED = {"autocommit": False}
"""Store options that skip the checkpoint on closing, which no cell times."""


class Peer:
    """A peer's process, in which one table after another is made."""

    def __init__(self, name: str, worker: Worker) -> None:
        self.name, self._worker = name, worker

    @contextmanager
    def table(self, **arguments: Any) -> Iterator[Remote]:
        """A `Contender` that lasts for the block."""
        remote = self._worker.create(_PEERS[self.name][1], **arguments)
        yield remote
        remote.drop()


@contextmanager
def peer(name: str) -> Iterator[Peer]:
    """Start a peer's process, in its environment."""
    with Worker(_PEERS[name][0]) as worker:
        yield Peer(name, worker)


@contextmanager
def peer_table(name: str, **arguments: Any) -> Iterator[Remote]:
    """One table, in a process of its own."""
    with Worker(_PEERS[name][0]) as worker:
        yield worker.create(_PEERS[name][1], **arguments)


@contextmanager
def store_path(run: Run, backend: str) -> Iterator[Path]:
    """Where a store goes. For `pmem` that is shared memory, flushed as if it were persistent."""
    emulated = backend == "pmem"
    if emulated:
        os.environ["PMEM2_FORCE_GRANULARITY"] = "CACHE_LINE"
    parent = "/dev/shm" if emulated else run.folder
    with tempfile.TemporaryDirectory(prefix="embervault-bench-", dir=parent) as folder:
        yield Path(folder, "store")


def step_ids(run: Run) -> int:
    """Ids in the standard step."""
    return run.size(STEP_IDS, 2600)


def race(
    name: str,
    ours: Contender,
    peers: Mapping[str, Remote | Contender],
    *,
    target: float | None,
    rounds: int = 2,
    **workload: Any,
) -> Cell:
    """Our median step beside the fastest peer's. `workload` is for `Contender.plan`."""
    seconds: dict[str, list[float]] = defaultdict(list)
    for seed in range(rounds):
        for label, contender in {"": ours, **peers}.items():
            if isinstance(contender, Remote):
                seconds[label] += contender.call("time", seed=seed, **workload)
            else:
                seconds[label] += contender.time(seed=seed, **workload)
    times = {label: median(steps) * 1e3 for label, steps in seconds.items()}
    return versus(name, times.pop(""), times, target)


def versus(
    name: str, ours: float, peers: Mapping[str, float], target: float | None, note: str = ""
) -> Cell:
    """A cell of milliseconds against the fastest of `peers`. The others go into its note."""
    best, *others = sorted(peers, key=peers.__getitem__)
    notes = [*(f"{other}: {digits(peers[other])} ms" for other in others), *filter(None, [note])]
    return Cell(
        name, ours, "ms", peer=best, theirs=peers[best], target=target, note="; ".join(notes)
    )
