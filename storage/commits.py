"""When a store commits by itself: on a schedule, and when the program ends."""

import atexit
import os
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from embervault.storage._settings import check_integer, check_number
from embervault.storage.errors import UncommittedStepWarning


class Schedule:
    """Says when a checkpoint is due, by time or by steps since the last one."""

    def __init__(self, seconds: float | None, steps: int | None) -> None:
        if seconds is not None and check_number("checkpoint_seconds", seconds, 0) == 0:
            raise ValueError("checkpoint_seconds must be positive; None turns the timer off")
        self.seconds = seconds
        self._steps = None if steps is None else check_integer("checkpoint_steps", steps, 1)
        self.restart(0)

    def restart(self, step: int) -> None:
        """Count from now, and from `step`."""
        self._time, self._step = time.monotonic(), step

    def is_due(self, step: int, has_room: Callable[[], bool] = lambda: True) -> bool:
        """Whether a store at `step` should start a checkpoint. The timer's waits for `has_room`."""
        return (self._steps is not None and step - self._step >= self._steps) or (
            self.seconds is not None
            and time.monotonic() - self._time >= self.seconds
            and has_room()
        )


def start_timer(seconds: float, tick: Callable[[], None]) -> threading.Event:
    """Call `tick` at this interval, on a thread of its own, until the returned event is set."""
    stopped = threading.Event()

    def run() -> None:
        while not stopped.wait(min(seconds, threading.TIMEOUT_MAX)):
            tick()

    threading.Thread(target=run, name="embervault-timer", daemon=True).start()
    return stopped


def is_half_a_step(*, pushed: bool, step: int, has_provider: bool, failed: bool) -> bool:
    """Whether a store that closes now must leave what is pending uncommitted."""
    return pushed and (has_provider or (failed and step > 0))


def warn_uncommitted(store: object, version: int) -> None:
    """Say that the last checkpoint stands."""
    stands = f"checkpoint {version} stands" if version else "it has no checkpoint"
    message = f"{store} closed in the middle of a step, so nothing was committed: {stands}"
    warnings.warn(message, UncommittedStepWarning, stacklevel=4)


class Closable(Protocol):
    """A store that must be closed for its changes to last."""

    def close(self, *, failed: bool = False) -> None: ...


_unclosed: dict[int, Closable] = {}
_after_fork = weakref.WeakKeyDictionary[Any, Callable[[Any], None]]()


def close_at_exit(store: Closable) -> None:
    """Keep `store` alive, and close it when the program ends."""
    _unclosed[id(store)] = store


def forget_at_exit(store: Closable) -> None:
    """Undo `close_at_exit`."""
    _unclosed.pop(id(store), None)


def call_after_fork(owner: object, function: Callable[[Any], None]) -> None:
    """Call `function(owner)` in each forked child, for as long as `owner` lives."""
    _after_fork[owner] = function


def _close_all() -> None:
    # Python sets this when it reports the exception that ends a program.
    failed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for store in reversed(list(_unclosed.values())):
        try:
            store.close(failed=failed)
        except Exception:
            traceback.print_exc()


def _start_child() -> None:
    for owner, function in list(_after_fork.items()):
        function(owner)
    _inherited.extend(_unclosed.values())
    _unclosed.clear()


_inherited: list[Closable] = []  # a child neither closes nor finalizes its parent's stores
atexit.register(_close_all)
os.register_at_fork(after_in_child=_start_child)
