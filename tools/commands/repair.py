"""`embervault repair`."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from embervault.tools.commands._shared import Folders
from embervault.tools.console import print_json, progress, say
from embervault.tools.options import Force, Json, parse_version
from embervault.tools.wording import counted, some

if TYPE_CHECKING:
    from embervault.tools.repairing import Repair


def repair(
    folders: Folders,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new folder.")],
    salvage: Annotated[
        bool, typer.Option("--salvage", help="Save all that is readable of the newest version.")
    ] = False,
    version: Annotated[
        str | None, typer.Option(metavar="NUMBER|NAME", help="[default: the newest whole one]")
    ] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Copy a damaged store's newest whole version, and list the losses."""
    from embervault.tools import repair_store

    with progress("repairing") as update:
        chosen = parse_version(version)
        result = repair_store(folders, out, chosen, salvage=salvage, force=force, progress=update)
    if as_json:
        print_json(asdict(result))
        return
    what = "version" if result.whole else "what could be read of version"
    rows = counted(sum(result.rows.values()), "row")
    say(f"Wrote {what} {result.version} (step {result.step:,}, {rows}) to {out}.")
    for line in list(_losses(result)) or ["Nothing was lost."]:
        say(line)


def _losses(result: "Repair") -> Iterator[str]:
    if result.lost_versions:
        yield f"Lost versions: {some(result.lost_versions)}, up to step {result.newest_step:,}."
    if result.lost_shards:
        yield f"Lost shards, with all their rows: {some(result.lost_shards)}."
    for table in result.rows:
        ids = result.lost_ids.get(table, ())
        if count := result.lost_rows.get(table, len(ids)):
            known = f": {some(ids)}" if len(ids) else ", whose ids could not be read"
            yield f"Lost {counted(count, 'row')} of {table}{known}."
    if result.lost_attachments:
        yield f"Lost attachments: {some(result.lost_attachments)}."
    if result.may_be_stale:
        yield "Part of the log is unreadable, so some saved rows may be older than this version."
