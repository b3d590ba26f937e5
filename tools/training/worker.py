"""One worker's run: open the store, resume, train, and score the held-out examples."""

import json
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from embervault.storage import Store, StoreLike
from embervault.tfbridge.cluster import Task, all_agree
from embervault.tfbridge.deepfm import TABLE, Shape, Trainer
from embervault.tfbridge.recovery import saved_state
from embervault.tools import console
from embervault.tools.training.examples import read_ahead
from embervault.tools.training.job import Job, shard_folder
from embervault.tools.training.plan import Plan
from embervault.tools.training.report import Result
from embervault.tools.training.scores import Scores

_EXAMPLES_AHEAD = 2**15


def work(plan: Plan, task: Task) -> Result:
    """Train to the end of the plan. With several workers, all get the same result."""
    job, columns = plan.job, plan.source.columns
    strategy = task.join()
    if not all_agree(strategy, json.dumps([plan.identity, plan.steps])):
        raise ValueError("the workers were given different data or options")
    with _open_store(job, task, strategy) as store:
        state = saved_state(store)
        if state or store.tables.keys() - {TABLE} or any(map(len, store.tables.values())):
            plan.check_resumes(state.get("metadata", {}), state.get("steps", 0))
        shape = Shape(
            len(columns.categories), len(columns.counts), job.dim, job.learning_rate, job.seed
        )
        trainer = Trainer(store, shape, strategy, plan.identity)
        resumed_from = trainer.recovery.steps
        if resumed_from and task.rank == 0:
            console.note(f"Resuming from step {resumed_from:,} of {plan.steps:,}.")
        speed = _train(plan, trainer, alone=task.world_size == 1)
        stats = store.stats()  # before scoring, so that the hit rate is the training's
        scores = _score(plan, trainer)
    return Result(
        auc=scores.auc,
        logloss=scores.logloss,
        step=trainer.recovery.steps,
        resumed_from_step=resumed_from,
        rows=stats.rows,
        examples_per_second=speed,
        cache_hit_rate=stats.hit_rate,
        checkpoints=stats.checkpoints,
        checkpoint_seconds=stats.checkpoint_seconds,
        checkpoint_blocked_seconds=stats.checkpoint_blocked_seconds,
        disk_bytes=stats.disk_bytes,
    )


def _open_store(job: Job, task: Task, strategy: Any) -> StoreLike:
    if servers := job.servers or task.servers:
        from embervault.ps.client import connect

        if task.rank == 0:
            console.note(f"Waiting up to {job.timeout:g} s for the servers.")
        place: dict[str, Any] = {"rank": task.rank, "world_size": task.world_size}
        return connect(
            servers, partition=None, hold_pushes=True, timeout=job.timeout, **place, **job.cadence
        )
    if task.world_size == 1:
        return Store(job.folder, **job.store_options, **job.cadence)
    from embervault.tfbridge.collectives import open_sharded

    folder = shard_folder(job.folder, task.rank, task.world_size)
    return open_sharded(
        folder, strategy, partition=None, timeout=job.timeout, **job.store_options, **job.cadence
    )


@contextmanager
def _stop_requests(wanted: bool) -> Iterator[list[int]]:
    """Collects the first SIGINT or SIGTERM, so that the step can finish. A second one acts."""
    numbers = (signal.SIGINT, signal.SIGTERM)
    wanted = wanted and threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in numbers if wanted}
    received: list[int] = []

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def request(number: int, _: object) -> None:
        received.append(number)
        restore()

    for number in before:
        signal.signal(number, request)
    try:
        yield received
    finally:
        restore()


def _train(plan: Plan, trainer: Trainer, *, alone: bool) -> float | None:
    """Take the remaining steps. Returns examples a second, without the step that compiles."""
    recovery = trainer.recovery
    if recovery.steps == plan.steps:
        return None
    depth = 2 + _EXAMPLES_AHEAD // plan.job.batch_size
    examples, started, shown, loss = 0, 0.0, 0.0, 0.0
    with (
        # Several workers could not agree on a step to stop at; their last checkpoint stands.
        _stop_requests(alone) as signals,
        read_ahead(plan.training_batches(recovery.steps), depth) as batches,
        console.progress("Training", plan.steps) as update,
    ):
        for batch in batches:
            latest = trainer.train(*batch)
            now = time.perf_counter()
            examples += batch.size if started else 0
            started, loss = started or now, 0.95 * loss + 0.05 * latest if loss > 0 else latest
            if now > shown + 0.1:
                epoch = (recovery.steps - 1) // plan.epoch_steps + 1
                update(recovery.steps, status=f"epoch {epoch}/{plan.job.epochs}  loss {loss:.4f}")
                shown = now
            if signals:
                break
        recovery.close()
    if signals:
        console.note(f"Stopped and saved at step {recovery.steps:,}. Run again to resume.")
        raise SystemExit(128 + signals[0])
    return examples / (now - started) if examples else None


def _score(plan: Plan, trainer: Trainer) -> Scores:
    scores, done = Scores(), 0
    with (
        read_ahead(plan.held_out_batches(), 8) as batches,
        console.progress("Scoring", plan.survey.examples - plan.survey.training) as update,
    ):
        for batch in batches:
            scores.add(batch.labels, trainer.predict(batch.ids, batch.counts))
            update(done := done + batch.size)
    return scores
