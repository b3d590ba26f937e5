"""`embervault backup`."""

from typing import Annotated

import typer

from embervault.tools.commands._pieces import ModelId, Url, counting_rows, report
from embervault.tools.commands._shared import Folders
from embervault.tools.options import Json, Version, parse_version


def backup(
    folders: Folders,
    url: Url,
    version: Version = None,
    full: Annotated[bool, typer.Option("--full", help="Start afresh with all rows.")] = False,
    keep: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Full backups to keep. [default: all]"),
    ] = None,
    model_id: ModelId = None,
    as_json: Json = False,
) -> None:
    """Back a checkpoint up: in full at first, then only what changed."""
    from embervault.ps.folders import open_shards
    from embervault.storage import pieces
    from embervault.tools.stores import find_folders

    with (
        open_shards(find_folders(folders), parse_version(version)) as shards,
        counting_rows("backing up") as advance,
    ):
        piece = pieces.backup(
            shards, url, full=full, keep=keep, model_id=model_id, progress=advance
        )
    report(piece, as_json)
