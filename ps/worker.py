"""What a connected store and its tables share: the session, held pushes and the list of tables."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from embervault.ps import routing
from embervault.ps.pushes import Pushes
from embervault.ps.session import Session
from embervault.ps.wire import Message
from embervault.storage import StorageError, TableSpec
from embervault.storage.batches import Batch, Summed
from embervault.storage.protocol import Rows


@lru_cache(maxsize=4096)
def _spec_from(text: str) -> TableSpec:
    return TableSpec.from_json(json.loads(text))


class Worker:
    """Keeps this worker's calls in order. No other worker can change what it caches, unseen."""

    def __init__(self, session: Session, *, hold_pushes: bool) -> None:
        self.session = session
        self.pushes = Pushes(session, hold_pushes)
        self.mid_step = False
        self.describe()

    def describe(self) -> None:
        """Learn the step, the day and the tables."""
        fields = self.session.read({0: Message("describe")})[0].fields
        self.step: int = fields["step"]
        self.day: int = fields["day"]
        self.specs = {name: _spec_from(json.dumps(spec)) for name, spec in fields["tables"].items()}

    def spec_of(self, name: str) -> TableSpec:
        """The spec of a table that still exists."""
        self.session.check_open()
        if name not in self.specs:
            raise StorageError(f"table {name!r} was dropped")
        return self.specs[name]

    def pull(self, wanted: Mapping[str, tuple[TableSpec, Batch]]) -> dict[str, Rows]:
        """Pull from several tables at once."""
        self.pushes.before_read()
        return routing.pull_many(self.session.read, self.session.partition, wanted)

    def push(self, name: str, spec: TableSpec, summed: Summed, learning_rate: float | None) -> None:
        """Send a push, or hold it until the step ends."""
        with self.session.lock:
            self.session.check_writable()
            self.pushes.add(name, spec, summed, learning_rate)
            self.mid_step = True

    def read_all(self, op: str, **fields: Any) -> list[Message]:
        """Ask every shard the same."""
        self.pushes.before_read()
        return self.session.read_all(op, **fields)

    def write(self, requests: Sequence[Message], *, check: bool = False) -> list[Message]:
        """Make a change, after the pushes that came before it."""
        with self.session.lock:
            self.pushes.before_change(requests[0].op)
            return self.session.write(requests, check=check)

    def change(self, op: str, **args: Any) -> list[Message]:
        """Make the same change on every shard."""
        return self.write(self.session.to_all(op, args=args))
