"""A scan of one table over all shards."""

import secrets
from collections.abc import Iterator

import numpy as np

from embervault.ps.session import Session
from embervault.ps.wire import Message, unpack_records
from embervault.storage import Records


class Scan(Iterator[Records]):
    """Begins on every shard at once, then takes a batch from each in turn."""

    def __init__(
        self, session: Session, table: str, dtype: np.dtype[np.void], *, candidates: bool
    ) -> None:
        self._session, self._dtype, self._name = session, dtype, secrets.token_hex(8)
        self._unfinished = list(range(len(session.shards.links)))
        self._index = 0
        self._ready: list[Records] = []
        session.open_scans.add(self._name)
        session.read_all("scan", scan=self._name, table=table, candidates=candidates)

    def __next__(self) -> Records:
        while not self._ready:
            if not self._unfinished:
                raise StopIteration
            request = Message("scan_next", {"scan": self._name, "index": self._index})
            replies = self._session.read(dict.fromkeys(self._unfinished, request))
            self._index += 1
            self._unfinished = [position for position, reply in replies.items() if reply.arrays]
            self._ready = [unpack_records(replies[i], self._dtype) for i in self._unfinished]
        return self._ready.pop()

    def __del__(self) -> None:
        # A finalizer may run anywhere, so the news travels with a later request.
        self._session.open_scans.discard(self._name)
        self._session.ended_scans.append(self._name)
