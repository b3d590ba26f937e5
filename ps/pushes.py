"""A worker's summed gradients, on their way to the shards."""

from typing import Any

from numpy.typing import NDArray

from embervault.ps.routing import Route
from embervault.ps.session import Session
from embervault.ps.wire import Message
from embervault.storage import TableSpec
from embervault.storage.batches import Summed


class Pushes:
    """Sends each push at once, or holds a step's pushes to send them as one message a shard."""

    def __init__(self, session: Session, hold: bool) -> None:
        role = session.role
        self._session = session
        self._together = role.world_size > 1 and role.mode == "sync"
        self._hold = hold or self._together
        self.discard()

    @property
    def held(self) -> bool:
        """Whether any push waits to be sent."""
        return bool(self._headers)

    def discard(self) -> None:
        """Forget what is held."""
        self._headers: list[tuple[str, float | None, list[bool]]] = []
        self._arrays: list[list[NDArray[Any]]] = [[] for _ in self._session.shards.links]

    def add(self, name: str, spec: TableSpec, summed: Summed, learning_rate: float | None) -> None:
        """Push to a table. Every shard takes part, since every shard counts `t`."""
        if not self._together and any(name == held for held, _, _ in self._headers):
            self.send("push")
        route = Route(self._session.partition, spec, summed.ids)
        shares = [route.ids, *(route.scatter(part) for part in summed[1:] if part is not None)]
        for arrays, *share in zip(self._arrays, *shares, strict=True):
            arrays += share
        self._headers.append((name, learning_rate, [part is not None for part in summed]))
        if not self._hold:
            self.send("push")

    def before_read(self) -> None:
        """A worker reads its own pushes, except in a synchronous step, which has no order."""
        if self._headers and self._hold and not self._together:
            with self._session.lock:
                self.send_held("push")

    def send_held(self, call: str) -> None:
        """Send what is held, if anything is."""
        if self._headers:
            self.send(call)

    def before_change(self, call: str) -> None:
        """Send what is held. In a synchronous step another worker may hold some, so all meet."""
        if self._headers or self._together:
            self.send(call)

    def send(self, call: str, *, due: bool = False) -> Message:
        """Apply what is held, or nothing of it. The call `end_step` also counts a step."""
        fields = {
            "args": {"call": call},
            "pushes": self._headers,
            "due": due,
            "alone": not self._together,
        }
        requests = [Message("step", fields, arrays) for arrays in self._arrays]
        check = self._together or bool(self._headers)
        self.discard()
        return self._session.write(requests, check=check)[0]
