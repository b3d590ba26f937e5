"""Cluster checkpoints, as a worker starts them and waits for them."""

import dataclasses
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from embervault.ps.cuts import STAMP, Cut, common_cuts, find_cut
from embervault.ps.errors import RolledBackError
from embervault.ps.session import Session
from embervault.ps.wire import Message, pack_attachments


class ClusterCheckpoint:
    """A cut on its way to every shard's device."""

    def __init__(self, session: Session, version: int, *, durable: bool = False) -> None:
        self._session, self._epoch, self._version = session, session.epoch, version
        self._durable = durable

    @property
    def version(self) -> int:
        """The number it has in `versions()`."""
        return self._version

    def done(self) -> bool:
        """Whether every shard has it durably. Raises `RolledBackError` if it was lost."""
        return self._durable or self._ask("done")

    def wait(self) -> None:
        """Block until every shard has it durably. Raises `RolledBackError` if it was lost."""
        if not self._durable:
            self._ask("wait")

    def survived(self) -> bool:
        """Whether it counts, though its epoch is over."""
        cuts = common_cuts(self._session.holdings(settled=True))
        self._durable = any((c.version, c.epoch) == (self._version, self._epoch) for c in cuts)
        return self._durable

    def _ask(self, op: str) -> bool:
        session = self._session
        with session.lock:
            if session.epoch == self._epoch:
                with suppress(RolledBackError):
                    replies = session.write(session.to_all(op, alone=True))
                    self._durable |= all(reply.fields.get("done", True) for reply in replies)
                    return self._durable
            if not self.survived():
                raise RolledBackError(session.lost or f"version {self._version} was rolled back")
        return True


class Cuts:
    """Numbers the cuts, and starts one only when the one before it counts."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.refresh()

    def refresh(self) -> None:
        """Learn where the cluster stands."""
        cuts = common_cuts(self._session.holdings(settled=not self._session.role.readonly))
        self.version, self.step = (cuts[-1].version, cuts[-1].step) if cuts else (0, 0)
        self.started = time.monotonic()
        self.latest = ClusterCheckpoint(self._session, self.version, durable=True)

    def kept(self) -> list[Cut]:
        """The cuts that count, oldest first."""
        return [cut for cut in common_cuts(self._session.holdings()) if cut.version]

    def wait(self) -> None:
        """Block until the last cut counts."""
        self.latest.wait()

    def start(
        self, name: str | None, attachments: Mapping[str, bytes | None], *, optional: bool = False
    ) -> ClusterCheckpoint:
        """Start a cut. An `optional` one is skipped if another worker has called something else."""
        if STAMP in attachments:
            raise ValueError(f"the attachment name {STAMP!r} is reserved")
        self.wait()
        requests = []
        for position, stamp in enumerate(self._next_stamps()):
            names, arrays = pack_attachments({} if position else attachments)
            fields = {"args": {"name": name, "stamp": stamp}, "attachments": names}
            requests.append(Message("checkpoint", fields | {"optional": optional}, arrays))
        reply = self._session.write(requests)[0]
        if not reply.fields.get("skipped"):
            self.version += 1
            self.step, self.started = reply.fields["step"], time.monotonic()
            self.latest = ClusterCheckpoint(self._session, self.version)
        return self.latest

    def finish(self, attachments: Mapping[str, bytes | None]) -> None:
        """Make the last cut. If it counts, no worker is left waiting for one that has gone."""
        last = ClusterCheckpoint(self._session, self.version + 1)
        try:
            self.start(None, attachments)
        except RolledBackError:
            if not last.survived():
                raise
        else:
            self.wait()

    def revert(self, version: int | str) -> None:
        """Make a new cut that equals an old one. Version 0 is the empty cluster."""
        self.wait()
        stamps = self._next_stamps()
        local = (0,) * len(stamps) if version == 0 else find_cut(self.kept(), version).local
        args = [{"version": v, "stamp": stamp} for v, stamp in zip(local, stamps, strict=True)]
        self._session.write([Message("revert", {"args": each}) for each in args])
        self.refresh()

    def name(self, version: int | str, name: str | None) -> None:
        """Name a cut, or with None release it."""
        self.wait()
        local = find_cut(self.kept(), version).local
        self._session.write(
            [Message("name", {"args": {"version": v, "name": name}}) for v in local]
        )

    def _next_stamps(self) -> list[dict[str, Any]]:
        number, epoch = self.version + 1, self._session.epoch
        return [vars(dataclasses.replace(s, cut=number, epoch=epoch)) for s in self._session.stamps]
