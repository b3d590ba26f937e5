"""Size of a 2-billion-row cluster: an estimate

The costs per row are measured on one server with 4M rows of dim 32 and Adagrad (256 bytes a row), a
tenth of them cached. The rest is **an estimate**: those costs times 250M rows, for each of the 8
servers of a model of 2 billion rows and 512 GB. It assumes that costs grow in proportion to the
rows. The log was in the page cache; a restart or a miss that reaches the device is slower.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from subprocess import Popen
from time import perf_counter

from bench import machine
from bench.cell import Cell
from bench.race import step_ids
from bench.replay import require
from bench.run import Part, Run
from bench.suites.cluster import STEPS, Connected
from embervault.ps.launch import address_of, start_server

DIM, ROW_BYTES, CACHE_SHARE = 32, 256, 0.1
SERVER_ROWS = 2_000_000_000 // 8


@contextmanager
def _server(run: Run) -> Iterator[Popen[str]]:
    cache = int(CACHE_SHARE * run.rows * ROW_BYTES)
    with start_server(run.folder / "shard", ["--cache", str(cache)]) as server:
        try:
            yield server
        finally:
            server.terminate()


def one_server(run: Run) -> Iterator[Cell]:
    """Measure, then multiply."""
    with _server(run) as server:
        started = perf_counter()
        addresses = [address_of(server)]
        empty_seconds = perf_counter() - started
        ours = Connected(run.rows, DIM, path=run.folder, addresses=addresses)
        with ours.store:
            ours.store.checkpoint().wait()
            disk = machine.disk_bytes(run.folder) / run.rows
            step = median(ours.time(pattern="retail", steps=3 * STEPS, ids=step_ids(run)))
            stats = ours.store.stats()
            index, cache = stats.index_bytes / run.rows, stats.cache_bytes / run.rows
            fixed = machine.memory("RssAnon", server.pid) - stats.index_bytes - stats.cache_bytes
    with _server(run) as server:
        started = perf_counter()
        ours.addresses = [address_of(server)]
        ours.open()
        with ours.store:
            ours.check()
            restart = max(perf_counter() - started - empty_seconds, 0) / run.rows
            require(len(ours.opened[0]) == run.rows, "every row is restored")
    yield Cell("measured: index a row", index, "bytes")
    yield Cell("measured: cache a row, a tenth of them cached", cache, "bytes")
    yield Cell("measured: the server's other memory", fixed / 1e6, "MB", note="taken as fixed")
    yield Cell("measured: disk a row, one version", disk, "bytes")
    yield Cell("measured: restart a row", restart * 1e9, "ns")
    yield Cell("measured: ids pulled and pushed, retail", step_ids(run) / step / 1e6, "M/s")
    yield Cell(
        "estimate: memory of each server", ((index + cache) * SERVER_ROWS + fixed) / 1e9, "GB"
    )
    note = "twice one version, which leaves room for compaction"
    yield Cell("estimate: disk of each server", 2 * disk * SERVER_ROWS / 1e9, "GB", note=note)
    yield Cell("estimate: restart of a server", empty_seconds + restart * SERVER_ROWS, "s")


PARTS: dict[str, Part] = {"one-server": one_server}
