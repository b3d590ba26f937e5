"""What each replica server holds, as the servers themselves report it."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from embervault.ps.channel import GrpcLink
from embervault.ps.errors import ClusterError, UnreachableError
from embervault.ps.security import Security
from embervault.ps.wire import Message, checked

Addresses = str | Sequence[str | Sequence[str]]
"""`HOST:PORT` of every replica, in any order: a list, a list a shard, or joined by commas."""

_REFRESH_SECONDS = 1.0


class ModelNotFoundError(ClusterError):
    """No replica holds a model of that id."""


@dataclass(eq=False)
class Node:
    """A server. `status` is its last answer, or None while it gives none."""

    link: GrpcLink
    status: dict[str, Any] | None = None
    failure: Exception | None = None

    @property
    def address(self) -> str:
        """`HOST:PORT`, which is also the node's id."""
        return self.link.label

    @property
    def copies(self) -> list[dict[str, Any]]:
        """The status of each shard of a model that it holds."""
        status = self.status
        return status["copies"] if status else []


def _flat(addresses: Addresses) -> Iterator[str]:
    if isinstance(addresses, str):
        yield from (address for address in addresses.split(",") if address.strip())
    else:
        for inner in addresses:
            yield from _flat(inner)


class Directory:
    """Asks every node for its status, once a second and on demand."""

    def __init__(self, addresses: Addresses, security: Security, seconds: float) -> None:
        links = [GrpcLink(address, security) for address in dict.fromkeys(_flat(addresses))]
        if not links:
            raise ValueError("give the address of at least one replica")
        self.nodes = [Node(link) for link in links]
        self.changes = 0
        self._seconds = seconds
        self._closing = threading.Event()
        self.refresh()
        self._thread = threading.Thread(target=self._watch, name="embervault-nodes", daemon=True)
        self._thread.start()

    def refresh(self, nodes: Iterable[Node] | None = None) -> None:
        """Ask now."""
        request = Message("status")
        chosen = self.nodes if nodes is None else nodes
        for node, wait in [(node, node.link.start(request, self._seconds)) for node in chosen]:
            try:
                status = dict(checked(wait()).fields)
                if "copies" not in status:
                    raise ValueError("it gave no list of models")
            except ClusterError as error:
                self.lose(node, error)
            except (ValueError, TypeError):
                self.lose(node, ClusterError(f"{node.address} is not a replica server"))
            else:
                node.status, node.failure = status, None
                self.changes += 1

    def lose(self, node: Node, failure: Exception) -> None:
        """Leave a node out until it answers again."""
        node.status, node.failure = None, failure
        self.changes += 1

    def copies_of(self, model: str) -> list[tuple[Node, dict[str, Any]]]:
        """Each copy of a shard of `model`, and where it is."""
        return [(n, copy) for n in self.nodes for copy in n.copies if copy["model"] == model]

    @property
    def models(self) -> list[str]:
        """The ids of the models that any node holds."""
        return sorted({c["model"] for node in self.nodes for c in node.copies if c["model"]})

    @property
    def refusal(self) -> Exception | None:
        """Why no node can be used, if waiting will not help: a wrong token, say."""
        failures = [node.failure for node in self.nodes]
        lasting = all(f and not isinstance(f, UnreachableError) for f in failures)
        return failures[0] if lasting else None

    @property
    def troubles(self) -> str:
        """What is wrong with any node, as a tail for a message."""
        notes = [str(node.failure) for node in self.nodes if node.failure]
        notes += [f"{n.address}: {c['error']}" for n in self.nodes for c in n.copies if c["error"]]
        return "".join(f"; {note}" for note in notes)

    def _watch(self) -> None:
        while not self._closing.wait(_REFRESH_SECONDS):
            self.refresh()

    def close(self) -> None:
        """Stop asking, and close the connections."""
        self._closing.set()
        self._thread.join()
        for node in self.nodes:
            node.link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
