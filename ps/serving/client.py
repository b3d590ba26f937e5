"""Lookups in a served model."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from embervault.ps import routing
from embervault.ps.errors import UnreachableError
from embervault.ps.partition import Partition
from embervault.ps.security import FilePath, Security
from embervault.ps.serving.directory import Addresses, Directory, ModelNotFoundError
from embervault.ps.serving.failover import Layout, Router, VersionGoneError
from embervault.ps.serving.rows import spec_of
from embervault.ps.wire import Message
from embervault.storage import batches
from embervault.storage._settings import check_number
from embervault.storage.protocol import Combiner, Rows
from embervault.storage.spec import TableSpec

_NO_TABLES: Mapping[str, Any] = {"tables": ()}

_Result = TypeVar("_Result")


class ServedVersion(NamedTuple):
    """A published version: its piece's number and id, and the training step that it is from."""

    number: int
    step: int
    id: str


class Answer(NamedTuple):
    """Rows by table, all from `version`."""

    rows: dict[str, Rows]
    version: ServedVersion


class _Attempt:
    """One try at one call. `version` is that of the replies."""

    version: ServedVersion

    def __init__(
        self, router: Router, layout: Layout, pin: ServedVersion | None, deadline: float
    ) -> None:
        self.layout, self.partition = layout, Partition("hash", len(layout.shards))
        self._router, self._pin, self._deadline = router, pin, deadline

    def ask(self, requests: Mapping[int, Message]) -> Mapping[int, Message]:
        """With no requests, it asks every shard for nothing, which still finds a version."""
        sent = requests or dict.fromkeys(range(self.partition.shards), Message("pull", _NO_TABLES))
        pin = self._pin
        try:
            replies = self._router.ask(self.layout, sent, pin.id if pin else None, self._deadline)
        except VersionGoneError as error:
            if pin and error.newest < pin.number:  # It is still to come, so waiting will help.
                raise UnreachableError(f"{error} yet") from None
            raise
        fields = next(iter(replies.values())).fields
        self.version = ServedVersion(fields["version"], fields["step"], fields["id"])
        for shard, request in requests.items():
            for name, rows in zip(request.fields["tables"], replies[shard].arrays, strict=True):
                spec = self.layout.specs[name]
                if rows.ndim == 2 and (rows.shape[1], rows.dtype) != (spec.dim, spec.compute_dtype):
                    raise UnreachableError(f"a new base is changing the shape of table {name!r}")
        return replies if requests else {}

    def spec(self, name: str) -> TableSpec:
        if name not in self.layout.specs:  # A new base may have just brought it.
            self._router.directory.refresh()
            self.layout = self.layout._replace(specs=self._router.layout().specs)
        return spec_of(self.layout.specs, name)


class ServedModel:
    """A model on its replicas. Each call is answered from one version. Threads may share it."""

    def __init__(self, router: Router, pinned: ServedVersion | None = None) -> None:
        self._router, self._pinned = router, pinned

    @property
    def id(self) -> str:
        """The model's id."""
        return self._router.model

    @property
    def tables(self) -> dict[str, "ServedTable"]:
        """The tables by name."""
        return {name: ServedTable(self, name) for name in self._call(lambda a: a.layout.specs)}

    @property
    def version(self) -> ServedVersion:
        """The version that a lookup would get now."""
        return self._pinned or self.lookup({}).version

    def table(self, name: str) -> "ServedTable":
        """One of the tables."""
        self._call(lambda attempt: attempt.spec(name))
        return ServedTable(self, name)

    def lookup(self, ids: Mapping[str, ArrayLike]) -> Answer:
        """The rows of several tables, and the version that they are from."""
        return self._pull({name: (table_ids,) for name, table_ids in ids.items()})

    def pull_many(self, ids: Mapping[str, ArrayLike]) -> dict[str, Rows]:
        """The rows alone, as a store gives them."""
        return self.lookup(ids).rows

    def snapshot(self) -> "ServedModel":
        """A view whose calls all get the present version, or else raise `VersionGoneError`."""
        return ServedModel(self._router, self.version)

    def _call(self, work: Callable[[_Attempt], _Result]) -> _Result:
        return self._router.patiently(
            lambda layout, deadline: work(_Attempt(self._router, layout, self._pinned, deadline))
        )

    def _pull(self, arguments: Mapping[str, tuple[Any, ...]]) -> Answer:
        """`arguments` are those of `make_batch`, by table."""

        def work(attempt: _Attempt) -> Answer:
            specs = {name: attempt.spec(name) for name in arguments}
            wanted = {n: (s, batches.make_batch(s, *arguments[n])) for n, s in specs.items()}
            rows = routing.pull_many(attempt.ask, attempt.partition, wanted)
            return Answer(rows, attempt.version)

        return self._call(work)

    def _contains(self, name: str, ids: ArrayLike) -> NDArray[np.bool_]:
        exact = batches.as_ids(ids)

        def work(attempt: _Attempt) -> NDArray[np.bool_]:
            route = routing.Route(attempt.partition, attempt.spec(name), exact.ravel())
            requests = [Message("contains", {"tables": [name]}, [own]) for own in route.ids]
            replies = attempt.ask(dict(enumerate(requests)))
            shares = [replies[shard].arrays[0] for shard in range(len(requests))]
            found, places = route.join(shares, np.arange(exact.size))
            return np.asarray(found[places]).reshape(exact.shape)

        return self._call(work)

    def close(self) -> None:
        """Close the connections, which snapshots share. A snapshot itself needs no closing."""
        if self._pinned is None:
            self._router.directory.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@dataclass(frozen=True)
class ServedTable:
    """The reading half of a store's table."""

    model: ServedModel
    name: str

    @property
    def spec(self) -> TableSpec:
        """The published table's width, row type and initializer."""
        return self.model._call(lambda attempt: attempt.spec(self.name))

    @property
    def dim(self) -> int:
        """Columns in a row."""
        return self.spec.dim

    def pull(self, ids: ArrayLike) -> Rows:
        """The rows of `ids`. An id without a row reads as it does in training."""
        return self.model._pull({self.name: (ids,)}).rows[self.name]

    def pull_pooled(
        self,
        ids: ArrayLike,
        offsets: ArrayLike,
        combiner: Combiner = "sum",
        *,
        weights: ArrayLike | None = None,
        padding_id: int | None = None,
    ) -> Rows:
        """One row for each bag `ids[offsets[i]:offsets[i + 1]]`."""
        arguments = ids, offsets, combiner, weights, padding_id
        return self.model._pull({self.name: arguments}).rows[self.name]

    def contains(self, ids: ArrayLike) -> NDArray[np.bool_]:
        """Which ids have a published row."""
        return self.model._contains(self.name, ids)


def connect_replicas(
    addresses: Addresses,
    model: str | None = None,
    *,
    timeout: float = 10.0,
    attempt_timeout: float = 1.0,
    token: str | None = None,
    ca: FilePath | None = None,
) -> ServedModel:
    """Connect to the replicas of all shards, which say themselves what they hold.

    `model` may be left out if they hold only one. A call, and this one too, waits `timeout`
    seconds for some replica of each shard, and gives up on a silent one after `attempt_timeout`.
    """
    timeout = check_number("timeout", timeout, 0.001, 10**8)
    attempt_timeout = min(timeout, check_number("attempt_timeout", attempt_timeout, 0.001, 10**8))
    directory = Directory(addresses, Security.load(token=token, ca=ca), attempt_timeout)
    try:
        model = _only_model(directory, timeout) if model is None else model
        served = ServedModel(Router(directory, model, timeout, attempt_timeout))
        served.lookup({})
    except BaseException:
        directory.close()
        raise
    return served


def _only_model(directory: Directory, timeout: float) -> str:
    deadline = time.monotonic() + timeout
    while not (models := directory.models):
        if refusal := directory.refusal:
            raise refusal
        if time.monotonic() > deadline:
            kind = (
                ModelNotFoundError if any(n.status for n in directory.nodes) else UnreachableError
            )
            raise kind(f"model not found: the replicas hold none{directory.troubles}")
        time.sleep(0.02)
        directory.refresh()
    if len(models) > 1:
        raise ValueError(f"the replicas hold several models; name one of {', '.join(models)}")
    return models[0]
