"""GloVe text: as word2vec's, without the line of count and width."""

from pathlib import Path

from embervault.tools.exchange.formats import word2vec
from embervault.tools.exchange.model import Outgoing

SUFFIXES = (".txt", ".glove")
HOLDS_STATE = False
COMPRESSIBLE = True
read = word2vec.read


def write(path: Path, table: Outgoing) -> None:
    """A line for each word."""
    from embervault.tools.exchange.vectors import write_vectors

    write_vectors(path, table, "")
