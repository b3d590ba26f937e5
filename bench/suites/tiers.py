"""A cache of a tenth of the table

4M rows of dim 64 with Adagrad, and a checkpoint every second: 60 times the default rate, so that
a short run leaves garbage to compact. Our figure is the mean of all steps, run back to back. A
peer's is its median step, with all its data in memory and no checkpoint. `pmem` is emulated: it
runs libpmem2's cache-line flushes on `/dev/shm`. A stall is the slowest step less the median one.
Disk use is its peak over the second half of a run, relative to what the live table and
the kept versions need.

A store's first steps only grow its log, and every page of that is new to the machine. They are
reported by themselves; the targets are for the steps that follow, with compaction under way.

For cold reads the log is dropped from the page cache. The peer is the device itself: random reads
of the same size from the same files, announced to the kernel in batches, from the better of one
thread and one a core.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from statistics import fmean, median
from time import perf_counter

import numpy as np

from bench import machine, workloads
from bench.cell import Cell
from bench.ours import Ours
from bench.peers import device
from bench.race import peer_table, step_ids, store_path, versus
from bench.replay import require
from bench.run import Part, Run

DIM, CACHE_SHARE = 64, 0.1
# Retail leaves least garbage a step. It goes last, when compaction is already under way.
GROWING_STEPS = 200
STEPS = {"uniform": 150, "zipf": 150, "retail": 600}


def _peer_steps(run: Run, name: str) -> dict[str, float]:
    steps = {"retail": 30} if name == "tf-index" else {"retail": 8, "zipf": 4, "uniform": 3}
    # A peer's files go at once, or the kernel would write them out while we are timed.
    with tempfile.TemporaryDirectory(dir=run.folder) as folder:
        files = {} if name == "tf-index" else {"path": folder}
        with peer_table(name, rows=run.rows, dim=DIM, **files) as table:
            time = partial(table.call, "time", ids=step_ids(run))
            return {each: 1e3 * median(time(pattern=each, steps=steps[each])) for each in steps}


def sustained(run: Run, backend: str) -> Iterator[Cell]:
    """Endless updates on one backend. The peers are timed once for all backends."""
    peers = {
        name: run.once(f"tiers-{name}", partial(_peer_steps, run, name))
        for name in ("LMDB", "RocksDB", "tf-index")
    }
    options = {"backend": backend, "checkpoint_seconds": 1}
    with (
        store_path(run, backend) as path,
        Ours(run.rows, DIM, path=path, options=options, cache_share=CACHE_SHARE) as ours,
    ):
        ours.store.checkpoint().wait()
        yield from _sustain(run, ours, "uniform", peers, growing=True)
        for pattern in STEPS:
            yield from _sustain(run, ours, pattern, peers)
        ours.restart(step_ids(run))


def _sustain(
    run: Run, ours: Ours, pattern: str, peers: dict[str, dict[str, float]], growing: bool = False
) -> Iterator[Cell]:
    count = run.size(GROWING_STEPS if growing else STEPS[pattern], 5)
    plan = ours.plan(pattern, count, step_ids(run), seed=int(growing))
    before, read = ours.store.stats(), machine.bytes_read()

    def disk_use() -> float:
        return machine.disk_bytes(ours.path) / ours.store.stats().needed_bytes

    with machine.sampling(disk_use, 0.2) as uses:
        steps = [seconds * 1e3 for seconds in ours.execute(plan)]
    after, read = ours.store.stats(), machine.bytes_read() - read
    ours.check()
    name = f"{after.backend}{' (emulated)' * after.emulated}, {pattern}"
    name += " while the log grows" * growing
    written = (after.written_bytes - before.written_bytes) / 1e9
    compacted = (after.compacted_bytes - before.compacted_bytes) / 1e9
    note = (
        f"{len(steps)} steps wrote {written:.1f} GB ({compacted:.1f} in compaction) "
        f"and read {read / 1e9:.1f} GB from the device"
    )
    stores = {peer: peers[peer][pattern] for peer in ("LMDB", "RocksDB")}
    target = None if growing else 6 if pattern == "retail" else 5
    yield versus(name, fmean(steps), stores, target, note)
    if pattern == "retail":
        yield versus(name, fmean(steps), {"tf-index": peers["tf-index"][pattern]}, 1.5)
    waited = after.checkpoint_blocked_seconds - before.checkpoint_blocked_seconds
    note = f"median step {median(steps):.3g} ms; starting checkpoints took {waited:.2f} s in all"
    yield Cell(f"{name}: worst stall", max(steps) - median(steps), "ms", target=50, note=note)
    yield Cell(f"{name}: disk use", max(uses[len(uses) // 2 :]), "x needed", target=2)


def cold_reads(run: Run) -> Iterator[Cell]:
    """Misses that reach the device."""
    count, rates, device_rates = run.size(40_000, 500), [], []
    with Ours(run.rows, DIM, path=run.folder / "store", cache_share=CACHE_SHARE) as ours:
        size = ours.spec.record_dtype.itemsize
        for seed in range(3):
            ours.store.close()
            device_rates.append(device.random_read_rate(ours.path, size, count))
            ours.open()
            numbers = np.random.default_rng(seed).choice(run.rows, count, replace=False)
            ids, table = workloads.ids_of(numbers), ours.opened[0]
            device.drop_from_page_cache(ours.path)
            read, started = machine.bytes_read(), perf_counter()
            rows = table.pull(ids)
            rates.append(count / (perf_counter() - started))
            read = machine.bytes_read() - read
            expected = workloads.initial_rows(DIM)[numbers % workloads.STEP_IDS]
            require(np.array_equal(rows, expected), "cold rows are read as they were written")
            require(run.quick or read >= count * size, "the misses reached the device")
    yield Cell(
        "cold reads, mmap",
        median(rates),
        "rows/s",
        peer="the device",
        theirs=median(device_rates),
        target=0.7,
        higher_is_better=True,
        note=f"{read / count:,.0f} bytes read a miss",
    )


PARTS: dict[str, Part] = {
    **{backend: partial(sustained, backend=backend) for backend in ("mmap", "pmem", "lmdb")},
    "cold-reads": cold_reads,
}
