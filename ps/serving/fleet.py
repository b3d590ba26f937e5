"""Places models on replica servers, and takes servers out of service.

The nodes remember what each model was asked to have, so a controller can be restarted at will.
"""

import logging
import threading
import time
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

from embervault.ps.errors import ClusterError
from embervault.ps.serving.directory import Directory, ModelNotFoundError, Node
from embervault.ps.serving.follower import published_base
from embervault.ps.serving.roots import ModelRoot
from embervault.ps.wire import Message, checked

_CALL_SECONDS = 30.0
_TEND_SECONDS = 0.5
_ABSENCE_SECONDS = 10.0  # how long a node may be silent before its shards go elsewhere

_log = logging.getLogger("embervault.serving")


class ConflictError(ClusterError):
    """The request does not fit the present models and nodes."""


class NodeNotFoundError(ClusterError):
    """There is no node of that id."""


class Plan(NamedTuple):
    """What a model should have. `path` is under the model root."""

    path: str
    shards: int
    replicas: int


class Fleet:
    """Keeps each model at its count of replicas, on the nodes that have a model root."""

    def __init__(self, directory: Directory, root: ModelRoot) -> None:
        self.directory, self._root = directory, root
        self._plans: dict[str, Plan] = {}
        self._deleted: set[str] = set()
        self._draining: dict[Node, bool] = {}  # whether it may take the last copy with it
        self._seen: dict[Node, tuple[float, list[dict[str, Any]]]] = {}
        self._lock = threading.RLock()
        self._closing = threading.Event()
        self._observe()
        self._thread = threading.Thread(target=self._run, name="embervault-fleet", daemon=True)
        self._thread.start()

    def create(self, url: str, shards: int, replicas: int) -> str:
        """Start loading the model that is published at `url`. Returns its id."""
        destination = self._root.destination(url)
        destination.look()
        model = published_base(destination).model
        with self._lock:
            self._observe()
            if model in self.models:
                raise ConflictError(f"model {model} is loaded already")
            if replicas > (count := len(self._usable())):
                raise ConflictError(
                    f"{replicas} replicas need as many nodes with a model root; {count} are up"
                )
            self._deleted.discard(model)
            self._plans[model] = Plan(self._root.relative(url), shards, replicas)
            self._fill(model)
        return model

    def delete(self, model: str) -> None:
        """Unload a model everywhere, also from nodes that come back later."""
        with self._lock:
            self._observe()
            self.describe(model)
            if model not in self._plans:
                raise ConflictError(f"model {model} is served by --follow: stop those servers")
            del self._plans[model]
            self._deleted.add(model)
            self._tend()

    def drain(self, address: str, force: bool) -> None:
        """Start moving a node's shards to the others. It stops once they are ready there."""
        with self._lock:
            self._observe()
            node = self._node(address)
            if not (node.status and node.status["managed"]):
                why = "has no --model-root: send it SIGTERM" if node.status else "is down"
                raise ConflictError(f"node {address} {why}")
            movable = any(other is not node for other in self._usable())
            for copy in node.copies:
                if not (force or (movable and copy["plan"]) or self._covered(node, copy)):
                    raise ConflictError(
                        f"node {address} has the last copy of shard {copy['shard']} of model "
                        f"{copy['model']}, and it cannot move: add a node, or pass force=true"
                    )
            self._draining[node] = force
            self._tend()

    @property
    def models(self) -> list[str]:
        """The ids of all models."""
        return sorted({*self._plans, *self.directory.models} - self._deleted)

    def describe(self, model: str) -> dict[str, Any]:
        """A model's state, and that of each of its copies."""
        if model not in self.models:
            raise ModelNotFoundError(f"model not found: {model}")
        copies = [{**copy, "node": node.address} for node, copy in self.directory.copies_of(model)]
        plan = self._plans.get(model)
        shards = plan.shards if plan else max((copy["shards"] for copy in copies), default=1)
        serving = [copy for copy in copies if copy["state"] in ("ready", "stale")]
        ready = Counter(copy["shard"] for copy in serving if copy["state"] == "ready")
        replicas = plan.replicas if plan else max(ready.values(), default=1)
        states = {copy["state"] for copy in copies}
        if all(ready[shard] >= replicas for shard in range(shards)):
            state = "ready"
        elif "loading" in states:
            state = "loading"
        else:
            state = "degraded" if len({copy["shard"] for copy in serving}) == shards else "failed"
        return {
            "id": model,
            "url": copies[0]["url"] if copies else plan and plan.path,
            "shards": shards,
            "replicas": replicas,
            "state": state,
            "version": min((copy["version"] for copy in serving), default=None),
            "tables": {n: spec["dim"] for c in copies for n, spec in c["tables"].items()},
            "copies": copies,
        }

    def describe_all(self) -> list[dict[str, Any]]:
        """The state of every model."""
        described = []
        for model in self.models:
            with suppress(ModelNotFoundError):  # It went meanwhile.
                described.append(self.describe(model))
        return described

    def describe_node(self, address: str) -> dict[str, Any]:
        """A node's state, and what it holds."""
        node = self._node(address)
        state = "down" if not node.status else "draining" if node in self._draining else "up"
        copies = [{**copy, "node": address} for copy in node.copies]
        error = node.failure and str(node.failure)
        return {"id": address, "state": state, "error": error, "copies": copies}

    def close(self) -> None:
        """Stop tending. The nodes go on serving."""
        self._closing.set()
        self._thread.join()

    def _node(self, address: str) -> Node:
        for node in self.directory.nodes:
            if node.address == address:
                return node
        raise NodeNotFoundError(f"node not found: {address}")

    def _usable(self) -> list[Node]:
        nodes = (node for node in self.directory.nodes if node not in self._draining)
        return [node for node in nodes if (status := node.status) and status["managed"]]

    def _observe(self) -> None:
        self.directory.refresh([node for node in self.directory.nodes if node.status])
        for node in self.directory.nodes:
            if node.status:
                self._seen[node] = time.monotonic(), node.copies
            for copy in node.copies:
                if copy["plan"] and copy["model"] not in self._deleted:
                    self._plans.setdefault(copy["model"], Plan(*copy["plan"]))

    def _run(self) -> None:
        while not self._closing.wait(_TEND_SECONDS):
            with self._lock:
                self._observe()
                self._tend()

    def _tend(self) -> None:
        for node in self.directory.nodes:
            for copy in node.copies:
                if copy["plan"] and Plan(*copy["plan"]) != self._plans.get(copy["model"]):
                    self._tell(node, "unload", model=copy["model"])
        for model in self._plans:
            self._fill(model)
        for node, force in list(self._draining.items()):
            if force or all(self._covered(node, copy) for copy in node.copies):
                self._tell(node, "stop")
                self.directory.lose(node, ClusterError("it was stopped"))
                self._seen.pop(node, None)
                del self._draining[node]

    def _fill(self, model: str) -> None:
        plan, now = self._plans[model], time.monotonic()
        for shard in range(plan.shards):
            holders = {
                node
                for node, (seen, copies) in self._seen.items()
                if node not in self._draining and now - seen < _ABSENCE_SECONDS
                if any((copy["model"], copy["shard"]) == (model, shard) for copy in copies)
            }
            free = [node for node in self._usable() if node not in holders]
            free.sort(key=lambda node: sum(1 / copy["shards"] for copy in node.copies))
            for node in free[: max(0, plan.replicas - len(holders))]:
                self._tell(node, "load", model=model, shard=shard, plan=plan)

    def _covered(self, leaving: Node, copy: dict[str, Any]) -> bool:
        """Whether the nodes that stay serve `copy`'s shard, and none is still loading it."""
        states = [
            other["state"]
            for node, other in self.directory.copies_of(copy["model"])
            if node is not leaving and node not in self._draining
            if (other["shard"], other["shards"]) == (copy["shard"], copy["shards"])
        ]
        as_good = {"ready", copy["state"]}
        return copy["state"] == "failed" or ("loading" not in states and bool(as_good & {*states}))

    def _tell(self, node: Node, op: str, **fields: Any) -> None:
        """Send an order. If it fails, the next round sends it again."""
        try:
            checked(node.link.call(Message(op, fields), _CALL_SECONDS))
        except (ClusterError, ValueError) as error:
            _log.warning("%s: %s: %s", node.address, op, error)
        self.directory.refresh([node])
        if node.status:
            self._seen[node] = time.monotonic(), node.copies
