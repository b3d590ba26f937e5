"""As CSV, with tabs between the columns."""

from pathlib import Path

from embervault.tools.exchange.formats import csv
from embervault.tools.exchange.model import Outgoing

SUFFIXES = (".tsv",)
COMPRESSIBLE = True
read = csv.read


def write(path: Path, table: Outgoing) -> None:
    """With a header."""
    csv.write(path, table, "\t")
