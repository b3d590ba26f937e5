"""`embervault reshard`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from embervault.tools.commands._shared import Backend, Folders
from embervault.tools.console import print_json, progress, say
from embervault.tools.options import Force, Json, Version, parse_version
from embervault.tools.wording import counted, some


def reshard(
    folders: Folders,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new folder.")],
    shards: Annotated[int, typer.Option(min=1, metavar="M", help="1 makes a plain store.")],
    partition: Annotated[
        str | None, typer.Option(metavar="hash|range", help="[default: as it is]")
    ] = None,
    backend: Backend = None,
    version: Version = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Copy a store to other shards, another partition or another backend."""
    from embervault.tools import reshard_store

    options: dict[str, Any] = {"partition": partition, "backend": backend, "force": force}
    with progress("copying") as update:
        chosen = parse_version(version)
        copy = reshard_store(folders, out, shards, version=chosen, progress=update, **options)
    if as_json:
        print_json(asdict(copy))
    else:
        rows = f"{counted(sum(copy.rows.values()), 'row')} in {counted(len(copy.rows), 'table')}"
        say(f"Copied version {copy.version} ({rows}) to {some(copy.folders)}.")
