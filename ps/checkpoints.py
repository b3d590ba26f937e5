"""Cluster checkpoints, as a worker starts them and waits for them."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from embervault.ps.cuts import Cut, common_cuts, find_cut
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
        return self.is_among(common_cuts(self._session.holdings(settled=True)))

    def is_among(self, cuts: Sequence[Cut]) -> bool:
        """Whether it is one of `cuts`, or was seen to count before."""
        self._durable |= any((c.version, c.epoch) == (self._version, self._epoch) for c in cuts)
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
        self.latest = ClusterCheckpoint(session, 0, durable=True)
        self.finished = False

    def refresh(self) -> None:
        """Learn where the cluster stands."""
        role = self._session.role
        cuts = common_cuts(self._session.holdings(settled=not role.readonly))
        self.latest.is_among(cuts)
        cuts = [cut for cut in cuts if role.version in (None, cut.version)]
        self.version, self.step = (cuts[-1].version, cuts[-1].step) if cuts else (0, 0)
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
        self.wait()
        if name is not None:
            _check_name_is_free(self.kept(), name)
        stamps = self._next_stamps()
        fields = [{"args": {"name": name, "stamp": s}, "optional": optional} for s in stamps]
        reply = self._session.write(_carrying("checkpoint", fields, attachments))[0]
        if not reply.fields.get("skipped"):
            self.version += 1
            self.step = reply.fields["step"]
            self.latest = ClusterCheckpoint(self._session, self.version)
        return self.latest

    def finish(self, attachments: Mapping[str, bytes | None]) -> None:
        """Wait until all workers have come here, and make a last cut if anything has changed."""
        session = self._session
        # Cuts that the others make meanwhile take this worker's attachments from the request.
        requests = _carrying("leave", [{}] * len(session.stamps), attachments)
        changed = session.write(requests)[0].fields["changed"]
        self.refresh()
        last = ClusterCheckpoint(session, self.version + 1)
        try:
            if changed:
                self.start(None, attachments).wait()
        except RolledBackError:
            # If the cut counts, other workers may have seen that, and gone for good.
            if not last.survived():
                raise
        self.finished = True

    def revert(self, version: int | str) -> None:
        """Make a new cut that equals an old one. Version 0 is the empty cluster."""
        self.wait()
        stamps = self._next_stamps()
        local = (0,) * len(stamps) if version == 0 else find_cut(self.kept(), version).local
        args = [{"version": v, "stamp": stamp} for v, stamp in zip(local, stamps, strict=True)]
        self._session.write([Message("revert", {"args": each}) for each in args])

    def name(self, version: int | str, name: str | None) -> None:
        """Name a cut, or with None release it."""
        self._session.check_writable()
        self.wait()
        cuts = self.kept()
        cut = find_cut(cuts, version)
        _check_name_is_free([other for other in cuts if other != cut], name)
        local = cut.local
        self._session.write(
            [Message("name", {"args": {"version": v, "name": name}}) for v in local]
        )

    def _next_stamps(self) -> list[dict[str, Any]]:
        number, epoch = self.version + 1, self._session.epoch
        return [vars(dataclasses.replace(s, cut=number, epoch=epoch)) for s in self._session.stamps]


def _carrying(
    op: str, fields: Sequence[Mapping[str, Any]], attachments: Mapping[str, bytes | None]
) -> list[Message]:
    """A request for each shard, of which the first has the attachments."""
    names, arrays = pack_attachments(attachments)
    first, *others = fields
    return [
        Message(op, {**first, "attachments": names}, arrays),
        *(Message(op, other) for other in others),
    ]


def _check_name_is_free(cuts: Sequence[Cut], name: str | None) -> None:
    # A shard would refuse it too, but by a number of its own.
    for cut in cuts:
        if name is not None and cut.name == name:
            raise ValueError(f"version {cut.version} is named {name!r}: release it first")
