"""`embervault release`."""

from embervault.tools.commands._shared import Folders, VersionArgument
from embervault.tools.console import print_json, say
from embervault.tools.options import Json, parse_version


def release(folders: Folders, version: VersionArgument, as_json: Json = False) -> None:
    """Take a version's name away, so that newer versions displace it."""
    from embervault.tools import release_version

    number = release_version(folders, parse_version(version))
    if as_json:
        print_json({"version": number})
    else:
        say(f"Released version {number}.")
