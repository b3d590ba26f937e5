"""`embervault verify`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from embervault.tools.commands._shared import Folders
from embervault.tools.console import ExitCode, format_size, print_json, progress, say
from embervault.tools.options import Json, parse_version
from embervault.tools.wording import counted, some

if TYPE_CHECKING:
    from embervault.storage.damage import Report


def verify(
    folders: Folders,
    version: Annotated[
        str | None, typer.Option(metavar="NUMBER|NAME", help="Only what affects this version.")
    ] = None,
    value_max: Annotated[
        float, typer.Option(metavar="X", help="A weight larger than this is absurd.")
    ] = 1e6,
    as_json: Json = False,
) -> None:
    """Check every checksum, reference and value. Exit 1 if any is wrong."""
    from embervault.tools import verify_store

    with progress("checking") as update:
        report = verify_store(folders, parse_version(version), value_max=value_max, progress=update)
    if as_json:
        print_json({"ok": report.ok, **asdict(report)})
    else:
        _print(report, value_max)
    if not report.ok:
        raise typer.Exit(ExitCode.DAMAGE)


def _print(report: "Report", value_max: float) -> None:
    for damage in report.damage:
        say(f"{damage.file}: {damage.reason}")
        if damage.table is not None:
            say(f"  rows of {damage.table}: {some(damage.ids)}")
        say(f"  versions hit: {some(damage.versions)}")
    for table, ids in report.odd_values.items():
        rows = counted(len(ids), "row")
        say(f"{table}: NaN, infinity or a weight past {value_max:g} in {rows}: {some(ids)}")
    checked = f"Checked {format_size(report.bytes_checked)}{': all is well' if report.ok else ''}."
    say(f"{checked} Whole versions: {some(report.whole_versions[::-1], 20)}.")
    if report.damage:
        say("`embervault repair` writes what can be saved to a new store.")
