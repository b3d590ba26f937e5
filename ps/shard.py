"""One shard: a store that answers messages.

Reads run on the caller's thread. All else goes through the mailbox, and so runs once and in
order. A change that one shard alone might refuse takes two calls: the first checks and keeps
it, and `commit` applies it once every shard has agreed.
"""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, Self

from embervault.ps.changes import CHANGES, Change
from embervault.ps.epochs import Epoch, Rendezvous, lost
from embervault.ps.errors import ClusterError
from embervault.ps.history import History
from embervault.ps.mailbox import Call, Mailbox
from embervault.ps.reads import Reader
from embervault.ps.security import FilePath
from embervault.ps.wire import Message, ok
from embervault.storage import StorageError


class Shard:
    """The handler of a server. `options` go to `Store`."""

    def __init__(self, folder: FilePath, **options: Any) -> None:
        self._history = history = History(folder, **options)
        self._reader = Reader()
        self._rendezvous = Rendezvous()
        self._epoch: Epoch | None = None
        self._why_ended = "a server was restarted"
        self._device_failed = False
        self._checked: dict[int | None, Change] = {}  # by rank, or under None for a whole round
        self._commit_reply = ok()
        self._rounds: dict[str, Callable[[Sequence[Message]], Message | None]] = {
            "meet": history.pending,
            "leave": history.pending,
            "done": lambda _: ok(done=history.done()),
            "restore": history.restore,
            "commit": self._commit,
            "wait": history.wait,
            "compact": lambda _: history.store.compact(),
            "revert": history.revert,
            "name": history.name,
            "begin": history.begin,
            "end": history.end,
        }
        self._mailbox = Mailbox(self._serve, lambda: self._end_epoch("a server was stopped"))

    def __call__(self, request: Message) -> Message:
        self._reader.drop_scans(request.fields.get("ended_scans", ()))
        if request.op in Reader.OPS:
            if self._history.in_block:
                return self._mailbox.run(lambda: self._read(request))
            return self._read(request)
        # An atomic block's lock belongs to the mailbox's thread.
        in_step = request.op in ("step", "commit")
        return self._mailbox.deliver(request, lambda: in_step and not self._history.in_block)

    def figures(self) -> dict[str, float]:
        """What the metrics report."""
        store, epoch = self._history.store, self._epoch
        stats, stamp = dataclasses.asdict(store.stats()), self._history.stamps.get(store.version)
        gauges = ("rows", "cached_rows", "cache_bytes", "index_bytes", "disk_bytes")
        counters = ("hits", "misses", "written_bytes", "checkpoints", "checkpoint_seconds")
        return {
            "step": store.step,
            "version": stamp.cut if stamp else 0,
            "workers": epoch.world_size if epoch else 0,
            **{name: stats[name] for name in gauges},
            **{f"{name}_total": stats[name] for name in counters},
        }

    def close(self) -> None:
        """Finish what is in progress, and close the store. It stays at its last cut."""
        self._mailbox.close()
        self._history.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self, request: Message) -> Message:
        if "epoch" not in request.fields:
            return self._reader.answer(self._history.store, request)
        self._current(request)
        try:
            return self._reader.answer(self._history.store, request)
        finally:
            self._current(request)  # a rollback may have run beside the read

    def _current(self, request: Message) -> Epoch:
        epoch = self._epoch
        if epoch is None or epoch.token != request.fields["epoch"]:
            raise lost(self._why_ended)
        if request.fields["rank"] not in epoch.heard:
            raise ValueError(f"rank must be from 0 to {epoch.world_size - 1}")
        epoch.heard[request.fields["rank"]] = time.monotonic()
        return epoch

    def _serve(self, call: Call) -> None:
        request, fields = call.request, call.request.fields
        match request.op:
            case "holding":
                if fields["settled"] or self._device_failed:
                    self._settle()
                token = self._epoch and self._epoch.token
                call.answer(ok(epoch=token, holding=self._history.holding().to_json()))
            case "interrupt":
                if self._epoch and self._epoch.token == fields["interrupted"]:
                    self._end_epoch(fields["reason"])
                call.answer(ok())
            case "join":
                self._end_epoch(f"the worker of rank {fields['rank']} has connected anew")
                self._epoch = self._rendezvous.join(call)
            case "enter":
                if self._epoch is None or self._epoch.token != fields["entered"]:
                    self._end_epoch("the workers have connected anew")
                    self._epoch = Epoch(fields["entered"], fields["world_size"])
                call.answer(ok())
            case _:
                self._serve_worker(call, self._current(request))

    def _serve_worker(self, call: Call, epoch: Epoch) -> None:
        calls = [call]
        try:
            if steps := call.request.fields.get("steps_ended"):
                self._history.store.set_step(self._history.store.step + steps)
                self._history.changed = True
            if not call.request.fields.get("alone"):
                calls = epoch.gather(call)
            reply = self._run([member.request for member in calls], epoch) if calls else None
            if reply and "due" in reply.fields and epoch.waiting("checkpoint"):
                reply = ok(**{**reply.fields, "due": True})  # asynchronous workers follow the first
        except Exception as error:
            for member in calls:
                member.answer(error)
            if isinstance(error, ClusterError):
                self._end_epoch("the workers fell out of step", error)
            elif isinstance(error, StorageError) or call.request.op == "commit":
                self._fail(error)
        else:
            for member in calls:
                member.answer(reply or ok())

    def _run(self, requests: Sequence[Message], epoch: Epoch) -> Message | None:
        op, fields = requests[0].op, requests[0].fields
        if op in self._rounds:
            return self._rounds[op](requests)
        if op == "checkpoint":
            return self._history.checkpoint(requests, epoch.waiting("leave"))
        if op not in CHANGES:
            raise ValueError(f"unknown request {op[:80]!r}")
        change = CHANGES[op](self._history.store, requests)
        if fields.get("check"):
            change.check()
            self._checked[fields["rank"] if fields.get("alone") else None] = change
            return None
        if sum(len(request.fields.get("pushes", ())) for request in requests) > 1:
            change.check()  # or a refusal would leave the earlier tables changed
        return self._apply(change)

    def _commit(self, requests: Sequence[Message]) -> Message:
        owner = requests[0].fields["args"]["of"]
        # Every worker of a round commits it, and the first to do so applies it.
        if change := self._checked.pop(owner, None):
            reply = self._apply(change)
            if owner is not None:
                return reply
            self._commit_reply = reply
        return self._commit_reply

    def _apply(self, change: Change) -> Message:
        self._history.changed = True
        return change.apply() or ok()

    def _settle(self) -> None:
        """Let a checkpoint in flight land or fail, so that what the shard holds is final."""
        try:
            self._history.wait()
        except StorageError as error:
            self._fail(error)
        if self._device_failed:
            self._history.reopen()
            self._device_failed = False

    def _fail(self, error: Exception) -> None:
        self._device_failed |= isinstance(error, StorageError)
        self._end_epoch(f"a shard failed ({error})")

    def _end_epoch(self, reason: str, error: Exception | None = None) -> None:
        epoch, self._epoch = self._epoch, None
        if epoch is not None:
            self._why_ended = reason
            epoch.end(error or lost(reason))
            self._checked.clear()
            self._reader.clear_scans()
            self._history.abandon_blocks()
