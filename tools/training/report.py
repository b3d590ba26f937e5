"""What `embervault train` says before and after it trains."""

import dataclasses
from dataclasses import dataclass

from embervault.tools import console
from embervault.tools.training.plan import Plan


@dataclass(frozen=True)
class Result:
    """How a run ended. Speed, hit rate and checkpoint costs are of this process's steps only."""

    auc: float | None
    logloss: float
    step: int
    resumed_from_step: int
    rows: int
    examples_per_second: float | None
    cache_hit_rate: float
    checkpoints: int
    checkpoint_seconds: float
    checkpoint_blocked_seconds: float
    disk_bytes: int


def describe(plan: Plan) -> None:
    """Say what the data is, and which column was taken as what."""
    columns, found = plan.source.columns, plan.survey
    origin = (
        "Read" if plan.job.files else "No file was given, so this generates Criteo-shaped data:"
    )
    held_out = found.examples - found.training
    console.note(f"{origin} {found.examples:,} examples; the last {held_out:,} are held out.")
    for title in plan.titles:
        console.note(f"Skipped a title: {title}")
    console.note(f"Label: {columns.label}")
    for role in "counts", "categories", "ignored":
        if (names := getattr(columns, role)) or role == "counts":
            console.note(f"{role.title()} ({len(names)}): {', '.join(names) or 'none'}")


def show(plan: Plan, result: Result) -> None:
    """Print the result, as the job asks."""
    if plan.job.json:
        data = {"examples": plan.survey.examples, "generated": not plan.job.files}
        columns = dataclasses.asdict(plan.source.columns)
        console.print_json(dataclasses.asdict(result) | data | {"columns": columns})
        return
    auc, speed, count = result.auc, result.examples_per_second, result.checkpoints
    resumed = f" (resumed from {result.resumed_from_step:,})" if result.resumed_from_step else ""
    rows = [
        ("AUC", "undefined: the held-out labels are all alike" if auc is None else f"{auc:.4f}"),
        ("Log loss", f"{result.logloss:.4f}"),
        ("Steps", f"{result.step:,}{resumed}"),
        ("Rows", f"{result.rows:,} ({console.format_size(result.disk_bytes)} on disk)"),
    ]
    if result.step > result.resumed_from_step:
        each = 1000 * result.checkpoint_seconds / max(count, 1)
        blocked = 1000 * result.checkpoint_blocked_seconds
        rows += [
            ("Examples/s", "too few steps to tell" if speed is None else f"{speed:,.0f}"),
            ("Cache hit rate", f"{result.cache_hit_rate:.1%}"),
            ("Checkpoints", f"{count}, durable in {each:.0f} ms each; {blocked:.1f} ms of waiting"),
        ]
    console.note("")
    console.print_table(rows)
