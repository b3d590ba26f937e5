"""The abstract shard, and calls to many at once."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from embervault.ps.errors import ClusterError, RolledBackError, UnreachableError
from embervault.ps.wire import Message, checked
from embervault.storage._settings import check_integer, check_number

TIMEOUT_SECONDS = 120.0
_QUIET_SECONDS = 5.0
_log = logging.getLogger("embervault.ps")

Handler = Callable[[Message], Message]
"""The far end of a link. What it raises reaches the caller."""


class Link(Protocol):
    """A way to one shard. A call raises `UnreachableError` if it is worth sending again."""

    label: str

    def call(self, request: Message, seconds: float) -> Message:
        """The reply, which may be an error reply."""

    def start(self, request: Message, seconds: float) -> Callable[[], Message]:
        """Send without waiting. The result is a function that waits for the reply."""
        return partial(self.call, request, seconds)

    def close(self) -> None:
        """Free what the link holds."""


@dataclass(frozen=True)
class Patience:
    """How long to wait for a silent server or worker, and how often to send a request again."""

    timeout: float = TIMEOUT_SECONDS
    retries: int | None = None

    def __post_init__(self) -> None:
        check_number("timeout", self.timeout, 0.001, 10**8)
        if self.retries is not None:
            check_integer("retries", self.retries)


class Shards:
    """The links of a cluster, by position."""

    def __init__(self, links: Sequence[Link], patience: Patience) -> None:
        self.links = links
        self.patience = patience

    def ask(self, requests: Mapping[int, Message]) -> dict[int, Message]:
        """Send to the shards at once, and return their replies or raise the first error."""
        return {position: checked(reply) for position, reply in self.exchange(requests).items()}

    def exchange(
        self, requests: Mapping[int, Message], patience: Patience | None = None
    ) -> dict[int, Message]:
        """Like `ask`, but returns error replies too, except that of a rollback."""
        waiting, replies, wait = dict(requests), {}, _Wait(patience or self.patience)
        while waiting:
            lost = None
            for position, receive in self._send(waiting, wait.deadline - time.monotonic()):
                try:
                    reply = receive()
                except UnreachableError as error:
                    lost = error
                    continue
                if reply.op == "pending":
                    wait.for_workers(reply.fields["missing"], reply.fields["silence"])
                    waiting[position] = Message("poll", reply.fields["ticket"])
                    continue
                if reply.op == "error" and reply.fields["kind"] == RolledBackError.__name__:
                    checked(reply)
                replies[position] = reply
                del waiting[position]
            if lost is not None:
                wait.for_server(lost)
            elif waiting:
                wait.start_over()
        return {position: replies[position] for position in requests}

    def close(self) -> None:
        """Close every link."""
        for link in self.links:
            link.close()

    def _send(
        self, requests: Mapping[int, Message], seconds: float
    ) -> list[tuple[int, Callable[[], Message]]]:
        # The first goes by a blocking call, which saves the hand-over between two threads.
        (first, request), *others = requests.items()
        started = [(i, self.links[i].start(other, seconds)) for i, other in others]
        return [(first, partial(self.links[first].call, request, seconds)), *started]


class _Wait:
    """Decides when one exchange gives up, and says once what holds it up."""

    def __init__(self, patience: Patience) -> None:
        self._patience = patience
        self._told = False
        self.start_over()

    def start_over(self) -> None:
        self.deadline = time.monotonic() + self._patience.timeout
        self._failures = 0

    def for_workers(self, ranks: Sequence[int], silence: float) -> None:
        why = f"no word from the workers of rank {', '.join(map(str, ranks))}"
        if ranks and silence > self._patience.timeout:
            raise ClusterError(f"{why} for {self._patience.timeout:g} s")
        self._tell(why, silence)

    def for_server(self, error: UnreachableError) -> None:
        pause, left = min(0.01 * (self._failures + 1), 0.2), self.deadline - time.monotonic()
        if self._failures == self._patience.retries or pause >= left:
            raise UnreachableError(f"{error} (attempts: {self._failures + 1})") from None
        self._tell(str(error), self._patience.timeout - left)
        self._failures += 1
        time.sleep(pause)

    def _tell(self, why: str, waited: float) -> None:
        if waited > _QUIET_SECONDS and not self._told:
            _log.warning("%s; waiting up to %g s", why, self._patience.timeout)
            self._told = True
