"""One worker's membership of a cluster: joining, numbered requests, and changes to all shards."""

import dataclasses
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

from embervault.ps.cuts import Cut, Holding, Stamp, common_cuts, identify, newest_cut
from embervault.ps.epochs import WORKERS_MAX, lost
from embervault.ps.errors import ClusterError, RolledBackError
from embervault.ps.links import Patience, Shards
from embervault.ps.partition import Partition, PartitionKind
from embervault.ps.wire import HEADER_BYTES_MAX, Message, check_call_size, checked
from embervault.storage import StorageError
from embervault.storage._settings import check_integer

Mode = Literal["sync", "async"]

_BRIEFLY = Patience(timeout=2, retries=0)


@dataclass(frozen=True)
class Role:
    """Who connects, and on what terms."""

    rank: int = 0
    world_size: int = 1
    mode: Mode = "sync"
    partition: PartitionKind | None = None
    readonly: bool = False
    allow_older: bool = False
    version: int | None = None  # what a reader of folders shows

    def __post_init__(self) -> None:
        world_size = check_integer("world_size", self.world_size, 1, WORKERS_MAX)
        object.__setattr__(self, "world_size", world_size)
        object.__setattr__(self, "rank", check_integer("rank", self.rank, 0, world_size - 1))
        if self.mode not in ("sync", "async"):
            raise ValueError(f"mode must be 'sync' or 'async', not {self.mode!r}")
        if self.partition is not None:
            Partition(self.partition, 1)


class Session:
    """Reads may come from any thread. All else takes `lock`, so one request is in flight."""

    def __init__(self, shards: Shards, role: Role) -> None:
        self.shards, self.role = shards, role
        self.lock = threading.RLock()
        self.closed = False
        self.lost: str | None = None  # why the epoch is over
        self.epoch = ""
        self.steps_ended = 0  # by a lone worker, whose next write tells the shards
        self.open_scans: set[str] = set()
        self.ended_scans: list[str] = []
        self._member: dict[str, Any] = {}  # the fields that tie a request to the epoch
        self._caller, self._sequence, self._process = secrets.token_hex(16), 0, os.getpid()

    @property
    def forked(self) -> bool:
        """Whether this is a copy in a child process."""
        return os.getpid() != self._process

    def join(self, then: Callable[[], None]) -> None:
        """Wait for all workers, put every shard at the newest cut, and then call `then`."""
        deadline = time.monotonic() + self.shards.patience.timeout
        with self.lock:
            while True:
                try:
                    self._join_once()
                    return then()
                except RolledBackError:
                    if time.monotonic() > deadline:
                        raise

    def holdings(self, *, settled: bool = False) -> list[Holding]:
        """What each shard holds; if `settled`, once no checkpoint is in flight."""
        return self._holdings(settled)[0]

    def read(self, requests: Mapping[int, Message]) -> dict[int, Message]:
        """Ask the shards at these positions something that changes nothing."""
        self.check_usable()
        try:
            return self.shards.ask({i: _with(r, self._member) for i, r in requests.items()})
        except RolledBackError as error:
            self.lost = str(error)
            raise

    def read_all(self, op: str, **fields: Any) -> list[Message]:
        """Ask every shard the same."""
        return list(self.read(dict(enumerate(self.to_all(op, **fields)))).values())

    def to_all(self, op: str, **fields: Any) -> list[Message]:
        """The same request for every shard, with the news of scans that have ended."""
        if ended := self.ended_scans[:]:
            fields["ended_scans"] = ended
            del self.ended_scans[: len(ended)]
        return [Message(op, fields)] * len(self.shards.links)

    def write(self, requests: Sequence[Message], *, check: bool = False) -> list[Message]:
        """Send one request to each shard. If it raises, nothing changed or the epoch is over.

        With `check`, the shards might disagree on whether it is valid, so they are asked first.
        """
        with self.lock:
            self.check_writable()
            for request in requests:
                check_call_size(sum(array.nbytes for array in request.arrays) + HEADER_BYTES_MAX)
            if self.steps_ended:
                requests = [_with(each, {"steps_ended": self.steps_ended}) for each in requests]
            if not check or len(requests) == 1:
                return self._write(requests)
            self._write([_with(request, {"check": True}) for request in requests], checking=True)
            owner = self.role.rank if requests[0].fields.get("alone") else None
            with self._risking():
                replies = self._send(self.to_all("commit", args={"of": owner}, alone=True))
                return [checked(reply) for reply in replies]

    def check_usable(self) -> None:
        """Raise unless the epoch goes on."""
        self.check_open()
        if self.lost is not None:
            raise RolledBackError(self.lost)

    def check_open(self) -> None:
        """Raise if closed or forked."""
        if self.closed:
            raise StorageError("the store is closed")
        if self.forked:
            raise StorageError("the store was opened before a fork: connect again in this process")

    def check_writable(self) -> None:
        """Raise unless this worker may change the store."""
        self.check_usable()
        if self.role.readonly:
            raise StorageError("the store is read-only")

    def abandon(self) -> None:
        """End the epoch, so that the other workers learn at once what a timeout would tell them."""
        reason = f"the worker of rank {self.role.rank} has given up"
        requests = self.to_all("interrupt", interrupted=self.epoch, reason=reason)
        with suppress(StorageError):
            self._send(requests, _BRIEFLY)

    def close(self) -> None:
        """End the scans, which would hold up compaction, and close the links."""
        self.ended_scans += self.open_scans
        try:
            if self.ended_scans:
                with suppress(StorageError):
                    self._send(self.to_all("holding", settled=False), _BRIEFLY)
        finally:
            self.closed = True
            self.shards.close()

    def _write(self, requests: Sequence[Message], *, checking: bool = False) -> list[Message]:
        with self._risking():
            self.steps_ended = 0
            replies = self._send(requests)
            errors = [reply for reply in replies if reply.op == "error"]
            for reply in errors:
                bad_argument = reply.fields["kind"] in ("TypeError", "ValueError")
                if not (bad_argument and (checking or len(errors) == len(replies))):
                    checked(reply)
        return [checked(reply) for reply in replies]

    @contextmanager
    def _risking(self) -> Iterator[None]:
        """A block that, if it fails, leaves the shards in a state that nobody knows."""
        try:
            yield
        except BaseException as error:
            known = isinstance(error, RolledBackError)
            self.lost = str(error if known else lost(f"a call failed half-way ({error!r})"))
            raise

    def _send(self, requests: Sequence[Message], patience: Patience | None = None) -> list[Message]:
        """Number the requests, which go to the first shards, and return all their replies."""
        patience = patience or self.shards.patience
        with self.lock:
            self.check_open()
            self._sequence += 1
            ticket = {
                "caller": self._caller,
                "sequence": self._sequence,
                "patience": patience.timeout / 4,
                **self._member,
            }
            numbered = {i: _with(request, ticket) for i, request in enumerate(requests)}
            return list(self.shards.exchange(numbered, patience).values())

    def _ask(self, requests: Sequence[Message]) -> list[Message]:
        return [checked(reply) for reply in self._send(requests)]

    def _holdings(self, settled: bool) -> tuple[list[Holding], list[str | None]]:
        replies = self._ask(self.to_all("holding", settled=settled))
        holdings = [
            Holding.from_json(link.label, reply.fields["holding"])
            for link, reply in zip(self.shards.links, replies, strict=True)
        ]
        return holdings, [reply.fields["epoch"] for reply in replies]

    def _join_once(self) -> None:
        role = self.role
        self.lost = str(lost("the workers have not all joined"))
        self.steps_ended = 0
        holdings, epochs = self._holdings(settled=False)
        # A wrong list is refused here, before it can disturb a cluster at work.
        self.stamps = identify(holdings, role.partition)
        self.partition = self.stamps[0].partition
        if not role.readonly:
            reason = f"the worker of rank {role.rank} has connected anew"
            self._ask([Message("interrupt", {"interrupted": e, "reason": reason}) for e in epochs])
            settings = {
                "world_size": role.world_size,
                "mode": role.mode,
                "partition": self.partition.kind,
                "cluster": self.stamps[0].cluster,
            }
            (reply,) = self._ask([Message("join", {"rank": role.rank, "settings": settings})])
            self.epoch = reply.fields["epoch"]
            self._member = {"epoch": self.epoch, "rank": role.rank}
            self._restore()
        self.lost = None

    def _restore(self) -> None:
        enter = self.to_all("enter", entered=self.epoch, world_size=self.role.world_size)
        # Shard 0 entered at the join. It is only asked whether that epoch still stands.
        self._ask([Message("meet", {"alone": True}), *enter[1:]])
        # After this nobody enters again, so a shard that restarts cannot slip back in.
        self._ask(self.to_all("meet"))
        holdings = self.holdings(settled=True)
        if identify(holdings, self.partition.kind) != self.stamps:
            raise ClusterError("a server was started on another folder while the workers joined")
        cuts = common_cuts(holdings)
        cut = newest_cut(holdings, allow_older=self.role.allow_older)
        places = zip(holdings, self.stamps, strict=True)
        self._ask([Message("restore", {"args": _plan(*place, cut, cuts)}) for place in places])


def _plan(holding: Holding, place: Stamp, cut: Cut | None, cuts: Sequence[Cut]) -> dict[str, Any]:
    """What takes one shard to the cut: the version to copy, and the names to put right."""
    number, epoch = (cut.version, cut.epoch) if cut else (0, "")
    agreed = {(kept.version, kept.epoch): kept.name for kept in cuts}
    held = holding.by_cut()
    names = [
        (version.version, agreed.get(key))
        for key, versions in held.items()
        for version in versions
        if version.name not in (None, agreed.get(key)) and (key in agreed or key[0] > number)
    ]
    return {
        "version": held[number, epoch][-1].version if cut else 0,
        "stamp": vars(dataclasses.replace(place, cut=number, epoch=epoch)),
        "names": names,
    }


def _with(request: Message, fields: Mapping[str, Any]) -> Message:
    return Message(request.op, {**request.fields, **fields}, request.arrays)
