"""The numbered pieces at one folder or URL.

    000001.json  000001-<id>/rows-0/...    a base
    000002.json  000002-<id>/rows-0/...    a delta, whose parent is piece 1

A piece exists once its manifest does. Nothing is ever written twice.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from embervault.storage.errors import CorruptionError, StorageError
from embervault.storage.folder import is_store
from embervault.storage.pieces.manifest import Part, Piece, PieceError
from embervault.storage.pieces.places import Location, place_at, sizes_in
from embervault.storage.store import Store

STAMP = "embervault.piece"
"""The attachment that holds `Piece.stamp`."""

_MANIFEST = re.compile(r"(\d{6,18})\.json", re.ASCII)
_FOLDER = re.compile(r"(\d{6,18})-[0-9a-f]{16}", re.ASCII)


def _manifest_name(number: int) -> str:
    return f"{number:06}.json"


class Destination:
    """Answers come from the listing that `look()` last took."""

    def __init__(self, url: Location, storage_options: Mapping[str, Any] | None = None) -> None:
        self.place = place_at(url, storage_options)
        self.numbers: list[int] = []
        self._entries: dict[str, dict[str, Any]] = {}
        self._pieces: dict[str, Piece] = {}

    def __str__(self) -> str:
        return self.place.label()

    def look(self) -> None:
        """List the pieces again."""
        before, self._entries = self._entries, self.place.entries()
        self.numbers = sorted(int(m[1]) for m in map(_MANIFEST.fullmatch, self._entries) if m)
        self._pieces = {n: p for n, p in self._pieces.items() if self._entries.get(n) == before[n]}

    def has(self, number: int) -> bool:
        """Whether piece `number` is there now. Cheaper than `look()`."""
        return self.place.exists(_manifest_name(number))

    def piece(self, number: int) -> Piece:
        """The manifest of piece `number`."""
        name = _manifest_name(number)
        if name not in self._pieces:
            where = f"piece {number} ({self.place.label(name)})"
            try:
                if name not in self._entries:
                    raise FileNotFoundError(name)
                piece = Piece.decode(self.place.read(name), where)
            except FileNotFoundError:
                raise PieceError(f"{where} is missing") from None
            if piece.number != number:
                raise PieceError(f"{where} is repeated or out of order: it is piece {piece.number}")
            self._pieces[name] = piece
        return self._pieces[name]

    def readable(self) -> Iterator[Piece]:
        """The pieces whose manifests can be read, newest first."""
        for number in reversed(self.numbers):
            with suppress(PieceError):
                yield self.piece(number)

    def newest(self) -> Piece:
        """The newest piece whose manifest can be read."""
        if not self.numbers:
            raise FileNotFoundError(f"{self} holds no backup or published model")
        return next(self.readable(), None) or self.piece(self.numbers[-1])

    def newest_base(self) -> Piece:
        """The base that the newest pieces build on."""
        return self.base_of(self.newest())

    def owner(self) -> Piece:
        """A piece that tells whose destination this is, even if a foreign delta has strayed in."""
        try:
            return self.newest_base()
        except PieceError:
            return self.newest()

    def base_of(self, piece: Piece) -> Piece:
        """The base that `piece` builds on."""
        base = self.piece(piece.base)
        if base.parent is not None:
            raise PieceError(f"{self.name(piece)} is foreign: its base is not piece {base.number}")
        return base

    def after(self, piece: Piece, last: int | None = None) -> Iterator[Piece]:
        """The deltas that follow `piece`, up to number `last`, each checked against its parent."""
        for number in range(piece.number + 1, (last or max(self.numbers, default=0)) + 1):
            parent, piece = piece, self.piece(number)
            self.check_model(piece, parent.model)
            if piece.parent != parent.id:
                raise PieceError(f"{self.name(piece)} does not follow piece {parent.number}")
            yield piece

    def check_model(self, piece: Piece, model: str) -> None:
        """Refuse a piece of another model."""
        if piece.model != model:
            raise PieceError(
                f"{self.name(piece)} is foreign: it belongs to model {piece.model}, not {model}"
            )

    def name(self, piece: Piece) -> str:
        """How errors name a piece."""
        return f"{piece.kind} {piece.number} ({self.place.label(piece.folder)})"

    def check_files(self, pieces: list[Piece]) -> None:
        """Refuse pieces that lack a file, or part of one, by one listing."""
        sizes = self.place.sizes()
        for piece in pieces:
            for part in piece.parts:
                found = {n: sizes.get(f"{piece.folder}/{part.folder}/{n}") for n in part.files}
                self._check_sizes(piece, part, found)

    def _check_sizes(self, piece: Piece, part: Part, found: Mapping[str, int | None]) -> None:
        for name, size in part.files.items():
            if (actual := found.get(name)) != size:
                fault = "is missing" if actual is None else f"has {actual} of {size} bytes"
                raise PieceError(f"{self.name(piece)} is damaged: {part.folder}/{name} {fault}")

    @contextmanager
    def opening(self, piece: Piece, part: Part) -> Iterator[Store]:
        """A part as a read-only store. Damage found in it is raised under the piece's name."""
        with self.place.fetching(f"{piece.folder}/{part.folder}", part.files) as path:
            self._check_sizes(piece, part, sizes_in(path))
            try:
                if not is_store(path):
                    raise CorruptionError(f"{part.folder} is not a store")
                with Store(path, readonly=True, threads=1) as store:
                    if store.attachments.get(STAMP) != piece.stamp(part.folder):
                        raise CorruptionError(f"{part.folder} belongs to another piece")
                    yield store
            except PieceError:
                raise  # It has its name from another part that is open too.
            except CorruptionError as error:
                fault = str(error).replace(str(path), part.folder)
                raise PieceError(f"{self.name(piece)} is damaged: {fault}") from error

    def commit(self, piece: Piece) -> None:
        """Make a piece whose parts are in place exist, and clear away failed attempts at it."""
        try:
            self.place.create(_manifest_name(piece.number), piece.encode())
        except FileExistsError:
            self.look()
            # A client that retries a request may meet its own first try.
            if self.piece(piece.number).id != piece.id:
                self.place.remove_folder(piece.folder)
                raise StorageError(
                    f"another process wrote piece {piece.number} to {self} first: try again"
                ) from None
        for name, number in self._folders().items():
            if number == piece.number and name != piece.folder:
                self.place.remove_folder(name)

    def prune(self, keep: int) -> None:
        """Delete all that is older than the `keep` newest bases."""
        self.look()
        bases = [piece.number for piece in self.readable() if piece.parent is None]
        oldest = bases[keep - 1] if len(bases) >= keep else 0
        # Manifests first and newest first, so that whatever is left at any moment is whole.
        for number in reversed([number for number in self.numbers if number < oldest]):
            self.place.remove(_manifest_name(number))
        for name, number in self._folders().items():
            if number < oldest:
                self.place.remove_folder(name)

    def _folders(self) -> dict[str, int]:
        return {m[0]: int(m[1]) for m in map(_FOLDER.fullmatch, self._entries) if m}


def list_pieces(url: Location, *, storage_options: Mapping[str, Any] | None = None) -> list[Piece]:
    """The pieces at `url` whose manifests can be read, oldest first."""
    destination = Destination(url, storage_options)
    destination.look()
    return list(destination.readable())[::-1]
