"""`embervault name`."""

from typing import Annotated

import typer

from embervault.tools.commands._shared import Folders
from embervault.tools.console import print_json, say
from embervault.tools.options import Json, Version, parse_version


def name(
    folders: Folders,
    new_name: Annotated[str, typer.Argument(metavar="NAME", help="Such as day-1.")],
    version: Version = None,
    as_json: Json = False,
) -> None:
    """Name a version, so that it is kept until it is released."""
    from embervault.tools import name_version

    number = name_version(folders, new_name, parse_version(version))
    if as_json:
        print_json({"version": number, "name": new_name})
    else:
        say(f"Named version {number} {new_name}.")
