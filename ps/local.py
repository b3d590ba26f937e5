"""A cluster's shard folders as one store, in this process and without gRPC."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from embervault.ps import wire
from embervault.ps.folders import holding_of, in_order, open_shards
from embervault.ps.links import Handler, Link, Patience, Shards
from embervault.ps.partition import PartitionKind
from embervault.ps.reads import Reader
from embervault.ps.security import FilePath
from embervault.ps.session import Role, Session
from embervault.ps.shard import Shard
from embervault.ps.store import ClusterStore
from embervault.ps.wire import Message
from embervault.storage import Store
from embervault.storage.summary import is_store


@dataclass
class LocalLink(Link):
    """Calls a handler directly."""

    label: str
    handler: Handler
    on_close: Callable[[], None]

    def call(self, request: Message, seconds: float) -> Message:
        try:
            return self.handler(request)
        except Exception as error:
            return wire.error_reply(error)

    def close(self) -> None:
        self.on_close()


def open_cluster(
    folders: Sequence[FilePath],
    *,
    partition: PartitionKind | None = None,
    readonly: bool = False,
    version: int | str | None = None,
    **options: Any,
) -> ClusterStore:
    """Open shard folders as a store in which only `checkpoint()` commits. `options` go to `Store`.

    New or empty folders become a cluster. Reading works beside running servers; writing does not.
    """
    role = Role(partition=partition)
    if readonly:
        shards = open_shards(folders, version, **options)
        role = Role(readonly=True, version=shards.cut.version)
        links = [_reading(store) for store in shards.stores]
    elif version is not None:
        raise ValueError("version needs readonly=True; to go back to a version, use revert()")
    else:
        links = _writing(folders, options)
    return ClusterStore(Session(Shards(links, Patience()), role), autocommit=False)


def _reading(store: Store) -> Link:
    reader, holding = Reader(), holding_of(store.path).to_json()

    def answer(request: Message) -> Message:
        if request.op == "holding":
            return wire.ok(epoch=None, holding=holding)
        return reader.answer(store, request)

    return LocalLink(str(store.path), answer, store.close)


def _writing(folders: Sequence[FilePath], options: dict[str, Any]) -> list[Link]:
    if all(is_store(Path(folder)) for folder in folders):
        folders = [holding.label for holding in in_order([holding_of(f) for f in folders])]
    with ExitStack() as stack:
        shards = [stack.enter_context(Shard(folder, **options)) for folder in folders]
        stack.pop_all()
    return [LocalLink(str(f), shard, shard.close) for f, shard in zip(folders, shards, strict=True)]
