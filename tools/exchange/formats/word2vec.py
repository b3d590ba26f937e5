"""word2vec and fastText text: a line with the count and width, then a line for each word."""

from pathlib import Path

from embervault.tools.exchange.model import Incoming, Outgoing, ReadOptions

SUFFIXES = (".vec", ".w2v", ".word2vec")
HOLDS_STATE = False
COMPRESSIBLE = True


def read(path: Path, options: ReadOptions) -> Incoming:
    """With the first line or without it."""
    from embervault.tools.exchange.vectors import read_vectors

    return read_vectors(path, options)


def write(path: Path, table: Outgoing) -> None:
    """With the first line."""
    from embervault.tools.exchange.vectors import write_vectors

    write_vectors(path, table, f"{table.count} {table.fields['rows'].shape[0]}\n")
