"""Backups and published models: chains of small stores at a folder or an fsspec URL."""

from embervault.storage.pieces.backups import backup, restore
from embervault.storage.pieces.destination import list_pieces
from embervault.storage.pieces.filters import Filters
from embervault.storage.pieces.manifest import Piece, PieceError
from embervault.storage.pieces.publishing import Publisher, publish

__all__ = [
    "Filters",
    "Piece",
    "PieceError",
    "Publisher",
    "backup",
    "list_pieces",
    "publish",
    "restore",
]
