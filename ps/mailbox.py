"""Runs requests one at a time, and each once, however often it is sent."""

import queue
import threading
import time
from collections import OrderedDict
from collections.abc import Callable

from embervault.ps.errors import RolledBackError
from embervault.ps.wire import Message, error_reply

CALLERS_MAX = 16384
POLL_SECONDS = 1.0


class Call:
    """A request and, in time, its reply. `missing` says which workers it waits for."""

    def __init__(self, request: Message) -> None:
        self.request = request
        self.sequence: int = request.fields["sequence"]
        self.started = time.monotonic()
        self.missing: Callable[[], dict[int, float]] = dict  # rank -> when it was last heard
        self.reply: Message | None = None
        self.answered = threading.Event()

    def answer(self, reply: Message | Exception) -> None:
        """Give the reply, and let go of the request's rows."""
        self.reply = error_reply(reply) if isinstance(reply, Exception) else reply
        self.request = self.request._replace(arrays=())
        self.answered.set()


class Mailbox:
    """Each caller numbers its requests, and has one in flight at most.

    `serve` may answer a call at once, or keep it and answer while it serves a later one.
    """

    def __init__(self, serve: Callable[[Call], None], finish: Callable[[], None]) -> None:
        self._serve, self._finish = serve, finish
        self._latest: OrderedDict[str, Call] = OrderedDict()
        self._lock, self._serving = threading.Lock(), threading.Lock()
        self._queue: queue.SimpleQueue[tuple[Call, Callable[[Call], None]] | None] = (
            queue.SimpleQueue()
        )
        self._thread = threading.Thread(target=self._run, name="embervault-shard", daemon=True)
        self._thread.start()

    def deliver(self, request: Message, is_quick: Callable[[], bool]) -> Message:
        """The reply if it comes soon, or else a "pending" one with a ticket to `poll` with.

        If the mailbox is idle, a request that `is_quick` spares the hand-over to its thread.
        """
        ticket = {name: request.fields[name] for name in ("caller", "sequence", "patience")}
        call, is_new = self._find(request, ticket["caller"], ticket["sequence"])
        if is_new and not self._serve_here(call, is_quick):
            self._queue.put((call, self._serve))
        if call.answered.wait(min(ticket["patience"], POLL_SECONDS)) and call.reply:
            return call.reply
        missing = call.missing()
        heard = max(min(missing.values(), default=time.monotonic()), call.started)
        fields = {"ticket": ticket, "missing": sorted(missing), "silence": time.monotonic() - heard}
        return Message("pending", fields)

    def run(self, read: Callable[[], Message]) -> Message:
        """Run on the mailbox's thread something that may safely run twice."""
        call = Call(Message("read", {"sequence": 0}))
        self._queue.put((call, lambda call: call.answer(read())))
        call.answered.wait()
        assert call.reply
        return call.reply

    def close(self) -> None:
        """Serve what is queued, run `finish`, and end the thread."""
        self._queue.put(None)
        self._thread.join()

    def _find(self, request: Message, caller: str, sequence: int) -> tuple[Call, bool]:
        if not (isinstance(caller, str) and len(caller) <= 64 and isinstance(sequence, int)):
            raise ValueError("malformed message: it needs a caller and a sequence number")
        with self._lock:
            call = self._latest.get(caller)
            if call is not None and sequence < call.sequence:
                raise ValueError("the request is a late copy of one that was answered")
            known = call
            if call is None or sequence > call.sequence:
                if request.op == "poll":
                    raise RolledBackError("a server was restarted")
                call = self._latest[caller] = Call(request)
            self._latest.move_to_end(caller)
            if len(self._latest) > CALLERS_MAX:
                self._latest.popitem(last=False)
        return call, call is not known

    def _serve_here(self, call: Call, is_quick: Callable[[], bool]) -> bool:
        if not self._serving.acquire(blocking=False):
            return False
        try:
            if quick := is_quick():
                _attempt(call, self._serve)
            return quick
        finally:
            self._serving.release()

    def _run(self) -> None:
        while job := self._queue.get():
            with self._serving:
                _attempt(*job)
        with self._serving:
            self._finish()


def _attempt(call: Call, serve: Callable[[Call], None]) -> None:
    try:
        serve(call)
    except Exception as error:
        call.answer(error)
