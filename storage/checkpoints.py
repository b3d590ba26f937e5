"""All the ways in which an embedded store comes to write a version."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

from embervault.ffi.stores import WINDOW_MAX, Engine
from embervault.storage import commits
from embervault.storage._settings import check_integer, check_name
from embervault.storage.attachments import check_attachments
from embervault.storage.catalog import Catalog
from embervault.storage.errors import StorageError
from embervault.storage.protocol import AttachmentProvider

if TYPE_CHECKING:
    from embervault.storage.store import Store

Changes = Mapping[str, bytes | None]


class Checkpoint:
    """A checkpoint on its way to the device. See `CheckpointLike`."""

    def __init__(self, engine: Engine, version: int) -> None:
        self._engine, self.version = engine, version

    def done(self) -> bool:
        """Whether it is durable."""
        return self._engine.is_durable(self.version)

    def wait(self) -> None:
        """Block until it is durable."""
        self._engine.is_durable(self.version, wait=True)

    def __repr__(self) -> str:
        return f"<Checkpoint of version {self.version}>"


class Checkpointer:
    """A part of `Store`, whose lock the caller holds."""

    def __init__(
        self, store: "Store", schedule: commits.Schedule, window: int, autocommit: bool
    ) -> None:
        self.provider: AttachmentProvider | None = None
        self.blocked_seconds = 0.0
        self.is_torn = False  # an interruption has left records and catalog in different states
        self._store, self._schedule, self._autocommit = store, schedule, autocommit
        self._window = min(check_integer("window", window), WINDOW_MAX)
        self._names_in_flight: dict[str, int] = {}
        self._pauses = 0
        self._timer_stopped = threading.Event()
        self._pushed_at_last_tick = False

    def start(self) -> None:
        """The store has restored its newest version."""
        self._note_committed(self._store._engine.state().writes)
        if self._autocommit and self._schedule.seconds:
            self._timer_stopped = commits.start_timer(self._schedule.seconds / 2, self._tick)

    def _note_committed(self, writes: int) -> None:
        self._committed = writes, self._store._catalog
        self._schedule.restart(self._store.step)

    def _is_pending(self) -> bool:
        return self._committed != (self._store._engine.state().writes, self._store._catalog)

    def is_due(self, step: int) -> bool:
        """Whether the end of `step` starts a checkpoint."""
        return self._autocommit and not self._pauses and self._schedule.is_due(step, self._has_room)

    def _has_room(self) -> bool:
        """Whether a checkpoint could start without making training wait for an earlier one."""
        state = self._store._engine.state()
        return state.version - state.version_durable < max(self._window, 1)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A block in which nothing is committed."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def _wait_until(self, in_flight: int) -> None:
        engine = self._store._engine
        engine.is_durable(max(engine.state().version - in_flight, 0), wait=True)

    def _check_idle(self, what: str) -> None:
        self._store._engine.check_writable()
        if self._pauses:
            raise StorageError(f"{what} cannot fall inside an atomic block")

    def _check_name_is_free(self, name: str, version: int = 0) -> None:
        durable = self._store._engine.head().versions
        newest = durable[-1].number if durable else 0
        self._names_in_flight = {k: v for k, v in self._names_in_flight.items() if v > newest}
        holders = {stored.name: stored.number for stored in durable} | self._names_in_flight
        if holders.get(name, version) != version:
            raise ValueError(f"version {holders[name]} is named {name!r}: release it first")

    def _commit(self, name: str | None, changes: Changes, *, between_steps: bool) -> Checkpoint:
        store, engine, began = self._store, self._store._engine, time.perf_counter()
        if self.is_torn:
            raise StorageError(f"going back was interrupted: revert again, or reopen {store.path}")
        self._wait_until(max(self._window - 1, 0))
        store._catalog = store._attachments.store(store._catalog, changes)
        writes = engine.state().writes
        catalog = store._catalog.encode(time.time())
        checkpoint = Checkpoint(
            engine, engine.checkpoint(name, catalog, between_steps=between_steps)
        )
        self._note_committed(writes)
        if name:
            self._names_in_flight[name] = checkpoint.version
        if not self._window:
            checkpoint.wait()
        self.blocked_seconds += time.perf_counter() - began
        return checkpoint

    def _provided(self) -> dict[str, bytes | None] | None:
        """The provider's attachments, or `None` in mid-step."""
        if self.provider is None:
            return {}
        began = time.perf_counter()
        provided = None if self._store.mid_step else self.provider()
        self.blocked_seconds += time.perf_counter() - began
        return None if provided is None else check_attachments(provided)

    def checkpoint(self, name: str | None, attachments: Changes | None) -> Checkpoint:
        """`Store.checkpoint`."""
        given = {} if attachments is None else check_attachments(attachments)
        if name is not None:
            self._check_name_is_free(check_name("a version's name", name))
        if self._pauses or self._store.readonly:
            self._check_idle("a checkpoint")
        if (provided := self._provided()) is None:
            raise StorageError(
                "a store with an attachment provider cannot commit in the middle of a step: "
                "call end_step() first"
            )
        changes = self._store._attachments.changes(provided | given)
        return self._commit(name, changes, between_steps=self.provider is not None)

    def commit_if_whole(self, *, only_changes: bool = False) -> bool:
        """Commit, unless the provider is in mid-step; say whether it is not."""
        if (provided := self._provided()) is None:
            return False
        changes = self._store._attachments.changes(provided)
        if changes or not only_changes or self._is_pending():
            self._commit(None, changes, between_steps=self.provider is not None)
        return True

    def _tick(self) -> None:
        """Commit for a program that is idle, or that has no steps. A provider's is left to
        `end_step`, as only the program's own thread knows when its state is whole."""
        store = self._store
        # A failure is the engine's to keep, and the program's next call reports it.
        with store._lock, contextlib.suppress(StorageError, MemoryError):
            if self._timer_stopped.is_set() or self.provider:
                return
            pushed = store.mid_step
            # Pushes that no `end_step` has followed for a whole tick are not a first step.
            has_no_steps = pushed and self._pushed_at_last_tick and store.step == 0
            self._pushed_at_last_tick = pushed
            if (has_no_steps or not pushed) and self.is_due(store.step) and self._is_pending():
                self._commit(None, {}, between_steps=not has_no_steps)

    def rename(self, version: int | str, name: str | None) -> None:
        """`Store.name_version`, or with `None`, `Store.release`."""
        self._store._engine.check_writable()
        self._wait_until(0)
        stored = self._store._stored(version)
        if name:
            self._check_name_is_free(name, stored.number)
        if name != stored.name:
            self._store._engine.name_version(stored.number, name)

    def revert(self, version: int | str, attachments: Changes | None) -> None:
        """`Store.revert`."""
        store = self._store
        given = {} if attachments is None else check_attachments(attachments)
        self._check_idle("a revert")
        self._wait_until(0)
        number = 0 if version == 0 else store._stored(version).number
        catalog = store._catalog_at(number) if number else Catalog()
        store._go_back(partial(store._engine.revert, number), catalog)
        self._commit(None, store._attachments.changes(given), between_steps=False).wait()

    def finish(self, *, failed: bool) -> None:
        """Commit what is pending, unless that is half a step, and wait until all is durable."""
        self._timer_stopped.set()
        store = self._store
        if store.readonly:
            return
        store._engine.advise(page_cache=True)  # whoever opens the store next reads these rows
        if self._autocommit:
            is_half = (
                self._pauses
                or self.is_torn
                or commits.is_half_a_step(
                    pushed=store.mid_step,
                    step=store.step,
                    has_provider=bool(self.provider),
                    failed=failed,
                )
            )
            if is_half or not self.commit_if_whole(only_changes=True):
                self._wait_until(0)
                commits.warn_uncommitted(store, store.version)
        self._wait_until(0)
