"""The abstract shard, and calls to many at once."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from embervault.ps.errors import ClusterError, UnreachableError
from embervault.ps.wire import Message, checked
from embervault.storage._settings import check_integer, check_number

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

    timeout: float = 300.0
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

    def ask_all(self, request: Message) -> list[Message]:
        """Send one request to every shard."""
        return list(self.ask(dict.fromkeys(range(len(self.links)), request)).values())

    def exchange(self, requests: Mapping[int, Message]) -> dict[int, Message]:
        """Like `ask`, but returns error replies too, except that of a rollback."""
        waiting, replies, failures = dict(requests), {}, 0
        deadline = time.monotonic() + self.patience.timeout
        while waiting:
            lost = None
            for position, wait in self._send(waiting, deadline - time.monotonic()):
                try:
                    reply = wait()
                except UnreachableError as error:
                    lost = error
                    continue
                if reply.op == "pending":
                    self._check_silence(reply)
                    waiting[position] = Message("poll", reply.fields["ticket"])
                    continue
                if reply.op == "error" and reply.fields["kind"] == "RolledBackError":
                    checked(reply)
                replies[position] = reply
                del waiting[position]
            if lost is not None:
                self._pause(lost, failures, deadline)
                failures += 1
            elif waiting:
                deadline, failures = time.monotonic() + self.patience.timeout, 0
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

    def _check_silence(self, reply: Message) -> None:
        if reply.fields["silence"] > self.patience.timeout:
            ranks = ", ".join(map(str, reply.fields["missing"]))
            raise ClusterError(
                f"no word from the workers of rank {ranks} for {self.patience.timeout:g} s"
            )

    def _pause(self, error: UnreachableError, failures: int, deadline: float) -> None:
        pause = min(0.01 * 2 ** min(failures, 10), 0.2)
        if failures == self.patience.retries or time.monotonic() + pause >= deadline:
            raise UnreachableError(f"{error} (attempts: {failures + 1})") from None
        time.sleep(pause)
