"""How workers meet at a shard.

An epoch lasts from the moment that all workers have joined until any process is lost. Its token
is in every request, and a shard knows it only in memory. So a restarted shard refuses every
worker, and a restarted worker ends the epoch for all the others.
"""

import secrets
import time
from typing import Any

from embervault.ps.errors import ClusterError, RolledBackError
from embervault.ps.mailbox import Call
from embervault.ps.wire import Message, ok
from embervault.storage._settings import check_integer

WORKERS_MAX = 1024


class Epoch:
    """Gathers one call from each worker into a round."""

    def __init__(self, token: str, world_size: int) -> None:
        self.token = token
        self.world_size = check_integer("world_size", world_size, 1, WORKERS_MAX)
        self.heard = dict.fromkeys(range(world_size), time.monotonic())
        self._waiting: dict[int, Call] = {}

    def gather(self, call: Call) -> list[Call]:
        """The calls of the round that `call` completes, in rank order, or else none.

        A worker that has called `leave` is not waited for, until all have. A call marked
        `optional` is skipped if another worker asks for something else.
        """
        self._waiting[call.request.fields["rank"]] = call
        call.missing = lambda: {r: t for r, t in self.heard.items() if r not in self._waiting}
        if len(self._waiting) < self.world_size:
            return []
        calls = [call for _, call in sorted(self._waiting.items())]
        calls = [call for call in calls if call.request.op != "leave"] or calls
        optional = [call for call in calls if call.request.fields.get("optional")]
        if 0 < len(optional) < len(calls):
            for skipped in optional:
                del self._waiting[skipped.request.fields["rank"]]
                skipped.answer(ok(skipped=True))
            return []
        _check_agreement(calls)
        for member in calls:
            del self._waiting[member.request.fields["rank"]]
        return calls

    def waiting(self, op: str) -> list[Message]:
        """The requests of this kind that wait for other workers."""
        return [call.request for call in self._waiting.values() if call.request.op == op]

    def end(self, error: Exception) -> None:
        """Fail the calls that wait."""
        for call in self._waiting.values():
            call.answer(error)
        self._waiting.clear()


def _check_agreement(calls: list[Call]) -> None:
    def wish(call: Call) -> tuple[str, Any]:
        return call.request.op, call.request.fields.get("args")

    for call in calls[1:]:
        if wish(call) != wish(calls[0]):
            first, other = (f"rank {c.request.fields['rank']} {wish(c)}" for c in (calls[0], call))
            raise ClusterError(
                "all workers must make the calls that change the store, in one order, but "
                f"these met: {first[:500]} and {other[:500]}"
            )


class Rendezvous:
    """Where workers join, at shard 0."""

    def __init__(self) -> None:
        self._joined: dict[int, Call] = {}

    def join(self, call: Call) -> Epoch | None:
        """The new epoch, if `call` is from the last worker to join. All are then told its token."""
        settings = call.request.fields["settings"]
        world_size = check_integer("world_size", settings["world_size"], 1, WORKERS_MAX)
        rank = check_integer("rank", call.request.fields["rank"], 0, world_size - 1)
        # Those who wait may be long dead, so the newcomer is the one to stay.
        for other_rank, other in list(self._joined.items()):
            theirs = other.request.fields["settings"]
            if theirs != settings:
                error = ClusterError(f"the workers disagree: {theirs} and {settings}")
                self._joined.pop(other_rank).answer(error)
        if rank in self._joined:
            self._joined[rank].answer(ClusterError(f"another worker has joined as rank {rank}"))
        self._joined[rank] = call
        call.missing = lambda: {r: 0.0 for r in range(world_size) if r not in self._joined}
        if len(self._joined) < world_size:
            return None
        epoch = Epoch(secrets.token_hex(8), world_size)
        joined, self._joined = self._joined, {}
        for member in joined.values():
            member.answer(ok(epoch=epoch.token))
        return epoch


def lost(reason: str) -> RolledBackError:
    """The error for a call that outlived its epoch."""
    return RolledBackError(
        f"{reason}, so the cluster returns to its newest checkpoint: call recover(), and go on "
        "from the store's step"
    )
