"""`embervault restore`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from embervault.tools.commands._pieces import BACKUP_KINDS, Url, counting_rows
from embervault.tools.console import format_size, print_json, print_table, say
from embervault.tools.options import Force, Json, Version, parse_version


def restore(
    url: Url,
    out: Annotated[Path | None, typer.Argument(metavar="[OUT]", help="A new folder.")] = None,
    version: Version = None,
    listing: Annotated[bool, typer.Option("--list", help="Only show what URL holds.")] = False,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write a new store from a backup or a published model."""
    from embervault.storage import pieces
    from embervault.tools.resharding import replacing_store

    if listing == (out is not None):
        raise typer.BadParameter("give either the folder to restore to, or --list")
    if out is None:
        _list(url, as_json)
        return
    with replacing_store(out, [Path(url)], force) as draft, counting_rows("restoring") as advance:
        piece = pieces.restore(url, draft, version=parse_version(version), progress=advance)
    if as_json:
        print_json(piece.summary())
    else:
        say(f"Restored version {piece.version} (step {piece.step}) to {out}.")


def _list(url: str, as_json: bool) -> None:
    from embervault.storage.pieces import list_pieces

    found = list_pieces(url)
    if as_json:
        print_json({"pieces": [piece.summary() for piece in found]})
        return
    rows = [
        (
            piece.number,
            BACKUP_KINDS[piece.kind] if piece.purpose == "backup" else piece.kind,
            piece.version,
            piece.name or "",
            piece.step,
            f"{piece.rows:,}",
            f"{piece.deleted:,}",
            format_size(piece.size),
            time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(piece.time)),
        )
        for piece in found
    ]
    header = "piece", "kind", "version", "name", "step", "rows", "deleted", "size", "written"
    print_table(rows, header, right=(0, 2, 4, 5, 6, 7))
