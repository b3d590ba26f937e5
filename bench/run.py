"""What the runner hands to a part of a suite."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from bench import suites
from bench.cell import Cell

T = TypeVar("T")


@dataclass(frozen=True)
class Run:
    """`folder` is empty, lies on the device under test, and is deleted when the part ends."""

    folder: Path
    quick: bool = False

    def size(self, full: T, quick: T) -> T:
        """Choose between a real size and one that only shows that the part works."""
        return quick if self.quick else full

    @property
    def rows(self) -> int:
        """Rows in the standard table."""
        return self.size(4_000_000, 20_000)

    def once(self, name: str, measure: Callable[[], T]) -> T:
        """The JSON result of `measure`, which the parts of one command share under `name`."""
        path = self.folder.with_name(f"{name}.json")
        if not path.exists():
            path.write_text(json.dumps(measure()))
        result: T = json.loads(path.read_text())
        return result


Part = Callable[[Run], Iterable[Cell]]


def cells_of(suite: str, part: str, folder: str, quick: bool) -> Iterator[dict[str, Any] | None]:
    """Run one part, for a caller in another process: each cell's fields, and then None."""
    yield from map(asdict, suites.load(suite).PARTS[part](Run(Path(folder), quick)))
    yield None
