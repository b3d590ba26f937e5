"""`embervault revert`."""

from embervault.tools.commands._shared import Folders, VersionArgument
from embervault.tools.console import print_json, say
from embervault.tools.options import Json, parse_version


def revert(folders: Folders, version: VersionArgument, as_json: Json = False) -> None:
    """Write a new version that equals an older one."""
    from embervault.tools import revert_store

    new = revert_store(folders, parse_version(version))
    if as_json:
        print_json({"version": new.version, "step": new.step})
    else:
        say(f"Wrote version {new.version}, which equals {version}, at step {new.step:,}.")
