"""All the ways in which a worker comes to start a cut."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from embervault.ps.checkpoints import ClusterCheckpoint, Cuts
from embervault.ps.cuts import STAMP
from embervault.ps.errors import RolledBackError
from embervault.ps.wire import Message, unpack_attachments
from embervault.ps.worker import Worker
from embervault.storage import StorageError, commits
from embervault.storage._settings import check_name
from embervault.storage.attachments import check_attachments
from embervault.storage.protocol import AttachmentProvider

Attachments = Mapping[str, bytes | None]


def _checked(attachments: Attachments) -> dict[str, bytes | None]:
    checked = check_attachments(attachments)
    if STAMP in checked:
        raise ValueError(f"the attachment name {STAMP!r} is reserved")
    return checked


class Committer:
    """A part of `ClusterStore`, whose session's lock the caller holds."""

    def __init__(self, worker: Worker, schedule: commits.Schedule, autocommit: bool) -> None:
        self._worker, self._session = worker, worker.session
        self._schedule, self._autocommit = schedule, autocommit
        self.cuts = Cuts(worker.session)
        self.provider: AttachmentProvider | None = None
        self.open_blocks = 0
        self.blocked_seconds = 0.0
        self._pushed_at_last_tick = False
        self._timer_stopped = threading.Event()

    def start_timer(self) -> None:
        """Only a lone worker has one: several can agree on a cut only at the end of a step."""
        if self._autocommit and self._schedule.seconds and self._session.role.world_size == 1:
            self._timer_stopped = commits.start_timer(self._schedule.seconds / 2, self._tick)

    def reset(self) -> None:
        """The shards are at a cut."""
        self.cuts.refresh()
        self._note_cut()

    def _note_cut(self) -> None:
        self._attachments: dict[str, bytes] | None = None
        self._schedule.restart(self.cuts.step)

    def attachments(self) -> dict[str, bytes]:
        """Those of the last cut, fetched at first use."""
        with self._session.lock:
            if self._attachments is None or self._session.role.readonly:
                found = unpack_attachments(self._session.read({0: Message("attachments")})[0])
                self._attachments = {name: data or b"" for name, data in found.items()}
            return self._attachments

    @contextmanager
    def paused(self) -> Iterator[None]:
        """An atomic block, in which nothing is committed."""
        self.open_blocks += 1
        try:
            yield
        finally:
            self.open_blocks -= 1

    def check_idle(self, what: str) -> None:
        """Refuse to commit inside an atomic block."""
        self._session.check_writable()
        if self.open_blocks:
            raise StorageError(f"{what} cannot fall inside an atomic block")

    def is_due(self, step: int) -> bool:
        """Whether the end of `step` starts a cut."""
        return self._autocommit and not self.open_blocks and self._schedule.is_due(step)

    def checkpoint(self, name: str | None, attachments: Attachments | None) -> ClusterCheckpoint:
        """`StoreLike.checkpoint`."""
        given = _checked({} if attachments is None else attachments)
        if name is not None:
            check_name("a version's name", name)
        self.check_idle("a checkpoint")
        if (provided := self._provided()) is None:
            raise StorageError(
                "a store with an attachment provider cannot commit in the middle of a step: "
                "call end_step() first"
            )
        self._worker.pushes.before_change("checkpoint")
        return self._start(name, provided | given)

    def commit_if_whole(self) -> None:
        """Start a cut that is due, unless any worker's provider is in mid-step."""
        if (provided := self._provided()) is not None:
            self._start(None, provided, optional=True)

    def finish(self, store: str, *, failed: bool) -> None:
        """Commit what is pending, unless that is half a step, and wait until all is durable."""
        self._timer_stopped.set()
        session = self._session
        try:
            if session.lost is None:
                self._commit_last(store, failed)
            elif not failed:
                raise RolledBackError(session.lost)
        finally:
            if not self.cuts.finished:
                session.abandon()

    def _commit_last(self, store: str, failed: bool) -> None:
        worker = self._worker
        if not self._autocommit:
            return self.cuts.wait()
        # A worker that fails alone cannot know that the others are between steps.
        failed_among_others = failed and self._session.role.world_size > 1
        is_half = commits.is_half_a_step(
            pushed=worker.mid_step,
            step=worker.step,
            has_provider=bool(self.provider),
            failed=failed,
        )
        provided = None if is_half or failed_among_others or self.open_blocks else self._provided()
        if provided is None:
            self.cuts.wait()
            return commits.warn_uncommitted(store, self.cuts.version)
        worker.pushes.send_held("close")
        return self.cuts.finish(provided)

    def _provided(self) -> dict[str, bytes | None] | None:
        """The provider's attachments, or `None` in mid-step."""
        if self.provider is None:
            return {}
        began = time.perf_counter()
        provided = None if self._worker.mid_step else self.provider()
        self.blocked_seconds += time.perf_counter() - began
        return None if provided is None else _checked(provided)

    def _start(
        self, name: str | None, attachments: Attachments, *, optional: bool = False
    ) -> ClusterCheckpoint:
        began, before = time.perf_counter(), self.cuts.version
        checkpoint = self.cuts.start(name, attachments, optional=optional)
        if self.cuts.version != before:
            self._note_cut()
        self.blocked_seconds += time.perf_counter() - began
        return checkpoint

    def _tick(self) -> None:
        """Commit for a program that is idle or has no steps, by the rules of an embedded store."""
        worker, session = self._worker, self._session
        # A failure ends the epoch, and the program's next call reports that.
        with session.lock, suppress(StorageError):
            if self._timer_stopped.is_set() or self.provider:
                return
            has_no_steps = worker.mid_step and self._pushed_at_last_tick and worker.step == 0
            self._pushed_at_last_tick = worker.mid_step
            whole = (has_no_steps or not worker.mid_step) and not worker.pushes.held
            if whole and self.is_due(worker.step) and worker.change("meet")[0].fields["changed"]:
                self._start(None, {})
