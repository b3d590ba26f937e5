"""The thread that loads rows ahead of the calls that need them."""

import collections
import contextlib
import threading

from embervault.ffi.tables import EngineTable
from embervault.storage.errors import StorageError
from embervault.storage.protocol import Ids

# Requests past this many ids are dropped, oldest first: training has overtaken them.
_WAITING_IDS_MAX = 1 << 22


class Prefetcher:
    """Runs requests in order. Its thread lives only while there are some."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: collections.deque[tuple[EngineTable, Ids]] = collections.deque()
        self._waiting_ids = 0
        self._running = False

    def submit(self, table: EngineTable, ids: Ids) -> None:
        """Return at once. A closed store or a dropped table raises here."""
        table.prefetch(ids.reshape(-1)[:0])
        with self._lock:
            while self._waiting and self._waiting_ids + ids.size > _WAITING_IDS_MAX:
                self._take()
            self._waiting.append((table, ids))
            self._waiting_ids += ids.size
            if not self._running:
                threading.Thread(target=self._run, name="embervault-prefetch").start()
                self._running = True

    def _take(self) -> tuple[EngineTable, Ids]:
        table, ids = self._waiting.popleft()
        self._waiting_ids -= ids.size
        return table, ids

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._running = False
                    return
                table, ids = self._take()
            # The call that needs these rows meets the same error, and can report it.
            with contextlib.suppress(StorageError, MemoryError):
                table.prefetch(ids)
