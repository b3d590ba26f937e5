"""`embervault diff`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from embervault.tools.commands._shared import Folders
from embervault.tools.console import print_json, print_table, progress, say
from embervault.tools.options import Json, parse_version
from embervault.tools.wording import some

if TYPE_CHECKING:
    from embervault.tools.diffing import Diff, TableDiff

_KINDS = "added", "changed", "deleted", "state_only"


def diff(
    folders: Folders,
    first: Annotated[str, typer.Argument(metavar="A", help="A version's number or name.")],
    second: Annotated[str, typer.Argument(metavar="B", help="Another.")],
    table: Annotated[str | None, typer.Option(metavar="NAME", help="Only this table.")] = None,
    top: Annotated[int, typer.Option(min=0, metavar="N", help="Movers for each table.")] = 10,
    ids: Annotated[bool, typer.Option("--ids", help="List every id that differs.")] = False,
    as_json: Json = False,
) -> None:
    """Show the rows added, changed and deleted from version A to B."""
    from embervault.tools import diff_versions

    with progress("comparing") as update:
        versions = parse_version(first), parse_version(second)
        result = diff_versions(folders, *versions, table=table, top=top, progress=update)
    if as_json:
        tables = {name: _plain(own, ids) for name, own in result.tables.items()}
        print_json({"first": result.first, "second": result.second, "tables": tables})
    else:
        _print(result, ids)


def _plain(table: "TableDiff", with_ids: bool) -> dict[str, Any]:
    ids = {kind: getattr(table, kind) for kind in _KINDS}
    movers = [{"id": key, "word": word, "distance": value} for key, word, value in table.movers]
    counts = {kind: len(own) for kind, own in ids.items()}
    plain = counts | {"mean_distance": table.mean_distance, "movers": movers}
    return plain | {"ids": ids} if with_ids else plain


def _print(result: "Diff", with_ids: bool) -> None:
    say(f"From version {result.first} to version {result.second}")
    say()
    lines = [
        (name, *(f"{len(getattr(own, kind)):,}" for kind in _KINDS), f"{own.mean_distance:.4g}")
        for name, own in result.tables.items()
    ]
    header = "table", "added", "changed", "deleted", "state only", "mean distance"
    print_table(lines, header, right=range(1, 6))
    movers = [
        (name, mover.id, f"{mover.value:.4g}", mover.word or "")
        for name, own in result.tables.items()
        for mover in own.movers
    ]
    if movers:
        say()
        word = "word" if any(line[3] for line in movers) else ""
        print_table(movers, ("largest movers", "id", "distance", word), right=[1, 2])
    for name, own in result.tables.items() if with_ids else ():
        say()
        for kind in _KINDS:
            ids = getattr(own, kind)
            say(f"{name} {kind.replace('_', ' ')}: {some(ids, len(ids))}")
