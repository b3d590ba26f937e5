"""`embervault export`."""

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
from embervault.tools.console import format_size, print_json, progress, say
from embervault.tools.options import Force, Json, Version, parse_version
from embervault.tools.wording import counted


def export(
    arguments: TableAndFile,
    every: Annotated[
        bool, typer.Option("--all", help="Every table: give a FOLDER in place of TABLE FILE.")
    ] = False,
    state: Annotated[
        bool, typer.Option("--state/--no-state", help="With optimizer slots and counters.")
    ] = False,
    hottest: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Only the N most used rows.")
    ] = None,
    allow: Allow = None,
    format: Format = None,
    keys: Keys = KeyKind.auto,
    salt: Salt = "",
    exact_ids: ExactIds = False,
    version: Version = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write a table's rows to a file.

    The suffix gives the format: .parquet, .safetensors, .npz, .csv, .tsv, .vec (word2vec) or
    .txt (GloVe). Text is compressed if the name goes on with .gz, .bz2, .zst or .lz4.
    """
    from embervault.tools import export_table, export_tables

    folders, table, path = split_table_and_file(arguments, every)
    options: dict[str, Any] = {"state": state, "hottest": hottest, "allow": allow, "format": format}
    options |= {"keys": keys.value, "salt": salt, "exact_ids": exact_ids, "force": force}
    with progress("exporting") as update:
        options |= {"version": parse_version(version), "progress": update}
        if every:
            results = export_tables(folders, path, **options)
        else:
            results = [export_table(folders, table, path, **options)]
    if as_json:
        print_json({"tables": list(map(asdict, results))} if every else asdict(results[0]))
        return
    for result in results:
        held = f" with {', '.join(result.state)}" if result.state else ""
        rows, size = counted(result.rows, "row"), format_size(result.bytes)
        say(f"Wrote {rows} of {result.table}{held} to {result.file} ({result.format}, {size}).")
