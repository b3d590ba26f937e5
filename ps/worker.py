"""What a connected store and its tables share: the session, held pushes and the list of tables."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Self

from embervault.ps import routing
from embervault.ps.pushes import Pushes
from embervault.ps.session import Session
from embervault.ps.wire import Message
from embervault.storage import TableSpec
from embervault.storage.batches import Batch, Summed
from embervault.storage.protocol import Rows


@lru_cache(maxsize=4096)
def _spec_from(text: str) -> TableSpec:
    return TableSpec.from_json(json.loads(text))


class Worker:
    """Keeps this worker's calls in order. It takes part in every change of what it caches."""

    def __init__(self, session: Session, *, hold_pushes: bool) -> None:
        self.session = session
        self.pushes = Pushes(session, hold_pushes)

    def reset(self, *, mid_step: bool = False) -> None:
        """The shards have gone back to an earlier state."""
        self.pushes.discard()
        self.mid_step = mid_step
        self.describe()

    def current(self) -> Self:
        """This, up to date. Only a reader's cache can be stale, as it takes part in nothing."""
        if self.session.role.readonly and self.session.role.version is None:
            self.describe()
        return self

    def describe(self) -> None:
        """Learn the step, the day and the tables."""
        fields = self.session.read({0: Message("describe")})[0].fields
        self.step: int = fields["step"]
        self.day: int = fields["day"]
        self.specs = {name: _spec_from(json.dumps(spec)) for name, spec in fields["tables"].items()}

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

    def end_step(self, *, due: bool) -> bool:
        """Count a step. Returns whether any worker finds a cut due."""
        self.session.check_writable()
        if self.session.role.world_size == 1 and not self.pushes.held:
            self.session.steps_ended += 1
            self.step, self.mid_step = self.step + 1, False
            return due
        fields = self.pushes.send("end_step", due=due).fields
        self.step, self.mid_step = fields["step"], False
        return bool(fields["due"])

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
