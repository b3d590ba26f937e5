"""A store whose tables live on a cluster's shards. `StoreLike` documents the shared methods."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from types import MappingProxyType
from typing import Any

from numpy.typing import ArrayLike

from embervault.ps.checkpoints import ClusterCheckpoint
from embervault.ps.committing import Committer
from embervault.ps.session import Session
from embervault.ps.table import ClusterTable
from embervault.ps.worker import Worker
from embervault.storage import StorageError, StoreLike, TableSpec, Version, batches, commits
from embervault.storage._settings import check_integer, check_name
from embervault.storage.catalog import DAY_LIMITS
from embervault.storage.protocol import AttachmentProvider, Rows, StoreStats

# Figures that every shard has for the whole cluster, of which the largest stands for all.
_NOT_SUMMED = ("backend", "emulated", "checkpoints", "checkpoint_seconds")


class ClusterStore(StoreLike):
    """What `connect` returns. It joins the cluster through `session`, which it then owns."""

    def __init__(
        self,
        session: Session,
        *,
        hold_pushes: bool = False,
        checkpoint_seconds: float | None = 60,
        checkpoint_steps: int | None = None,
        autocommit: bool = True,
    ) -> None:
        self._session = session
        self.rank, self.world_size = session.role.rank, session.role.world_size
        self.readonly = session.role.readonly
        self._handles: dict[tuple[str, int, str], ClusterTable] = {}
        try:
            schedule = commits.Schedule(checkpoint_seconds, checkpoint_steps)
            self._worker = Worker(session, hold_pushes=hold_pushes)
            self._committer = Committer(self._worker, schedule, autocommit and not self.readonly)
            session.join(self._reload)
        except BaseException:
            session.close()
            raise
        self._cuts = self._committer.cuts
        self._committer.start_timer()
        commits.close_at_exit(self)

    def __repr__(self) -> str:
        return f"<ClusterStore on {', '.join(link.label for link in self._session.shards.links)}>"

    def recover(self) -> None:
        """Wait for all workers, and return every shard to the newest checkpoint.

        Tables stay valid. `step` and `attachments` then say where to go on from.
        """
        with self._session.lock:
            if self._committer.open_blocks:
                raise StorageError("recover() cannot fall inside an atomic block")
            self._session.join(self._reload)

    def _reload(self) -> None:
        self._worker.reset()
        self._committer.reset()

    @property
    def id(self) -> str:
        return self._session.stamps[0].cluster

    @property
    def closed(self) -> bool:
        """Whether `close()` was called, or the store belongs to a parent process."""
        return self._session.closed or self._session.forked

    @property
    def version(self) -> int:
        """The version that was last restored or started; 0 if there is none."""
        return self._cuts.version

    @property
    def mid_step(self) -> bool:
        """Whether this worker has pushed since the last `end_step()`."""
        return self._worker.mid_step

    @property
    def step(self) -> int:
        return self._worker.current().step

    def set_step(self, step: int) -> None:
        with self._session.lock:
            self._worker.change("set_step", step=check_integer("step", step))
            self._worker.step = int(step)

    @property
    def day(self) -> int:
        return self._worker.current().day

    def set_day(self, day: int) -> None:
        with self._session.lock:
            self._worker.change("set_day", day=check_integer("day", day, *DAY_LIMITS))
            self._worker.day = int(day)

    @property
    def tables(self) -> Mapping[str, ClusterTable]:
        self._session.check_open()
        return {
            name: self._handle(name, spec) for name, spec in self._worker.current().specs.items()
        }

    def _handle(self, name: str, spec: TableSpec) -> ClusterTable:
        key = name, spec.dim, spec.dtype
        if key not in self._handles:
            self._handles[key] = ClusterTable(self._worker, name, spec)
        return self._handles[key]

    @property
    def attachments(self) -> Mapping[str, bytes]:
        return MappingProxyType(self._committer.attachments())

    def open_table(self, name: str, spec: TableSpec) -> ClusterTable:
        with self._session.lock:
            table = self.tables.get(check_name("a table's name", name))
            if table is None:
                self._worker.change("open_table", table=name, spec=spec.to_json())
                self._worker.specs = {**self._worker.specs, name: spec}
                return self._handle(name, spec)
            table.spec.require_same(spec, name)
            if spec.optimizer and not self.readonly:
                table.set_optimizer(spec.optimizer)
            return table

    def drop(self, name: str) -> None:
        with self._session.lock:
            self._worker.change("drop", table=self.table(name).name)
            self._worker.describe()

    def pull_many(self, ids: Mapping[str, ArrayLike]) -> dict[str, Rows]:
        known = self._worker.specs
        specs = {name: known.get(name) or self.table(name).spec for name in ids}
        return self._worker.pull({k: (specs[k], batches.make_batch(specs[k], ids[k])) for k in ids})

    @contextmanager
    def atomic(self) -> Iterator[None]:
        worker, session = self._worker, self._session
        with session.lock, self._committer.paused():
            worker.change("begin")
            mid_step = worker.mid_step
            try:
                yield
                worker.pushes.before_change("end")
            except BaseException:
                # If undoing fails, every later call raises, and `recover()` undoes it.
                with suppress(StorageError):
                    session.write(session.to_all("end", args={"keep": False}))
                    worker.reset(mid_step=mid_step)
                raise
            session.write(session.to_all("end", args={"keep": True}))

    def end_step(self) -> None:
        with self._session.lock:
            if self._worker.end_step(due=self._committer.is_due(self._worker.step + 1)):
                self._committer.commit_if_whole()

    def checkpoint(
        self, name: str | None = None, attachments: Mapping[str, bytes | None] | None = None
    ) -> ClusterCheckpoint:
        with self._session.lock:
            return self._committer.checkpoint(name, attachments)

    def set_attachment_provider(self, provider: AttachmentProvider | None) -> None:
        if provider is not None and not callable(provider):
            raise TypeError("the attachment provider must be a function that returns a mapping")
        self._committer.provider = provider

    def versions(self) -> list[Version]:
        return [Version(cut.version, cut.step, cut.name, cut.time) for cut in self._cuts.kept()]

    def name_version(self, version: int | str, name: str) -> None:
        with self._session.lock:
            self._cuts.name(version, check_name("a version's name", name))

    def release(self, version: int | str) -> None:
        with self._session.lock:
            self._cuts.name(version, None)

    def revert(self, version: int | str) -> None:
        with self._session.lock:
            self._committer.check_idle("a revert")
            self._cuts.revert(version)
            self._reload()

    def compact(self) -> None:
        self._worker.change("compact")

    def stats(self) -> StoreStats:
        shards = [reply.fields for reply in self._worker.read_all("stats")]
        totals: dict[str, Any] = {
            name: (max if name in _NOT_SUMMED else sum)(shard[name] for shard in shards)
            for name in shards[0]
        }
        totals["checkpoint_blocked_seconds"] = self._committer.blocked_seconds
        return StoreStats(**totals)

    def close(self, *, failed: bool = False) -> None:
        """As `StoreLike.close`. It raises `RolledBackError` if what was pending is lost."""
        if self._session.forked:
            return
        with self._session.lock:
            if self._session.closed:
                return
            try:
                if not self.readonly:
                    self._committer.finish(repr(self), failed=failed)
            finally:
                commits.forget_at_exit(self)
                self._session.close()
