"""`embervault shrink`."""

from dataclasses import asdict
from typing import Annotated

import typer

from embervault.tools.commands._shared import Folders
from embervault.tools.console import print_json, print_table, progress, say
from embervault.tools.options import Json


def shrink(
    folders: Folders,
    table: Annotated[str | None, typer.Option(metavar="NAME", help="Only this table.")] = None,
    day: Annotated[int | None, typer.Option(metavar="N", help="Set the store's day first.")] = None,
    as_json: Json = False,
) -> None:
    """Decay scores and delete expired rows, by each table's life cycle."""
    from embervault.tools import shrink_store

    with progress("shrinking") as update:
        result = shrink_store(folders, table, day=day, progress=update)
    if as_json:
        print_json(asdict(result))
        return
    lines = [(name, f"{n:,}", f"{result.rows[name]:,}") for name, n in result.deleted.items()]
    print_table(lines, ("table", "deleted", "left"), right=[1, 2])
    say(f"Wrote version {result.version}.")
