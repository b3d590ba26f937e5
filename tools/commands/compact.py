"""`embervault compact`."""

from dataclasses import asdict
from typing import Annotated

import typer

from embervault.tools.commands._shared import Folders
from embervault.tools.console import format_size, print_json, progress, say
from embervault.tools.options import Json
from embervault.tools.wording import some


def compact(
    folders: Folders,
    keep: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="First drop all but N unnamed versions."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Reclaim the disk space that no kept version needs."""
    from embervault.tools import compact_store

    with progress("compacting"):
        result = compact_store(folders, keep=keep)
    if as_json:
        print_json(asdict(result))
        return
    if result.dropped_versions:
        say(f"Dropped versions: {some(result.dropped_versions)}.")
    say(f"Compacted {format_size(result.bytes_before)} to {format_size(result.bytes_after)}.")
