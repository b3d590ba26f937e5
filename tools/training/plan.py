"""A run's data and steps, and whether a store's saved run is the same one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from embervault.tools import console
from embervault.tools.tabular import column_key
from embervault.tools.training.columns import choose_columns, open_log
from embervault.tools.training.examples import Examples, Source, Survey, batches, survey
from embervault.tools.training.generated import Generated
from embervault.tools.training.job import GENERATED_EXAMPLES, Job, option_of
from embervault.tools.training.logs import Logs

_OPTIONS = ("dim", "batch_size", "learning_rate", "seed")
_PREDICTION_BATCH = 4096


@dataclass(frozen=True)
class Plan:
    """The examples of each step follow from its number alone, which is all that a resume needs."""

    job: Job
    source: Source
    survey: Survey
    titles: list[str]  # where lines above a table were skipped

    @classmethod
    def of(cls, job: Job) -> Self:
        """Read and check all the data."""
        sheets = [open_log(path, job.label) for path in job.files]
        source: Source = Generated(job.examples or GENERATED_EXAMPLES, job.seed)
        if sheets:
            columns = choose_columns(sheets[0], job.label, job.counts, job.categories, job.ignore)
            source = Logs(sheets, columns)
        titles = [f"{sheet.path}, line {line}" for sheet in sheets for line in sheet.skipped]
        with console.progress("Checking the data") as update:
            return cls(job, source, survey(source, update), titles)

    @property
    def epoch_steps(self) -> int:
        """Steps in one pass over the training examples."""
        return -(-self.survey.training // self.job.batch_size)

    @property
    def steps(self) -> int:
        """Steps in the whole run."""
        return self.job.epochs * self.epoch_steps

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides the result of a given number of steps."""
        columns = self.source.columns
        return {
            "examples": self.survey.examples,
            "counts": [column_key(name) for name in columns.counts],
            "categories": [column_key(name) for name in columns.categories],
            **{name: getattr(self.job, name) for name in _OPTIONS},
            "data": self.survey.digest,
        }

    def check_resumes(self, saved: Mapping[str, Any], steps_done: int) -> None:
        """Raise, with the reason, unless this run continues the one whose identity is `saved`."""
        own = self.identity
        if saved.keys() != own.keys():
            raise ValueError("the store was not made by `embervault train`: use a new one")
        changed = [name for name in own if saved[name] != own[name]]
        if reasons := [_change(name, saved[name], own[name]) for name in changed]:
            # Other changes, such as of the seed or the columns, also change the digest.
            reasons = reasons[:-1] if "data" in changed and len(changed) > 1 else reasons
            raise ValueError(
                f"the store holds a different run: {'; '.join(reasons)}. "
                "Repeat that run's data and options, or use a new store"
            )
        if steps_done > self.steps:
            least = -(-steps_done // self.epoch_steps)
            raise ValueError(f"the store is at step {steps_done}: pass --epochs {least} or more")

    def training_batches(self, steps_done: int) -> Iterator[Examples]:
        """The batches of the remaining steps."""
        epochs_done, step = divmod(steps_done, self.epoch_steps)
        size = self.job.batch_size
        for _ in range(epochs_done, self.job.epochs):
            yield from batches(self.source, step * size, self.survey.training, size)
            step = 0

    def held_out_batches(self) -> Iterator[Examples]:
        """The last tenth of the examples."""
        return batches(self.source, self.survey.training, self.survey.examples, _PREDICTION_BATCH)


def _change(name: str, old: Any, new: Any) -> str:
    if name == "data":
        return "its data had other values, or another order"
    if name == "examples":
        return f"its data had {old:,} examples, not {new:,}"
    if name in _OPTIONS:
        return f"{option_of(name)} was {old}, not {new}"
    gone, added = sorted({*old} - {*new}), sorted({*new} - {*old})
    parts = [f"included {', '.join(gone)}"] * bool(gone)
    parts += [f"did not include {', '.join(added)}"] * bool(added)
    return f"its {name} {' and '.join(parts)}"
