"""`embervault get`."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from embervault.tools.commands._shared import DIR_HELP, Salt
from embervault.tools.console import print_json, print_table, say
from embervault.tools.options import Json, Version, parse_version

if TYPE_CHECKING:
    from embervault.tools.getting import Row

CONTEXT_SETTINGS = {"ignore_unknown_options": True}  # so that -5 is an id


def get(
    arguments: Annotated[
        list[str], typer.Argument(metavar="DIR... TABLE ID...", help=f"DIR: {DIR_HELP}")
    ],
    history: Annotated[bool, typer.Option("--history", help="At every kept version.")] = False,
    words: Annotated[bool, typer.Option("--words", help="The keys are words, not ids.")] = False,
    salt: Salt = "",
    version: Version = None,
    as_json: Json = False,
) -> None:
    """Show rows, with their optimizer slots and counters."""
    from embervault.storage import hash_text
    from embervault.storage.summary import is_store
    from embervault.tools import get_rows
    from embervault.tools.stores import read_catalog

    if len(arguments) < 3:
        raise typer.BadParameter("expected DIR TABLE ID...")
    count = 1
    if is_store(Path(arguments[1])) and read_catalog(arguments[0]).is_lone_shard:
        while count < len(arguments) - 2 and is_store(Path(arguments[count])):
            count += 1
    table, *keys = arguments[count:]
    for key in keys:
        if re.fullmatch("--[a-z-]+", key):
            raise typer.BadParameter(f"no such option: {key}")
    ids = hash_text(keys, salt) if words else [_parse_id(key) for key in keys]
    rows = get_rows(arguments[:count], table, ids, parse_version(version), history=history)
    if as_json:
        print_json({"table": table, "rows": [asdict(row) for row in rows]})
        return
    for row in rows:
        _print_row(row)


def _parse_id(text: str) -> int:
    if not re.fullmatch("[-+]?[0-9]{1,20}", text) or not -(2**63) <= int(text) < 2**64:
        raise ValueError(f"{text!r} is not a whole number of 64 bits; for words, pass --words")
    return (int(text) + 2**63) % 2**64 - 2**63


def _print_row(row: "Row") -> None:
    word = f" ({row.word})" if row.word else ""
    unseen = "" if row.stored else ": no row; a pull gives"
    say(f"id {row.id}{word} at version {row.version}, step {row.step:,}{unseen}")
    vectors = {"weights": row.weights, **row.slots}
    lines = [("", name, " ".join(map(str, values))) for name, values in vectors.items()]
    if row.counters:
        counters = (f"{name}={value:.15g}" for name, value in row.counters.items())
        lines.append(("", "counters", " ".join(counters)))
    print_table(lines)
