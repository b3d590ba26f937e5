"""A server's answers to requests that change nothing."""

import dataclasses
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from embervault.ps.cuts import STAMP
from embervault.ps.errors import ClusterError
from embervault.ps.wire import Message, check_call_size, ok, pack_attachments, pack_records
from embervault.storage import Records, Store, Table

SCANS_MAX = 4096
SCAN_IDLE_SECONDS = 600.0
RESEND_SECONDS = 120.0  # how long a finished scan can still say that it has finished


def table_of(store: Store, name: str) -> Table:
    """A table that a client names."""
    table = store.tables.get(name)
    if table is None:
        raise ValueError(f"the store has no table {name!r}")
    return table


def _describe(store: Store, _: Message) -> Message:
    specs = {name: table.spec.to_json() for name, table in store.tables.items()}
    return ok(step=store.step, day=store.day, tables=specs)


def _pull(store: Store, request: Message) -> Message:
    tables = [table_of(store, name) for name in request.fields["tables"]]
    asked = list(zip(tables, request.arrays, strict=True))
    check_call_size(sum(ids.size * t.dim * t.spec.compute_dtype.itemsize for t, ids in asked))
    return ok(*(table.pull(ids) for table, ids in asked))


def _attachments(store: Store, _: Message) -> Message:
    with store.locked():
        names, arrays = pack_attachments({k: v for k, v in store.attachments.items() if k != STAMP})
    return ok(*arrays, attachments=names)


def _pull_records(table: Table, request: Message) -> Message:
    check_call_size(request.arrays[0].size * table.spec.record_dtype.itemsize)
    return _records_reply(table.pull_records(request.arrays[0]))


def _prefetch(table: Table, request: Message) -> Message:
    table.prefetch(request.arrays[0])
    return ok()


def _coldest(table: Table, request: Message) -> Message:
    count, keys = table.coldest(request.fields["limit"])
    return ok(keys, count=count)


def _records_reply(batch: Records) -> Message:
    return ok(batch.ids, pack_records(batch.records))


def _on_table(read: Callable[[Table, Message], Message]) -> Callable[[Store, Message], Message]:
    return lambda store, request: read(table_of(store, request.fields["table"]), request)


_READS: dict[str, Callable[[Store, Message], Message]] = {
    "describe": _describe,
    "pull": _pull,
    "attachments": _attachments,
    "stats": lambda store, _: ok(**dataclasses.asdict(store.stats())),
    "table_stats": _on_table(lambda table, _: ok(**dataclasses.asdict(table.stats()))),
    "count": _on_table(lambda table, _: ok(count=len(table), pushes=table.pushes)),
    "contains": _on_table(lambda table, request: ok(table.contains(request.arrays[0]))),
    "count_above": _on_table(lambda table, r: ok(count=table.count_above(r.fields["score"]))),
    "coldest": _on_table(_coldest),
    "pull_records": _on_table(_pull_records),
    "prefetch": _on_table(_prefetch),
}


@dataclass
class _Scan:
    batches: Iterator[Records]
    expires: float
    index: int = -1
    reply: Message | None = None  # kept, in case the client never got it
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


class Reader:
    """Answers reads. It holds the scans in progress, which hold up compaction."""

    OPS = frozenset(("scan", "scan_next", *_READS))

    def __init__(self) -> None:
        self._scans: dict[str, _Scan] = {}

    def answer(self, store: Store, request: Message) -> Message:
        """Answer any request in `OPS`. The reply past a scan's last batch has no arrays."""
        if request.op in _READS:
            return _READS[request.op](store, request)
        if request.op == "scan":
            table = table_of(store, request.fields["table"])
            found = table.scan_records(candidates=request.fields["candidates"])
            return self._begin(request.fields["scan"], found)
        scan = self._scans.get(request.fields["scan"])
        if scan is None:
            raise ClusterError("the server no longer has this scan: start it again")
        with scan.lock:
            if scan.reply is None or scan.index < request.fields["index"]:
                batch = next(scan.batches, None)
                scan.reply = ok() if batch is None else _records_reply(batch)
                scan.index += 1
                scan.expires = time.monotonic() + (SCAN_IDLE_SECONDS if batch else RESEND_SECONDS)
            return scan.reply

    def drop_scans(self, ended: Sequence[str]) -> None:
        """Drop the scans that a client has ended, and those that have been idle for too long."""
        for name, scan in list(self._scans.items()):
            if name in ended or scan.expires < time.monotonic():
                self._scans.pop(name, None)

    def clear_scans(self) -> None:
        """Drop every scan."""
        self._scans.clear()

    def _begin(self, name: str, batches: Iterator[Records]) -> Message:
        if len(self._scans) >= SCANS_MAX:
            raise ValueError(f"a server holds at most {SCANS_MAX} scans at a time")
        first = list(itertools.islice(batches, 1))  # fixes the moment that the scan shows
        self._scans[name] = _Scan(
            itertools.chain(first, batches), time.monotonic() + SCAN_IDLE_SECONDS
        )
        return ok()
