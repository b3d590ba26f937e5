"""The embedded store. `StoreLike` documents the methods that it shares."""

import contextlib
import dataclasses
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from embervault.ffi.arithmetic import usable_cores
from embervault.ffi.heads import StoredVersion
from embervault.ffi.stores import Engine
from embervault.storage import buffers, commits, folder
from embervault.storage._settings import check_integer, check_name
from embervault.storage.attachments import Attachments
from embervault.storage.catalog import DAY_LIMITS, Catalog, TableEntry
from embervault.storage.checkpoints import Checkpoint, Checkpointer
from embervault.storage.errors import StorageError
from embervault.storage.lifecycle import COUNTERS
from embervault.storage.machine import default_cache_bytes
from embervault.storage.prefetching import Prefetcher
from embervault.storage.protocol import (
    AttachmentProvider,
    Records,
    Rows,
    StoreLike,
    StoreStats,
    Version,
)
from embervault.storage.spec import TableSpec
from embervault.storage.summary import Summary, find_version, summary_of
from embervault.storage.table import Table

KEEP_MAX = 10_000


class Store(StoreLike):
    """Tables in a folder: created if it is empty, else restored from the newest checkpoint.

    Args:
        path: The folder.
        cache_bytes: The most DRAM that rows may take, shared by all tables and taken only as
            needed. By default, half of the memory that the process may use.
        backend: `pmem`, `mmap` or `lmdb`. `auto` is an existing store's own, and for a new one
            `pmem` on a DAX mount, else `mmap`.
        keep: How many of the newest versions stay. Named ones stay as well.
        window: How many checkpoints may be in flight before `checkpoint()` waits; 0 always waits.
        checkpoint_seconds: The time between checkpoints; `None` turns the timer off.
        checkpoint_steps: The number of steps between checkpoints.
        readonly: Open beside any writer, and change nothing on disk.
        version: The kept version that a read-only store shows, by number or name.
        threads: How many threads share a large call. By default, one for each usable core.
        autocommit: If false, only `checkpoint()` and `revert()` commit.
        salvage: Let a read-only store open despite damage, and skip what is damaged in scans.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        cache_bytes: int | None = None,
        backend: str = "auto",
        keep: int = 3,
        window: int = 2,
        checkpoint_seconds: float | None = 60,
        checkpoint_steps: int | None = None,
        readonly: bool = False,
        version: int | str | None = None,
        threads: int | None = None,
        autocommit: bool = True,
        salvage: bool = False,
    ) -> None:
        folder.check_backend(backend)
        if not readonly and (version is not None or salvage):
            raise ValueError("version and salvage need readonly=True; a writer can revert(version)")
        self.path, self.readonly = Path(path).absolute(), bool(readonly)
        self._cache_bytes = check_integer(
            "cache_bytes", default_cache_bytes() if cache_bytes is None else cache_bytes
        )
        options = {
            "cache_bytes": self._cache_bytes,
            "keep": check_integer("keep", keep, 1, KEEP_MAX),
            "threads": check_integer(
                "threads", usable_cores() if threads is None else threads, 1, 4096
            ),
            "readonly": self.readonly,
            "salvage": bool(salvage),
        }
        schedule = commits.Schedule(checkpoint_seconds, checkpoint_steps)
        self._checkpointer = Checkpointer(self, schedule, window, autocommit and not readonly)
        self._start_locks()
        self._tables: dict[str, Table] = {}
        # A table object that is still held comes back to life with its table.
        self._known = weakref.WeakValueDictionary[tuple[str, int, str], Table]()
        self._writer_lock = None if readonly else folder.WriterLock(self.path)
        self._closed = False
        with contextlib.ExitStack() as undo:
            if self._writer_lock:
                undo.callback(self._writer_lock.release)
                folder.create_if_empty(self.path, backend)
            head = folder.head_of(self.path, salvage=salvage)
            self._id = head.id
            if version is not None:
                options["version"] = find_version(head, version, self.path).number
            self.backend, device = folder.open_device(
                self.path, head.backend, backend, readonly=readonly
            )
            self._engine = Engine(self.path, self.backend, device, **options)
            undo.callback(self._engine.close)
            self._attachments = Attachments(self._engine, self.path)
            self._restore()
            self._checkpointer.start()
            undo.pop_all()
        commits.call_after_fork(self, Store._disown)
        if not readonly:
            commits.close_at_exit(self)

    def _start_locks(self) -> None:
        self._lock = threading.RLock()
        # A refresh rebinds tables, so a reader's pulls wait for it. A writer's wait for nothing.
        self._read_lock: AbstractContextManager[Any] = (
            self._lock if self.readonly else contextlib.nullcontext()
        )
        self._prefetcher = Prefetcher()

    def _disown(self) -> None:
        """In a forked child: the engine refuses every call, and closing must touch nothing."""
        self._start_locks()
        self._closed = True
        if self._writer_lock:
            self._writer_lock.forget()

    def _stored(self, version: int | str) -> StoredVersion:
        return find_version(self._engine.head(), version, self.path)

    def _catalog_at(self, version: int | str) -> Catalog:
        return Catalog.decode(self._stored(version).catalog, self.path)

    def _restore(self) -> None:
        number = self._engine.state().version
        self._show(self._catalog_at(number) if number else Catalog())

    def _show(self, catalog: Catalog) -> None:
        """Follow a catalog that the engine's records have been returned to."""
        self._set_tables(catalog.tables)
        self._attachments.show(catalog)
        self._catalog = catalog
        if not self.readonly:
            self._engine.set_clock(catalog.step, catalog.day)

    def _go_back(self, move_records: Callable[[], None], catalog: Catalog) -> None:
        """Return records and catalog to one earlier state, or else commit neither."""
        self._checkpointer.is_torn = True
        try:
            move_records()
        except (StorageError, ValueError, MemoryError):
            self._checkpointer.is_torn = False  # nothing moved, or the engine now refuses all
            raise
        self._show(catalog)
        self._checkpointer.is_torn = False

    def _set_tables(self, entries: Mapping[str, TableEntry]) -> None:
        tables = {}
        for name, entry in entries.items():
            key = name, entry.spec.dim, entry.spec.dtype
            if (table := self._known.get(key)) is None:
                table = self._known[key] = Table(self, name, entry)
            table._bind(entry)
            tables[name] = table
        for name, table in self._tables.items():
            if tables.get(name) is not table:
                table._bind(None)
        self._tables = tables

    def _set_entry(self, name: str, entry: TableEntry | None) -> None:
        entries = {k: v for k, v in {**self._catalog.tables, name: entry}.items() if v}
        self._set_tables(entries)
        self._catalog = dataclasses.replace(self._catalog, tables=entries)

    def _set_clock(self, step: int, day: int, *, ends_step: bool = False) -> None:
        # In this order, an interruption leaves the store in mid-step, which is never committed.
        before, self._catalog = (
            self._catalog,
            dataclasses.replace(self._catalog, step=step, day=day),
        )
        try:
            self._engine.set_clock(step, day, ends_step=ends_step)
        except StorageError:
            self._catalog = before
            raise

    def _scan(
        self, entry: TableEntry, version: int = 0, unless: int = 0, *, candidates: bool
    ) -> Iterator[Records]:
        if candidates and not entry.candidate_space:
            return iter(())
        space = entry.candidate_space if candidates else entry.space
        dtype = COUNTERS if candidates else entry.spec.record_dtype
        return (Records(*batch) for batch in self._engine.scan(space, dtype, version, unless))

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r})"

    @property
    def id(self) -> str:
        return self._id

    @property
    def closed(self) -> bool:
        """Whether `close()` was called, or the store belongs to a parent process."""
        return self._closed

    @property
    def version(self) -> int:
        """The version that was last restored or started; 0 if there is none."""
        return self._engine.state().version

    @property
    def mid_step(self) -> bool:
        """Whether there has been a push since the last `end_step()`."""
        return self._engine.state().pushed

    @property
    def checkpoint_due(self) -> bool:
        """Whether `end_step()` would start a checkpoint."""
        return self._checkpointer.is_due(self.step + 1)

    @property
    def step(self) -> int:
        return self._catalog.step

    def set_step(self, step: int) -> None:
        with self._lock:
            self._set_clock(check_integer("step", step), self.day)

    @property
    def day(self) -> int:
        return self._catalog.day

    def set_day(self, day: int) -> None:
        with self._lock:
            self._set_clock(self.step, check_integer("day", day, *DAY_LIMITS))

    @property
    def tables(self) -> Mapping[str, Table]:
        if self._closed:
            self._engine.state()  # says why
        return MappingProxyType(self._tables)  # a change replaces the dictionary

    @property
    def attachments(self) -> Mapping[str, bytes]:
        return self._attachments

    if TYPE_CHECKING:

        def table(self, name: str, dim: int | None = None, **options: Any) -> Table: ...

    def open_table(self, name: str, spec: TableSpec) -> Table:
        with self._lock:
            table = self.tables.get(check_name("a table's name", name))
            if table is not None:
                table.spec.require_same(spec, name)
                if spec.optimizer and not self.readonly:
                    table.set_optimizer(spec.optimizer)
                    table.contains([])  # builds the index now, not in the first step
                return table
            if self.readonly:
                raise StorageError(f"{self.path} is open read-only, and has no table {name!r}")
            space = self._engine.create_space()
            candidate_space = self._engine.create_space() if spec.has_admission else 0
            self._set_entry(name, TableEntry(spec, space, candidate_space))
            return self._tables[name]

    def drop(self, name: str) -> None:
        with self._lock:
            self.table(name).clear()
            self._set_entry(name, None)

    def locked(self) -> AbstractContextManager[Any]:
        """A block during which no other Python thread writes, commits or refreshes."""
        return self._lock

    def pull_many(self, ids: Mapping[str, ArrayLike]) -> dict[str, Rows]:
        with self._lock:
            return super().pull_many(ids)

    @contextlib.contextmanager
    def atomic(self) -> Iterator[None]:
        with self._lock, self._checkpointer.paused():
            catalog, depth = self._catalog, self._engine.state().savepoints
            try:
                self._engine.begin_savepoint()
                yield
                self._engine.end_savepoint(undo=False)
            except BaseException:
                # If undoing fails, the store refuses every later call, and says why.
                with contextlib.suppress(StorageError, MemoryError):
                    if self._engine.state().savepoints > depth:
                        self._go_back(partial(self._engine.end_savepoint, undo=True), catalog)
                raise

    def end_step(self) -> None:
        with self._lock:
            self._set_clock(self.step + 1, self.day, ends_step=True)
            if self._checkpointer.is_due(self.step):
                self._checkpointer.commit_if_whole()

    def checkpoint(
        self, name: str | None = None, attachments: Mapping[str, bytes | None] | None = None
    ) -> Checkpoint:
        with self._lock:
            return self._checkpointer.checkpoint(name, attachments)

    def set_attachment_provider(self, provider: AttachmentProvider | None) -> None:
        if provider is not None and not callable(provider):
            raise TypeError("the attachment provider must be a function that returns a mapping")
        with self._lock:
            self._checkpointer.provider = provider

    def versions(self) -> list[Version]:
        versions = []
        for stored in self._engine.head().versions:
            catalog = Catalog.decode(stored.catalog, self.path, with_tables=False)
            versions.append(Version(stored.number, catalog.step, stored.name, catalog.time))
        return versions

    def summary(self) -> Summary:
        """The kept versions in full, and the files."""
        return summary_of(self._engine.head(), self.path)

    def records_at(
        self,
        table: str,
        version: int | str,
        *,
        unless: int | str | None = None,
        candidates: bool = False,
    ) -> Iterator[Records]:
        """The records that a kept version holds and `unless` does not, at the cost of those."""
        with self._lock:
            stored = self._stored(version)
            left_out = self._stored(unless).number if unless else 0
            entry = Catalog.decode(stored.catalog, self.path).tables.get(table)
            if entry is None:
                return iter(())
            return self._scan(entry, stored.number, left_out, candidates=candidates)

    def attachments_at(self, version: int | str) -> dict[str, bytes]:
        """The attachments of a kept version."""
        with self._lock:
            stored = self._stored(version)
            catalog = Catalog.decode(stored.catalog, self.path, with_tables=False)
            return self._attachments.of_version(stored.number, catalog)

    def name_version(self, version: int | str, name: str) -> None:
        with self._lock:
            self._checkpointer.rename(version, check_name("a version's name", name))

    def release(self, version: int | str) -> None:
        with self._lock:
            self._checkpointer.rename(version, None)

    def revert(
        self, version: int | str, *, attachments: Mapping[str, bytes | None] | None = None
    ) -> None:
        """Version 0 is the empty store. `attachments` join the new version."""
        with self._lock:
            self._checkpointer.revert(version, attachments)

    def refresh(self, version: int | str | None = None) -> bool:
        """Move a reader to a kept version, by default the newest. Says whether it moved."""
        with self._lock:
            before, number = self.version, 0
            if version is not None:
                number = find_version(folder.head_of(self.path), version, self.path).number
            self._engine.refresh(number)
            if moved := self.version != before:
                self._restore()
            return moved

    def bypass_page_cache(self) -> None:
        """Write rows straight to the device from now on: for a load that nothing will soon read."""
        self._engine.advise(page_cache=False)

    def compact(self) -> None:
        with self._lock:
            self._engine.compact()

    def stats(self) -> StoreStats:
        figures, entries = self._engine.stats(), self._catalog.tables.values()
        if self._catalog.attachment_space:
            figures["cached_rows"] -= self._engine.stats(self._catalog.attachment_space)[
                "cached_rows"
            ]
        return StoreStats(
            rows=sum(self._engine.tally(entry.space).rows for entry in entries),
            candidates=sum(self._engine.tally(entry.candidate_space).rows for entry in entries),
            backend=self.backend,
            emulated=self.backend == "pmem" and not folder.is_on_dax(self.path),
            cache_bytes_max=self._cache_bytes,
            checkpoint_blocked_seconds=self._checkpointer.blocked_seconds,
            **figures,
        )

    def close(self, *, failed: bool = False) -> None:
        with self._lock, contextlib.ExitStack() as rest:
            if self._closed:
                return
            if self._writer_lock:
                rest.callback(self._writer_lock.release)
            rest.callback(buffers.release_spare_blocks)
            rest.callback(commits.forget_at_exit, self)
            rest.callback(setattr, self, "_closed", True)
            rest.callback(self._engine.close)
            self._checkpointer.finish(failed=failed)
