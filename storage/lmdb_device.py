"""The `lmdb` device: each append to the log is one value, and one transaction, in `data.mdb`.

Only the writer opens an LMDB environment, and the folder's lock makes it the only one. Everybody
reads values in place, where they stay until they are deleted. So a reader holds no transaction,
which would make the file grow for as long as it lasts. It holds a shared lock on byte N of the
file for each segment N that it uses, and the writer puts off deleting those. Such a lock needs no
right to write, and ends with its process.
"""

import contextlib
import errno
import fcntl
import mmap
import os
import shutil
import struct
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from embervault.ffi.file_map import VIEW_BYTES_MAX, FileMap
from embervault.storage import extras, lmdb_pages
from embervault.storage.errors import CorruptionError, StorageError
from embervault.storage.folder import LMDB_FILE

lmdb = extras.require("lmdb", "lmdb")
lmdb_verify = extras.require("lmdb.verify", "lmdb")

# A segment, and where an append ends and starts in it. The end goes first, so that the append that
# holds a byte is the first whose key follows it.
_KEY = struct.Struct(">QII")
_FLOCK = struct.Struct("hhqqi4x")
_FIRST_MAP_BYTES = 1 << 30


class LmdbDevice:
    """See `Device`. A writer changes nothing until `keep_only`, when its log was found whole."""

    file = LMDB_FILE

    def __init__(self, folder: Path, *, readonly: bool) -> None:
        self._path, self._readonly = folder / LMDB_FILE, readonly
        self._descriptor: int | None = None
        self._map: FileMap | None = None
        self._environment: Any = None
        self._doomed: set[int] = set()
        self._viewing, self._writing = threading.Lock(), threading.Lock()
        _devices.add(self)

    @contextlib.contextmanager
    def _explaining(self, action: str) -> Iterator[None]:
        try:
            yield
        except (OSError, lmdb.Error) as error:
            if isinstance(error, lmdb.MemoryError) or getattr(error, "errno", 0) == errno.ENOMEM:
                raise MemoryError(f"cannot {action} {self._path}: out of memory") from error
            reason = getattr(error, "strerror", error)
            if getattr(error, "code", 0) == errno.EIO and not shutil.disk_usage(self._path).free:
                reason = os.strerror(errno.ENOSPC)  # LMDB calls every short write an I/O error.
            raise StorageError(f"cannot {action} {self._path}: {reason}") from error

    def _open_file(self) -> int:
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_RDONLY if self._readonly else os.O_RDWR)
        return self._descriptor

    def _set_lock(self, kind: int, segment: int, count: int = 1) -> bool:
        """Whether it was granted. It belongs to this device, not to the process."""
        request = _FLOCK.pack(kind, os.SEEK_SET, segment, count, 0)
        try:
            fcntl.fcntl(self._open_file(), fcntl.F_OFD_SETLK, request)
        except BlockingIOError:
            return False
        return True

    def view(self, segment: int, offset: int) -> memoryview | None:
        with self._viewing, self._explaining("read"):
            try:
                descriptor = self._open_file()
            except FileNotFoundError:
                return None
            if self._readonly and not self._set_lock(fcntl.F_RDLCK, segment):
                return None  # It is being deleted.
            value = lmdb_pages.first_from(descriptor, _KEY.pack(segment, offset + 1, 0))
            if value is None or len(value.key) != _KEY.size:
                return None
            number, end, start = _KEY.unpack(value.key)
            size = min(value.size, VIEW_BYTES_MAX, os.fstat(descriptor).st_size - value.position)
            end = min(end, start + size)
            if number != segment or not start <= offset < end:
                return None
            self._map = self._map or FileMap(descriptor)
            return self._map.view(value.position + offset - start, end - offset)

    def _commit(self, change: Callable[[Any], object]) -> None:
        """Run `change` in a transaction. Nothing points into LMDB's map, so it may move."""
        while True:
            try:
                with self._environment.begin(write=True) as transaction:
                    change(transaction)
                return
            except lmdb.MapFullError:
                self._environment.set_mapsize(2 * self._environment.info()["map_size"])

    def append(self, segment: int, offset: int, data: memoryview) -> None:
        key = _KEY.pack(segment, offset + len(data), offset)
        value = data if len(data) >= mmap.PAGESIZE else bytes(data).ljust(mmap.PAGESIZE, b"\0")
        with self._writing, self._explaining("write"):
            self._commit(lambda transaction: transaction.put(key, value))

    def sync(self) -> None:
        with self._writing, self._explaining("sync"):
            self._delete_doomed()
            self._environment.sync(True)

    def remove(self, segment: int) -> None:
        with self._writing, self._explaining("write"):
            if not self._readonly:
                self._doomed.add(segment)
                self._delete_doomed()
            elif self._descriptor is not None:
                self._set_lock(fcntl.F_UNLCK, segment)

    def _delete_doomed(self) -> None:
        """Delete the removed segments that no reader uses."""
        if not self._doomed:
            return
        try:
            unused = {segment for segment in self._doomed if self._set_lock(fcntl.F_WRLCK, segment)}
            if unused:
                self._cut(dict.fromkeys(unused, 0))
                self._doomed -= unused
        finally:
            self._set_lock(fcntl.F_UNLCK, 0, 0)

    def _cut(self, lengths: dict[int, int]) -> None:
        def delete_tails(transaction: Any) -> None:
            for segment, length in lengths.items():
                for key in list(_keys_from(transaction, segment, length, segment + 1)):
                    transaction.delete(key)

        self._commit(delete_tails)

    def keep_only(self, lengths: dict[int, int]) -> None:
        with self._writing, self._explaining("open"):
            self._open_environment(is_needed=any(lengths.values()))
            with self._environment.begin() as transaction:
                stored = {_KEY.unpack(key)[0] for key in _keys_from(transaction, 0, 0, 2**64 - 1)}
            self._cut(lengths)
            self._doomed = stored - lengths.keys()
            self._delete_doomed()

    def _open_environment(self, *, is_needed: bool) -> None:
        if problem := _problem_in(self._path):
            if is_needed:
                raise CorruptionError(
                    f"{self._path} is damaged ({problem}), so it takes no more writes; versions "
                    "that still open: all, with readonly=True"
                )
            self._path.unlink(missing_ok=True)  # A crash came while it was being created.
        # LMDB syncs a commit's pages before it points to them, so a power cut leaves it whole.
        # Only the sync of that pointer is left to the next commit, or to `sync`.
        self._environment = lmdb.open(
            str(self._path),
            subdir=False,
            map_size=_FIRST_MAP_BYTES,
            mode=0o666,
            lock=False,
            metasync=False,
            readahead=False,
            lib_version=0,
        )
        if problem:
            self._environment.sync(True)
            folder = os.open(self._path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def _close_files(self) -> None:
        environment, self._environment = self._environment, None
        descriptor, self._descriptor = self._descriptor, None
        if environment is not None:
            environment.close()
        if descriptor is not None:
            os.close(descriptor)

    def close(self) -> None:
        with self._writing:
            if self._map:
                self._map.close()
            if self._descriptor is not None:
                self._set_lock(fcntl.F_UNLCK, 0, 0)  # A child that was just forked shares them.
            self._close_files()


_devices = weakref.WeakSet[LmdbDevice]()
_paused: list[LmdbDevice] = []
_forking = threading.Lock()


def _pause_for_fork() -> None:
    """A child cannot close an environment that it inherits in the middle of a transaction."""
    _forking.acquire()
    for device in list(_devices):
        device._writing.acquire()
        _paused.append(device)


def _resume() -> None:
    while _paused:
        _paused.pop()._writing.release()
    _forking.release()


def _start_child() -> None:
    """It must not keep its parent's locks alive, and may want to open the same file later."""
    for device in _paused:
        device._close_files()
    _resume()


os.register_at_fork(before=_pause_for_fork, after_in_parent=_resume, after_in_child=_start_child)


def _keys_from(transaction: Any, segment: int, length: int, end_segment: int) -> Iterator[bytes]:
    """The keys of what lies past `length` in `segment`, and in the others before `end_segment`."""
    cursor, end = transaction.cursor(), _KEY.pack(end_segment, 0, 0)
    found = cursor.set_range(_KEY.pack(segment, length + 1, 0))
    while found and (key := cursor.key()) < end:
        yield key
        found = cursor.next()


def _problem_in(path: Path) -> str | None:
    """Why LMDB must not be given this file: it trusts its pages, and would write over live ones."""
    try:
        problems = lmdb_verify.verify(str(path), subdir=False)
    except (FileNotFoundError, lmdb_verify.VerifyError) as error:
        return str(error)
    return str(problems[0]) if problems else None
