"""Text with commas between the columns `id`, `word` if there are words, `row_0`, `row_1`..."""

from pathlib import Path

from embervault.tools.exchange.model import Incoming, Outgoing, ReadOptions

SUFFIXES = (".csv",)
COMPRESSIBLE = True


def read(path: Path, options: ReadOptions) -> Incoming:
    """Whatever the separator turns out to be."""
    from embervault.tools.exchange.sheets import read_sheet

    return read_sheet(path, options)


def write(path: Path, table: Outgoing, separator: str = ",") -> None:
    """With a header."""
    from embervault.tools.exchange.sheets import write_sheet

    write_sheet(path, table, separator)
