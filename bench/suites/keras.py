"""DeepFM under Keras

`model.fit` on 26 features, batches of 4096, an MLP of 256 and 128 units, Adagrad and 4M rows, in
one shared table or in 26. Figures are median steps, taken in turns. The peers are
tf-keras with its legacy Adagrad, and TFRA, on TensorFlow 2.16; and Keras 3 under XLA. EmberVault
runs on Keras 3, as does the limit: the same model with free lookups and updates. All get the same
tuned `malloc`, weights and batches, and the trained rows must agree. The goal is twice the speed
of each peer, or within 15% of the limit where that is nearer.

The cost of checkpoints compares the mean step of ten-second windows, with and without one
checkpoint of the previous window's changes and of the dense state. The small cache is compared
with one that holds every row.
"""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import mean, median
from typing import Any

import numpy as np

from bench.cell import Cell
from bench.environments import TF216, TUNED_MALLOC
from bench.replay import require
from bench.run import Part, Run
from bench.worker import Remote, Worker
from bench.workloads import EXAMPLES

_OURS, _PEERS = "bench.suites._keras:Ours", "bench.peers.keras_deepfm"
_PATTERNS = ("retail", "uniform")
_NEAR_LIMIT = 1.15


def _current() -> Worker:
    return Worker(**TUNED_MALLOC)  # type: ignore[arg-type]


def _sizes(run: Run, dim: int, tables: int = 1) -> dict[str, Any]:
    return {"rows": run.rows, "dim": dim, "tables": tables, "examples": run.size(EXAMPLES, 64)}


def _create(worker: Worker, factory: str, **arguments: Any) -> Remote:
    """A model whose step is traced."""
    model = worker.create(factory, **arguments)
    model.call("time", pattern="retail", steps=2, seed=0)
    return model


def _in_turns(models: dict[str, Remote], pattern: str, steps: int, rounds: int) -> dict[str, float]:
    """Median milliseconds a step."""
    seconds: dict[str, list[float]] = defaultdict(list)
    for seed in range(1, rounds + 1):
        for name, model in models.items():
            seconds[name] += model.call("time", pattern=pattern, steps=steps, seed=seed)
    return {name: median(times) * 1e3 for name, times in seconds.items()}


def _require_same_rows(ours: Remote, other: Remote, tolerance: float) -> None:
    found, expected = (np.array(model.call("movement")) for model in (ours, other))
    scale = np.linalg.norm(expected)
    require(scale > 0 and np.linalg.norm(found - expected) <= tolerance * scale, "the rows agree")


def race(run: Run, dim: int, tables: int) -> Iterator[Cell]:
    """EmberVault, the peers and the limit."""
    sizes, case = _sizes(run, dim, tables), f"dim {dim}, {tables} table{'s' * (tables > 1)}"
    with _current() as current, Worker(TF216) as old, Worker(TF216) as other:
        with ThreadPoolExecutor() as pool:  # setting up takes far longer than the timed steps
            stock = pool.submit(_create, old, f"{_PEERS}:DeepFm", **sizes)
            tfra = pool.submit(_create, other, f"{_PEERS}:Tfra", **sizes)
            models = {
                "ours": _create(current, _OURS, path=run.folder / "store", **sizes),
                "limit": _create(current, f"{_PEERS}:Limit", **sizes),
                "tf-keras": stock.result(),
                "TFRA": tfra.result(),
            }
        times = {pattern: _in_turns(models, pattern, steps=8, rounds=2) for pattern in _PATTERNS}
        for peer in "tf-keras", "TFRA":
            _require_same_rows(models["ours"], models[peer], 0.02)
        if (dim, tables) == (16, 1):  # far slower than tf-keras, so once is enough
            keras_3 = {"Keras 3": _create(current, f"{_PEERS}:Keras3", **sizes)}
            for pattern in _PATTERNS:
                times[pattern] |= _in_turns(keras_3, pattern, steps=4, rounds=1)
    limit = min(times[pattern]["limit"] for pattern in _PATTERNS)  # it never reads the ids
    for pattern in _PATTERNS:
        yield from _cells(f"{pattern}, {case}", times[pattern] | {"limit": limit})


def _cells(case: str, times: dict[str, float]) -> Iterator[Cell]:
    ours, limit = times["ours"], times["limit"]
    stock, *slower = sorted({"tf-keras", "Keras 3"} & times.keys(), key=times.__getitem__)
    notes = {stock: "".join(f"{name}: {times[name]:.3g} ms" for name in slower), "TFRA": ""}
    out_of_reach = [peer for peer in notes if times[peer] / 2 < _NEAR_LIMIT * limit]
    for peer, note in notes.items():
        target = None if peer in out_of_reach else 2
        yield Cell(case, ours, "ms", peer=peer, theirs=times[peer], target=target, note=note)
    near = 1 / _NEAR_LIMIT if out_of_reach else None
    yield Cell(case, ours, "ms", peer="no embedding cost", theirs=limit, target=near)


def checkpoints(run: Run, dim: int, pattern: str, pairs: int) -> Iterator[Cell]:
    """The cost of a checkpoint every ten seconds."""
    window = {"pattern": pattern, "steps": run.size(300, 5), "seconds": run.size(10, 0.3)}
    with _current() as worker:
        options = {"path": run.folder / "store", "checkpoint_seconds": None}
        model = _create(worker, _OURS, **options, **_sizes(run, dim))
        plain, saving = [], []
        for _ in range(pairs):
            plain.append(model.call("window", checkpoint=False, **window))
            saving.append(model.call("window", checkpoint=True, **window))
    require(run.quick or all(w["written"] for w in saving), "each checkpoint ended in its window")
    ours, theirs = (mean(w["step"] for w in windows) * 1e3 for windows in (saving, plain))
    note = f"{mean(w['written'] for w in saving) / 2**20:,.0f} MiB a checkpoint"
    case = f"a checkpoint every 10 s, {pattern}, dim {dim}"
    yield Cell(case, ours, "ms", peer="no checkpoints", theirs=theirs, target=1 / 1.03, note=note)


def small_cache(run: Run, dim: int) -> Iterator[Cell]:
    """A tenth of the rows in the cache, with `prefetch_rows`."""
    with _current() as worker:
        create = partial(_create, worker, _OURS, **_sizes(run, dim))
        small, whole = (
            create(path=run.folder / "small", cached=0.1),
            create(path=run.folder / "all"),
        )
        for model in small, whole:  # until the popular rows are in the cache
            model.call("time", pattern="retail", steps=run.size(20, 2), seed=99)
        times = _in_turns({"small": small, "all": whole}, "retail", run.size(20, 4), rounds=3)
        _require_same_rows(small, whole, 0)
        note = f"hit rate {small.call('hit_rate'):.1%}"
    case = f"10% cache with prefetch, retail, dim {dim}"
    yield Cell(
        case,
        times["small"],
        "ms",
        peer="all cached",
        theirs=times["all"],
        target=1 / 1.1,
        note=note,
    )


PARTS: dict[str, Part] = {
    **{f"dim{d}-tables{t}": partial(race, dim=d, tables=t) for d in (16, 64) for t in (1, 26)},
    "checkpoints-retail": partial(checkpoints, dim=64, pattern="retail", pairs=2),
    "checkpoints-uniform": partial(checkpoints, dim=64, pattern="uniform", pairs=1),
    **{f"cache-dim{d}": partial(small_cache, dim=d) for d in (16, 64)},
}
