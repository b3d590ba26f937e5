"""What `backup`, `restore` and `publish` share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from embervault.tools.console import format_size, print_json, progress, say
from embervault.tools.wording import counted

if TYPE_CHECKING:
    from embervault.storage.pieces import Piece

Url = Annotated[str, typer.Argument(metavar="URL", help="A folder, or any fsspec URL.")]
ModelId = Annotated[
    str | None, typer.Option(metavar="ID", help="[default: the id of the store or cluster]")
]

BACKUP_KINDS = {"base": "full", "delta": "incremental"}


@contextmanager
def counting_rows(description: str) -> Iterator[Callable[[int], None]]:
    """A progress bar that is told how many more rows are done."""
    done = 0
    with progress(description) as update:

        def advance(rows: int) -> None:
            nonlocal done
            done += rows
            update(done, status=counted(done, "row"))

        yield advance


def report(piece: "Piece | None", as_json: bool) -> None:
    """Print what was written."""
    if as_json:
        print_json({"written": piece is not None, **(piece.summary() if piece else {})})
    elif piece is None:
        say("Up to date: nothing was written.")
    else:
        what = f"{piece.kind} {piece.number} of model {piece.model}"
        if piece.purpose == "backup":
            what = f"{BACKUP_KINDS[piece.kind]} backup {piece.number}"
        why = f", because {piece.reason}" if piece.reason and piece.number > 1 else ""
        say(
            f"Wrote {what} (version {piece.version}, step {piece.step}: "
            f"{counted(piece.rows, 'row')}, {piece.deleted:,} deleted, "
            f"{format_size(piece.size)}){why}."
        )
