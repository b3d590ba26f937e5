"""Keeps one shard of one model in step with what is published."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from embervault.ps.serving.rows import ModelRows, Share
from embervault.storage.pieces import Piece, PieceError
from embervault.storage.pieces.destination import Destination
from embervault.storage.pieces.parts import Change, stored_changes
from embervault.storage.store import Store

POLL_SECONDS = 0.1
_LOOK_SECONDS = 2.0  # between whole listings, and between attempts at a piece that was refused

_log = logging.getLogger("embervault.serving")


@dataclass(frozen=True)
class Room:
    """Where a replica keeps each model's rows: in memory up to `cache_bytes`, then in `scratch`."""

    scratch: Path | None = None
    cache_bytes: int | None = None


class _StoppedError(Exception):
    """Ends a long load."""


def published_base(destination: Destination) -> Piece:
    """The newest base at a destination, which must be that of a published model."""
    base = destination.newest_base()
    if base.purpose != "model":
        raise ValueError(f"{destination} holds backups: make a model with `embervault publish`")
    return base


class Follower:
    """Follows `destination` on a thread of its own, from `start()` to `close()`.

    `generations` holds the rows of the newest base, then for a while those of the one before.
    """

    def __init__(
        self,
        destination: Destination,
        share: Share,
        room: Room,
        on_caught_up: Callable[[], None],
        model: str | None = None,
    ) -> None:
        self.model, self.share = model, share.check()
        self.generations: tuple[ModelRows, ...] = ()
        self.caught_up = False
        self.error: str | None = None
        self.switches = self.refusals = 0
        self._destination, self._room, self._on_caught_up = destination, room, on_caught_up
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="embervault-follower", daemon=True)

    def start(self) -> None:
        """Begin to load."""
        self._thread.start()

    def close(self) -> None:
        """Stop following, and free the rows."""
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()

    @property
    def answers(self) -> bool:
        """Whether it has caught up, or has come as far as the destination allows."""
        return bool(self.generations) and (self.caught_up or self.error is not None)

    def status(self) -> dict[str, Any]:
        """Plain data for clients and the control API."""
        rows = next(iter(self.generations), None)
        piece = rows.versions[-1] if rows and rows.versions else None
        if self.answers:
            state = "stale" if self.error else "ready"
        else:
            state = "failed" if self.error else "loading"
        return {
            "model": self.model,
            "url": str(self._destination),
            "shard": self.share.shard,
            "shards": self.share.shards,
            "state": state,
            "error": self.error,
            "version": piece and piece.number,
            "step": piece and piece.step,
            "published": piece and piece.time,
            "tables": {name: spec.to_json() for name, spec in rows.specs.items()} if rows else {},
            "rows": rows.rows if rows else {},
        }

    def _run(self) -> None:
        next_look = 0.0
        while not self._stopping.is_set():
            try:
                if time.monotonic() >= next_look or (not self.error and self._next_is_there()):
                    self._catch_up()
                    next_look = time.monotonic() + _LOOK_SECONDS
            except _StoppedError:
                break
            except Exception as error:  # Whatever it is, the rows that we have are still good.
                self._report(error)
                waiting = isinstance(error, FileNotFoundError)
                next_look = time.monotonic() + (POLL_SECONDS if waiting else _LOOK_SECONDS)
            self._stopping.wait(POLL_SECONDS)
        self._keep(())

    def _report(self, error: Exception) -> None:
        text = str(error) or type(error).__name__
        if text != self.error:
            self.refusals += isinstance(error, PieceError)
            _log.warning("%s", text)
        self.error = text

    def _next_is_there(self) -> bool:
        return self._destination.has(self.generations[0].versions[-1].number + 1)

    def _catch_up(self) -> None:
        self._tidy()
        self._follow()
        if not self.caught_up:
            self._follow()  # what was published during the first, long pass
            self.error, self.caught_up = None, True
            self._on_caught_up()
        self.error = None

    def _follow(self) -> None:
        self._destination.look()
        if self.generations and not (self.generations[0].spoiled or self._superseded()):
            self._apply_deltas(self.generations[0])
            return
        base = published_base(self._destination)
        self._destination.check_model(base, self.model or base.model)
        self.model = base.model
        if not self.generations and not self.refusals:
            self.error = None  # It was only waiting for the first piece.
        rows = ModelRows(base, self.share, self._room.scratch, self._room.cache_bytes)
        try:
            rows.load(self._base_changes(base))
            if self.generations and self.generations[0].base.id == base.id:
                # Lookups must not go back in time while spoiled rows are rebuilt.
                self._apply_deltas(rows)
        except BaseException:
            rows.close()
            raise
        if self.generations:
            self.generations[0].touch()
        self._keep((rows, *self.generations[:1]))
        self.switches += 1
        self._apply_deltas(rows)

    def _superseded(self) -> bool:
        """Whether the destination has a chain that the version in service is no part of."""
        ours, current = self.generations[0].base, self.generations[0].versions[-1]
        try:
            base = self._destination.newest_base()
            if base.id != ours.id:
                return base.number > current.number or base.time > ours.time
            # A number is used again if the newest manifest was lost before the next piece came.
            if self._destination.piece(current.number).id == current.id:
                return False
            return bool(list(self._destination.after(base, current.number)))
        except PieceError:
            return False  # The deltas that follow ours may still be good.

    def _apply_deltas(self, rows: ModelRows) -> None:
        current = rows.versions[-1]
        if current.number > max(self._destination.numbers, default=0):
            raise PieceError(f"piece {current.number} is missing from {self._destination}")
        for piece in self._destination.after(current):
            self._apply(rows, piece)
            self.switches += 1

    def _apply(self, rows: ModelRows, piece: Piece) -> None:
        with ExitStack() as stack:
            stores = [stack.enter_context(opening) for opening in self._parts(piece)]
            rows.apply(piece, lambda: (c for store in stores for c in self._changes(store, piece)))

    def _base_changes(self, base: Piece) -> Iterator[Change]:
        for opening in self._parts(base):
            with opening as store:
                yield from self._changes(store, base)

    def _parts(self, piece: Piece) -> list[AbstractContextManager[Store]]:
        return [self._destination.opening(piece, p) for p in piece.parts if p.role == "rows"]

    def _changes(self, store: Store, piece: Piece) -> Iterator[Change]:
        for change in stored_changes(store, piece):
            if self._stopping.is_set():
                raise _StoppedError
            yield change

    def _tidy(self) -> None:
        if self.generations and not self.generations[0].spoiled:
            self.generations[0].tidy()
        if len(self.generations) > 1 and self.generations[1].idle:
            self._keep(self.generations[:1])

    def _keep(self, generations: tuple[ModelRows, ...]) -> None:
        before, self.generations = self.generations, generations
        for rows in before:
            if rows not in generations:
                rows.close()
