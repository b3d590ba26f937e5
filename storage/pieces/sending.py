"""What backups and publishing share: choosing a base or a delta, and committing it."""

import dataclasses
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from embervault.storage._settings import check_integer
from embervault.storage.errors import StorageError
from embervault.storage.pieces.destination import Destination
from embervault.storage.pieces.manifest import Piece, PieceError, Purpose, check_model_id
from embervault.storage.pieces.parts import PartWriter
from embervault.storage.pieces.source import Source
from embervault.storage.spec import TableSpec

DELTAS_MAX = 1000
"""A new base follows this many deltas, which bounds what a restore or a new replica replays."""

_HOLDS = {"backup": "backups", "model": "a published model"}


@dataclasses.dataclass
class Sender:
    """Adds the next piece to a destination. `chain` is the newest base and its deltas, if whole."""

    destination: Destination
    source: Source
    purpose: Purpose
    model: str
    tables: Mapping[str, TableSpec]
    settings: str = ""
    keep: int | None = None
    chain: list[Piece] = dataclasses.field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        check_model_id(self.model)
        if self.keep is not None:
            check_integer("keep", self.keep, 1)
        self.destination.look()
        self._check_owner()

    def _check_owner(self) -> None:
        if not any(self.destination.readable()):
            return
        owner = self.destination.owner()
        if owner.purpose != self.purpose:
            raise ValueError(f"{self.destination} holds {_HOLDS[owner.purpose]}: use another URL")
        if owner.model != self.model:
            raise ValueError(
                f"{self.destination} belongs to model {owner.model}, not {self.model}: "
                "use another URL, or give its model id to carry on there from this store"
            )

    def reason_for_base(self) -> str | None:
        """Why a delta will not do, if it will not."""
        if not self.destination.numbers:
            return "it is the first piece"
        try:
            base = self.destination.newest_base()
            chain = [base, *self.destination.after(base)]
            self.destination.check_files(chain)
        except PieceError as error:
            return str(error)
        self.chain = chain
        last = chain[-1]
        if last.settings != self.settings:
            return "the filters changed"
        if _layouts(last.tables) != _layouts(self.tables):
            return "the tables changed"
        if not self.source.keeps(last.cursors):
            return f"the store no longer keeps version {last.version}"
        if len(chain) > DELTAS_MAX and not self.up_to_date:
            return f"{DELTAS_MAX} deltas follow the last base"
        return None

    @property
    def up_to_date(self) -> bool:
        """Whether the newest piece is of the source's very checkpoint."""
        return bool(self.chain) and self.chain[-1].cursors == self.source.cursors

    def send(
        self,
        reason: str | None,
        write: Callable[[Piece, Sequence[int | None]], Sequence[PartWriter]],
    ) -> Piece:
        """Add a base, or a delta if `reason` is None.

        `write(piece, since)` writes each store's changes since its version in `since`, and
        returns its writers, that of the rows first.
        """
        parent = self.chain[-1] if reason is None else None
        piece = self._draft(parent, reason)
        since = [c.version for c in parent.cursors] if parent else [None] * len(piece.cursors)
        try:
            writers = write(piece, since)
        except BaseException:
            with suppress(StorageError):  # If this fails too, the next piece clears up.
                self.destination.place.remove_folder(piece.folder)
            raise
        parts = tuple(part for writer in writers for part in writer.parts)
        rows, deleted = writers[0].rows, writers[0].deleted
        piece = dataclasses.replace(piece, rows=rows, deleted=deleted, parts=parts)
        self.destination.commit(piece)
        if self.keep is not None:
            self.destination.prune(self.keep)
        return piece

    def _draft(self, parent: Piece | None, reason: str | None) -> Piece:
        number = max(self.destination.numbers, default=0) + 1
        return Piece(
            purpose=self.purpose,
            model=self.model,
            number=number,
            id=secrets.token_hex(8),
            parent=parent.id if parent else None,
            base=parent.base if parent else number,
            version=self.source.version,
            name=self.source.name,
            step=self.source.stores[0].step,
            day=self.source.stores[0].day,
            time=time.time(),
            cursors=self.source.cursors,
            tables=dict(self.tables),
            settings=self.settings,
            reason=reason,
        )


def _layouts(tables: Mapping[str, TableSpec]) -> dict[str, object]:
    """The specs, less what leaves the records as they are, such as a learning rate."""
    return {
        name: (dataclasses.replace(spec, optimizer=None), spec.record_dtype)
        for name, spec in tables.items()
    }
