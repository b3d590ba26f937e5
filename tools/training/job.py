"""What a run was asked to do. Each field is the command-line option of that name."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

GENERATED_EXAMPLES = 300_000


@dataclass(frozen=True)
class Job:
    """The options of `embervault train` that every process of a run gets."""

    files: Sequence[Path]
    store: Path | None
    label: str | None
    counts: Sequence[str]
    categories: Sequence[str]
    ignore: Sequence[str]
    examples: int | None
    dim: int
    batch_size: int
    epochs: int
    learning_rate: float
    seed: int
    cache: int | None
    backend: str | None
    checkpoint_steps: int | None
    checkpoint_seconds: float
    servers: str | None
    server_tasks: int
    timeout: float
    tls_cert: Path | None
    tls_key: Path | None
    json: bool

    def __post_init__(self) -> None:
        for name in "learning_rate", "checkpoint_seconds", "timeout":
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{option_of(name)} must be a number above 0")
        if self.files and self.examples is not None:
            raise ValueError("--examples sets how much data to generate, so it takes no FILE")
        for name in "label", "counts", "categories", "ignore":
            if getattr(self, name) and not self.files:
                raise ValueError(f"{option_of(name)} names columns of a FILE, and none was given")
        for name in "store", "cache", "backend", "server_tasks":
            if self.servers and getattr(self, name):
                raise ValueError(
                    f"{option_of(name)} does not go with --servers, which hold the rows"
                )

    @property
    def folder(self) -> Path:
        """`store`, for a process that needs one."""
        if self.store is None:
            raise ValueError("say where the rows go: --store DIR, or --servers HOST:PORT,...")
        return self.store

    @property
    def store_options(self) -> dict[str, Any]:
        """For an embedded store or shard."""
        return {"cache_bytes": self.cache, "backend": self.backend or "auto"}

    @property
    def cadence(self) -> dict[str, Any]:
        """When checkpoints are due, for any kind of store."""
        return {name: getattr(self, name) for name in ("checkpoint_steps", "checkpoint_seconds")}

    def arguments(self, *names: str) -> list[str]:
        """The command-line form of these fields; by default, of the whole job."""
        words = []
        for name in names or [field.name for field in dataclasses.fields(self)][1:]:
            value = getattr(self, name)
            if isinstance(value, bool):
                words += [option_of(name)] * value
            elif value is not None:
                values = value if isinstance(value, list | tuple) else [value]
                words += [f"{option_of(name)}={each}" for each in values]
        return words if names else [*words, "--", *map(str, self.files)]


def option_of(name: str) -> str:
    """How a field is spelled on the command line."""
    return "--" + name.replace("_", "-")


def shard_folder(folder: Path, position: int, shards: int) -> Path:
    """Where one shard lives. Refuses a folder that holds anything but shards."""
    if shards == 1:
        return folder
    for entry in folder.iterdir() if folder.exists() else ():
        if not entry.name.startswith(("shard-", ".", "lost+found")):
            raise ValueError(
                f"{folder} holds {entry.name}, so it is not a folder of shards: use another, or "
                "split the store there with `embervault reshard`"
            )
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"shard-{position}"
