"""`embervault report`."""

from pathlib import Path
from typing import Annotated

import typer

from embervault.tools.commands._shared import Folders
from embervault.tools.console import print_json, progress, say
from embervault.tools.options import Force, Json, Version, parse_version


def report(
    folders: Folders,
    out: Annotated[Path, typer.Argument(metavar="OUT.html", help="The page to write.")],
    version: Version = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write a web page of growth, norms, hot rows, drift and disk use."""
    from embervault.tools import write_report

    with progress("measuring") as update:
        store = write_report(folders, out, parse_version(version), force=force, progress=update)
    if as_json:
        print_json({"file": out, "version": store.version})
    else:
        say(f"Wrote {out}, about version {store.version}.")
