"""`embervault import`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from embervault.tools.commands._shared import (
    Allow,
    ExactIds,
    Format,
    KeyKind,
    Keys,
    Salt,
    TableAndFile,
    split_table_and_file,
)
from embervault.tools.console import print_json, progress, say
from embervault.tools.options import Json
from embervault.tools.wording import counted


def import_(
    arguments: TableAndFile,
    every: Annotated[
        bool, typer.Option("--all", help="Every file: give a FOLDER in place of TABLE FILE.")
    ] = False,
    state: Annotated[
        bool, typer.Option("--state/--no-state", help="Take any slots and counters in the file.")
    ] = True,
    replace: Annotated[bool, typer.Option("--replace", help="Delete the other rows.")] = False,
    allow: Allow = None,
    dtype: Annotated[str | None, typer.Option(metavar="TYPE", help="Of a new table.")] = None,
    array: Annotated[
        str | None, typer.Option(metavar="NAME", help="The array that holds the weights.")
    ] = None,
    format: Format = None,
    keys: Keys = KeyKind.auto,
    salt: Salt = "",
    exact_ids: ExactIds = False,
    as_json: Json = False,
) -> None:
    """Store a file's rows in a table, all of them or none.

    It reads what export writes, and also .npy and .bin (word2vec binary). It makes the table, and
    the store, if they do not exist.
    """
    from embervault.tools import import_table, import_tables

    folders, table, path = split_table_and_file(arguments, every)
    options: dict[str, Any] = {"state": state, "replace": replace, "allow": allow, "dtype": dtype}
    options |= {"format": format, "array": array, "keys": keys.value, "salt": salt}
    with progress("importing") as update:
        options |= {"exact_ids": exact_ids, "progress": update}
        if every:
            results = import_tables(folders, path, **options)
        else:
            results = [import_table(folders, table, path, **options)]
    if as_json:
        print_json({"tables": list(map(asdict, results))} if every else asdict(results[0]))
        return
    for result in results:
        facts = [f"{result.added:,} new", f"keyed by {'words' if result.words else 'ids'}"]
        facts += [f"with {', '.join(result.state)}"] if result.state else []
        facts += [f"{result.skipped:,} others not on the allow-list"] if result.skipped else []
        rows = f"{counted(result.rows, 'row')} of dim {result.dim}"
        say(f"Stored {rows} in {result.table}, as version {result.version}: {'; '.join(facts)}.")
