"""Options that several commands share."""

import re
from fractions import Fraction
from typing import Annotated

import typer

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i?)(b?)|b?)", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Bytes from a size such as `4096`, `512MiB`, `1.5G` (powers of 1024) or `2GB` (of 1000)."""
    match = _SIZE.fullmatch(str(text).strip())
    if match is None:
        raise typer.BadParameter(f"{text!r} is not a size such as 4096, 512MiB or 2GB")
    number, prefix, binary, byte = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Fraction(number) * (1000 if byte and not binary else 1024) ** power)


def parse_version(text: str | None) -> int | str | None:
    """A version's number if `text` is one, or else its name."""
    return int(text) if text is not None and text.isascii() and text.isdigit() else text


Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Force = Annotated[bool, typer.Option("--force", help="Replace what is already there.")]
Version = Annotated[
    str | None,
    typer.Option("--version", metavar="NUMBER|NAME", help="A kept version. [default: the newest]"),
]
Cache = Annotated[
    int | None,
    typer.Option(
        "--cache", parser=parse_size, metavar="SIZE", help="Memory for cached rows, such as 512MiB."
    ),
]
Backend = Annotated[str | None, typer.Option(help="auto, pmem, mmap or lmdb. [default: auto]")]
