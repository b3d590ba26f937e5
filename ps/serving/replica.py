"""A read-only server that follows published models."""

import fcntl
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from embervault.ps.errors import UnreachableError
from embervault.ps.security import FilePath
from embervault.ps.server import Server
from embervault.ps.serving.follower import Follower, Room
from embervault.ps.serving.roots import ModelRoot
from embervault.ps.serving.rows import Share
from embervault.ps.wire import Message, ok
from embervault.storage.errors import StorageError, StoreLockedError
from embervault.storage.pieces.destination import Destination
from embervault.storage.pieces.manifest import check_model_id


@contextmanager
def _own_scratch(folder: Path) -> Iterator[Path]:
    """An empty folder in `folder`, cleared of what a killed replica left there."""
    folder.mkdir(parents=True, exist_ok=True)
    scratch = folder / "replica-scratch"
    with (folder / "replica.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StoreLockedError(f"another replica is using {folder}") from None
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        yield scratch


class Replica:
    """Listens from its creation until `close()`, and is healthy once `follow` has caught up.

    It holds shard `shard[0]` of `shard[1]` of each model in `follow`. With a `model_root`, the
    control API may also have it load models from under there, and stop it. Each model's rows
    take up to `cache_bytes` of memory, and beyond that go to `scratch`. `listening` are the
    arguments of `Server`.
    """

    def __init__(
        self,
        follow: FilePath | Sequence[FilePath] = (),
        *,
        shard: tuple[int, int] = (0, 1),
        model_root: FilePath | None = None,
        scratch: FilePath | None = None,
        cache_bytes: int | None = None,
        **listening: Any,
    ) -> None:
        urls = follow if isinstance(follow, Sequence) and not isinstance(follow, str) else [follow]
        self._root = None if model_root is None else ModelRoot(str(model_root))
        self._lock = threading.Lock()
        self._plans: dict[Follower, list[Any]] = {}
        with ExitStack() as stack:
            folder = None if scratch is None else stack.enter_context(_own_scratch(Path(scratch)))
            self._room = Room(folder, cache_bytes)
            self._followers = self._first = tuple(
                Follower(Destination(url), Share(*shard), self._room, self._update_health)
                for url in urls
            )
            stack.callback(self._close_followers)
            self.server = stack.enter_context(Server(self._answer, healthy=not urls, **listening))
            self.server.metrics.watch(self._figures)
            for follower in self._followers:
                follower.start()
            self._resources = stack.pop_all()

    @property
    def address(self) -> str:
        """`HOST:PORT`."""
        return self.server.address

    @property
    def copies(self) -> list[dict[str, Any]]:
        """The state of each shard of a model that it holds."""
        return [{**f.status(), "plan": self._plans.get(f)} for f in self._followers]

    def _update_health(self) -> None:
        if all(follower.caught_up for follower in self._first):
            self.server.set_healthy(True)

    def _figures(self) -> dict[str, float]:
        followers, copies = self._followers, self.copies
        return {
            "models": len(copies),
            "models_stale": sum(copy["error"] is not None for copy in copies),
            "rows": sum(sum(copy["rows"].values()) for copy in copies),
            "oldest_published_seconds": min((c["published"] or 0 for c in copies), default=0),
            "switches_total": sum(follower.switches for follower in followers),
            "refused_pieces_total": sum(follower.refusals for follower in followers),
        }

    def _answer(self, request: Message) -> Message:
        if request.op in ("pull", "contains") and "model" in request.fields:
            return self._lookup(request)
        if request.op == "status":
            return ok(copies=self.copies, managed=self._root is not None)
        if request.op not in ("load", "unload", "stop"):
            raise StorageError(
                f"{self.address} is a read-only replica: use embervault.ps.serving.connect_replicas"
            )
        if self._root is None:
            raise ValueError(f"{self.address} takes no orders: it has no --model-root")
        with self._lock:
            if request.op == "load":
                self._load(self._root, **request.fields)
            elif request.op == "unload":
                self._unload(**request.fields)
            else:
                self.server.request_stop()
        return ok()

    def _lookup(self, request: Message) -> Message:
        """Raises `UnreachableError` for what another replica may be able to answer."""
        fields = request.fields
        model, share, version = fields["model"], tuple(fields["share"]), fields["version"]
        wanted = list(zip(fields["tables"], request.arrays, strict=True))
        for follower in self._followers:
            if follower.model == model and follower.share == share and follower.answers:
                generations = follower.generations
                for rows in generations:
                    if found := rows.lookup(request.op, wanted, version):
                        piece, arrays = found
                        # With these, a client finds the newest version that all shards have.
                        held = [p.id for g in generations if g.sharded for p in g.versions[::-1]]
                        facts = {"version": piece.number, "step": piece.step}
                        return ok(*arrays, id=piece.id, held=held, **facts)
                if version is not None:
                    return Message("gone", {"newest": follower.status()["version"] or 0})
        raise UnreachableError(f"it does not serve shard {share[0]} of {model} now")

    def _load(self, root: ModelRoot, model: str, shard: int, plan: list[Any]) -> None:
        path, shards, _ = plan
        share = Share(shard, shards)
        if all((f.model, f.share) != (model, share) for f in self._followers):
            destination, model = root.destination(path), check_model_id(model)
            follower = Follower(destination, share, self._room, self._update_health, model)
            self._plans[follower] = plan
            self._followers = (*self._followers, follower)
            follower.start()

    def _unload(self, model: str) -> None:
        leaving = [follower for follower in self._plans if follower.model == model]
        self._followers = tuple(f for f in self._followers if f not in leaving)
        for follower in leaving:
            del self._plans[follower]
            follower.close()

    def _close_followers(self) -> None:
        for follower in self._followers:
            follower.close()

    def close(self) -> None:
        """Finish the calls in progress, stop, and free the rows."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
