"""A store's folder: recognising it, creating it, locking it, and opening its device."""

import fcntl
import mmap
import os
import re
import tempfile
from pathlib import Path
from typing import IO

from embervault.ffi.devices import Device
from embervault.ffi.heads import BACKENDS, Head, create_head, read_head
from embervault.storage.errors import StorageError, StoreLockedError

LMDB_FILE = "data.mdb"
_STORE_FILE = re.compile(r"HEAD|HEAD\.spare|\d{10}\.log")
# What a folder may hold and still count as empty. The first is left by a crash during creation.
_HARMLESS = {"HEAD.next", "lost+found", ".DS_Store", ".gitkeep"}
_MAP_SHARED_VALIDATE, _MAP_SYNC = 0x03, 0x80000


def is_store(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a folder with a store's files, however damaged."""
    try:
        with os.scandir(path) as entries:
            return any(_STORE_FILE.fullmatch(e.name) and _starts_like_ours(e) for e in entries)
    except OSError:
        return False


def _starts_like_ours(entry: os.DirEntry[str]) -> bool:
    if entry.name != "HEAD":
        return True
    # Other programs, git among them, have a file of this name.
    if not entry.is_file():
        return False
    with Path(entry).open("rb") as file:
        return file.read(8) == b"EMBERVLT"


def file_of(backend: str, segment: int) -> str:
    """The name of the file that holds a segment."""
    return LMDB_FILE if backend == "lmdb" else f"{segment:010}.log"


def _maps_synchronously(file: IO[bytes]) -> bool:
    """Only a file on persistent memory (a DAX mount) can be mapped with MAP_SYNC."""
    try:
        mmap.mmap(file.fileno(), 1, _MAP_SHARED_VALIDATE | _MAP_SYNC, mmap.PROT_READ).close()
    except OSError:
        return False
    return True


def is_on_dax(folder: Path) -> bool:
    """Whether an existing store lies on persistent memory."""
    try:
        with (folder / "HEAD").open("rb") as head:
            return _maps_synchronously(head)
    except (OSError, ValueError):
        return False


def _best_backend(folder: Path) -> str:
    with tempfile.TemporaryFile(dir=folder) as probe:
        probe.truncate(1)
        return "pmem" if _maps_synchronously(probe) else "mmap"


class WriterLock:
    """The right to write a folder, which it creates. It ends with the process at the latest."""

    def __init__(self, folder: Path) -> None:
        try:
            _make_folder(folder)
            self._descriptor: int | None = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise StorageError(f"cannot use {folder} for a store: {error.strerror}") from error
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self.forget()
            if not isinstance(error, BlockingIOError):
                raise StorageError(f"cannot lock {folder}: {error.strerror}") from error
            raise StoreLockedError(
                f"{folder} is already open for writing: close that store, or pass readonly=True"
            ) from None

    def release(self) -> None:
        """Unlock, even if a child that was just forked still has the descriptor."""
        if self._descriptor is not None:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        self.forget()

    def forget(self) -> None:
        """Drop this process's share of the lock, as a forked child must."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def _make_folder(folder: Path) -> None:
    """Create it. Its own name is made durable with the first head; its parents' names, here."""
    missing = [parent for parent in folder.parents if not parent.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for parent in missing:
        descriptor = os.open(parent.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def check_backend(backend: object) -> None:
    """Refuse an unknown name."""
    if backend not in ("auto", *BACKENDS):
        raise ValueError(f"backend must be auto, {', '.join(BACKENDS)}; not {backend!r}")


def create_if_empty(folder: Path, backend: str) -> None:
    """Make an empty folder a store. The caller holds its lock."""
    if is_store(folder):
        return
    if others := sorted({path.name for path in folder.iterdir()} - _HARMLESS):
        raise StorageError(
            f"{folder} is not a store and not empty (it holds {others[0]!r}): choose a new folder"
        )
    if backend == "lmdb":
        from embervault.storage import lmdb_device  # noqa: F401  (says what to install)
    try:
        create_head(folder, _best_backend(folder) if backend == "auto" else backend)
    except OSError as error:
        raise StorageError(f"cannot create a store in {folder}: {error.strerror}") from error


def head_of(folder: Path, *, salvage: bool = False) -> Head:
    """The head of an existing store."""
    if not is_store(folder):
        raise StorageError(f"there is no store at {folder}")
    return read_head(folder, salvage=salvage)


def open_device(
    folder: Path, stored: str, wanted: str, *, readonly: bool
) -> tuple[str, Device | None]:
    """The backend to run, and its device unless that is the engine's own."""
    backend = stored if wanted == "auto" else wanted
    if (backend == "lmdb") != (stored == "lmdb"):
        raise ValueError(
            f"{folder} uses the {stored} backend, not {wanted}: `embervault reshard` converts it"
        )
    if backend != "lmdb":
        return backend, None
    from embervault.storage.lmdb_device import LmdbDevice

    return backend, LmdbDevice(folder, readonly=readonly)
