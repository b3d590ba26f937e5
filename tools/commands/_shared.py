"""Arguments that the offline commands share."""

import enum
from pathlib import Path
from typing import Annotated

import typer

DIR_HELP = "A store, a cluster's shard folders, or the folder that holds them."


class KeyKind(enum.StrEnum):
    """What the keys in a text file are."""

    auto = "auto"
    ids = "ids"
    words = "words"


Folders = Annotated[list[Path], typer.Argument(metavar="DIR", help=DIR_HELP)]
Backend = Annotated[
    str | None, typer.Option("--backend", metavar="auto|mmap|pmem|lmdb", help="[default: as it is]")
]
VersionArgument = Annotated[str, typer.Argument(metavar="VERSION", help="A number or a name.")]
Format = Annotated[
    str | None, typer.Option("--format", metavar="NAME", help="[default: by the file's suffix]")
]
Allow = Annotated[
    Path | None, typer.Option("--allow", metavar="FILE", help="Only the ids or words listed here.")
]
Keys = Annotated[KeyKind, typer.Option("--keys", help="What the keys in text files are.")]
Salt = Annotated[str, typer.Option("--salt", metavar="TEXT", help="The salt for hashing words.")]
ExactIds = Annotated[
    bool, typer.Option("--exact-ids", help="Accept long ids that all end in zeros.")
]
TableAndFile = Annotated[
    list[str], typer.Argument(metavar="DIR... TABLE FILE", help=f"DIR: {DIR_HELP}")
]


def split_table_and_file(arguments: list[str], every: bool) -> tuple[list[str], str, Path]:
    """The folders, the table's name (empty with `--all`) and the file."""
    if len(arguments) < (2 if every else 3):
        raise typer.BadParameter("expected DIR TABLE FILE, or DIR FOLDER with --all")
    if every:
        return arguments[:-1], "", Path(arguments[-1])
    return arguments[:-2], arguments[-2], Path(arguments[-1])
