"""Where layers keep their rows when they are given no store."""

import atexit
import contextlib
import fcntl
import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from embervault.storage import Store
from embervault.storage.protocol import StoreLike

_PREFIX = "embervault-temporary-"
_chosen: ContextVar[StoreLike | None] = ContextVar("store", default=None)


@contextlib.contextmanager
def use_store(store: StoreLike) -> Iterator[None]:
    """Inside the block, layers made without a store (by `load_model`, say) use this one."""
    token = _chosen.set(store)
    try:
        yield
    finally:
        _chosen.reset(token)


def chosen_store() -> StoreLike | None:
    """The store of the enclosing `use_store` block."""
    return _chosen.get()


def scratch_folder() -> Path:
    """The temporary folder, or `/var/tmp` if that is held in memory, which tables may exceed."""
    folder = Path(tempfile.gettempdir())
    mounts = [line.split() for line in Path("/proc/self/mountinfo").read_text().splitlines()]
    in_memory = {mount[2] for mount in mounts if mount[mount.index("-") + 1] in ("tmpfs", "ramfs")}
    device = folder.stat().st_dev
    return Path("/var/tmp") if f"{os.major(device)}:{os.minor(device)}" in in_memory else folder


def _lock(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _remove_abandoned(parent: Path) -> None:
    """A killed process leaves its folder behind, unlocked."""
    for store in parent.glob(f"{_PREFIX}*/store"):
        with contextlib.suppress(OSError):
            if store.parent.stat().st_uid == os.getuid():
                os.close(_lock(store.parent))
                shutil.rmtree(store.parent)


class TemporaryStore:
    """One store for the whole process, so that all its tables share one cache."""

    _instance: "TemporaryStore | None" = None

    def __init__(self) -> None:
        parent = scratch_folder()
        _remove_abandoned(parent)
        self._folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        self._lock = _lock(self._folder)
        self._owner = os.getpid()
        self._numbers = itertools.count()
        self._unused: list[str] = []
        self.store: StoreLike = Store(self._folder / "store", keep=1)
        atexit.register(self._remove)

    @classmethod
    def get(cls) -> "TemporaryStore":
        """The process's store, made at first use."""
        cls._instance = cls._instance or cls()
        return cls._instance

    @classmethod
    def holds(cls, store: StoreLike) -> bool:
        """Whether `store` is the temporary one."""
        return cls._instance is not None and cls._instance.store is store

    def new_name(self, name: str) -> str:
        """A table name that no other layer has."""
        while self._unused:
            self.store.drop(self._unused.pop())
        return f"{name}#{next(self._numbers)}"

    def drop_after(self, user: object, name: str) -> None:
        """Drop a table once `user` is gone; not from the collector, which may interrupt a call."""
        weakref.finalize(user, self._unused.append, name)

    def _remove(self) -> None:
        if os.getpid() != self._owner:
            return
        for name in list(self.store.tables):
            self.store.drop(name)  # or closing would write their rows
        self.store.close()
        shutil.rmtree(self._folder)
