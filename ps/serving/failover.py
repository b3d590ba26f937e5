"""Sends one lookup to a replica of each shard, until all have answered from one version."""

import itertools
import json
import random
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

from embervault.ps.errors import ClusterError, UnreachableError
from embervault.ps.serving.directory import Directory, ModelNotFoundError, Node
from embervault.ps.wire import Message, checked
from embervault.storage.errors import CorruptionError
from embervault.storage.spec import TableSpec

_PAUSE_SECONDS = 0.02

_Result = TypeVar("_Result")


class VersionGoneError(ClusterError):
    """The replicas no longer hold the version of a snapshot."""

    newest = 0  # the version that the hindmost of them has


class Layout(NamedTuple):
    """For each shard, its replicas that are up to date, and then those that are stale."""

    shards: list[tuple[list[Node], list[Node]]]
    specs: dict[str, TableSpec]


class Router:
    """Finds a model's replicas, takes turns among them, and fails over."""

    def __init__(
        self, directory: Directory, model: str, timeout: float, attempt_timeout: float
    ) -> None:
        self.directory, self.model = directory, model
        self._timeout, self._attempt_timeout = timeout, attempt_timeout
        self._turns = itertools.count(random.randrange(2**16))
        self._layout: tuple[int, Layout | None] = -1, None
        self._specs: tuple[str, dict[str, TableSpec]] = "", {}

    def patiently(self, attempt: Callable[[Layout, float], _Result]) -> _Result:
        """The result of `attempt(layout, deadline)`, tried until the timeout."""
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                return attempt(self.layout(), deadline)
            except UnreachableError as error:
                if time.monotonic() + _PAUSE_SECONDS >= deadline:
                    raise self._diagnose(final=True) or error from None
            time.sleep(_PAUSE_SECONDS)
            self.directory.refresh()
            if lasting := self._diagnose(final=False):
                raise lasting

    def _diagnose(self, *, final: bool) -> Exception | None:
        nodes = self.directory.nodes
        unknown = [n for n in nodes if not n.status or not all(c["model"] for c in n.copies)]
        absent = any(n.status for n in nodes) and not self.directory.copies_of(self.model)
        if absent and (final or not unknown):
            others = (", ".join(self.directory.models) or "none") + self.directory.troubles
            return ModelNotFoundError(
                f"model not found: {self.model} (the replicas hold: {others})"
            )
        return self.directory.refusal

    def layout(self) -> Layout:
        """Where the model is, by the latest reports."""
        changes, layout = self._layout
        if changes != self.directory.changes or layout is None:
            changes = self.directory.changes
            layout = self._find_layout()
            self._layout = changes, layout
        return layout

    def _find_layout(self) -> Layout:
        copies = self.directory.copies_of(self.model)
        serving = [(node, copy) for node, copy in copies if copy["state"] in ("ready", "stale")]
        for count in sorted({copy["shards"] for _, copy in serving}):
            shards: list[tuple[list[Node], list[Node]]] = [([], []) for _ in range(count)]
            for node, copy in serving:
                if copy["shards"] == count:
                    shards[copy["shard"]][copy["state"] == "stale"].append(node)
            if all(ready or stale for ready, stale in shards):
                newest = max((copy for _, copy in serving), key=lambda copy: copy["published"])
                return Layout(shards, self._parse(newest["tables"]))
        held = ", ".join(f"{c['shard']}/{c['shards']} ({c['state']})" for _, c in copies) or "none"
        raise UnreachableError(
            f"some shard of model {self.model} has no replica that is ready; "
            f"shards found: {held}{self.directory.troubles}"
        )

    def _parse(self, tables: dict[str, Any]) -> dict[str, TableSpec]:
        if (text := json.dumps(tables)) != self._specs[0]:
            self._specs = text, {name: TableSpec.from_json(spec) for name, spec in tables.items()}
        return self._specs[1]

    def ask(
        self, layout: Layout, requests: Mapping[int, Message], version: str | None, deadline: float
    ) -> dict[int, Message]:
        """Each shard's reply, all from `version` or else from the newest that they share."""
        turn = next(self._turns)
        replies = self._round(layout, requests, version, turn, deadline)
        first, *others = (reply.fields for reply in replies.values())
        if all(other["id"] == first["id"] for other in others):
            return replies
        shared = (id_ for id_ in first["held"] if all(id_ in other["held"] for other in others))
        if (version := next(shared, None)) is None:
            numbers = sorted({fields["version"] for fields in (first, *others)})
            raise UnreachableError(f"the shards of {self.model} are at versions {numbers}")
        again = {s: requests[s] for s, reply in replies.items() if reply.fields["id"] != version}
        try:
            return replies | self._round(layout, again, version, turn, deadline)
        except VersionGoneError as error:
            raise UnreachableError(str(error)) from None

    def _round(
        self,
        layout: Layout,
        requests: Mapping[int, Message],
        version: str | None,
        turn: int,
        deadline: float,
    ) -> dict[int, Message]:
        waits: list[Callable[[], Message]] = []
        for shard, (op, fields, arrays) in requests.items():
            ready, stale = layout.shards[shard]
            at = turn % len(ready) if ready else 0
            nodes = ready[at:] + ready[:at] + stale
            address = {"model": self.model, "share": (shard, len(layout.shards))}
            request = Message(op, {**fields, **address, "version": version}, arrays)
            # The last goes by a blocking call, which saves the hand-over between two threads.
            last = len(waits) == len(requests) - 1
            sent = None if last else nodes[0].link.start(request, self._seconds(nodes, deadline))
            waits.append(partial(self._first_answer, nodes, request, sent, deadline))
        replies = [wait() for wait in reversed(waits)]
        return dict(zip(requests, reversed(replies), strict=True))

    def _seconds(self, nodes: list[Node], deadline: float) -> float:
        left = max(deadline - time.monotonic(), _PAUSE_SECONDS)
        return min(left, self._attempt_timeout) if len(nodes) > 1 else left

    def _first_answer(
        self,
        nodes: list[Node],
        request: Message,
        sent: Callable[[], Message] | None,
        deadline: float,
    ) -> Message:
        failures: list[ClusterError] = []
        for at, node in enumerate(nodes):
            try:
                seconds = self._seconds(nodes[at:], deadline)
                reply = sent() if sent and not at else node.link.call(request, seconds)
            except UnreachableError as error:
                self.directory.lose(node, error)
                failures.append(error)
                continue
            if reply.op == "gone":
                gone = VersionGoneError(f"{node.address} does not hold that version")
                gone.newest = reply.fields["newest"]
                failures.append(gone)
                continue
            try:
                return checked(reply)
            except (UnreachableError, CorruptionError) as error:
                failures.append(UnreachableError(f"{node.address}: {error}"))
        raise min(failures, key=lambda failure: getattr(failure, "newest", -1))
