"""`embervault inspect`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from embervault.tools.commands._shared import Folders
from embervault.tools.console import format_size, print_json, print_table, say
from embervault.tools.options import Json, Version, parse_version
from embervault.tools.wording import describe_settings, format_time

if TYPE_CHECKING:
    from embervault.tools.inspecting import Inspection


def inspect(folders: Folders, version: Version = None, as_json: Json = False) -> None:
    """Show a store's tables, versions, attachments and disk use."""
    from embervault.tools import inspect_store

    store = inspect_store(folders, parse_version(version))
    if as_json:
        tables = {name: table.to_json() for name, table in store.tables.items()}
        print_json(asdict(store) | {"tables": tables})
        return
    _print_facts(store)
    if store.versions:
        _print_versions(store)
        _print_tables(store)
    if store.attachments:
        say()
        sizes = [(name, format_size(size)) for name, size in store.attachments.items()]
        print_table(sizes, ("attachment", "size"), right=[1])


def _print_facts(store: "Inspection") -> None:
    disk, live, dead = map(format_size, (store.disk_bytes, store.live_bytes, store.dead_bytes))
    facts = [("store", " ".join(store.folders)), ("backend", store.backend)]
    if store.shards > 1:
        part = "" if len(store.folders) == store.shards else f"{len(store.folders)} of "
        facts.append(("shards", f"{part}{store.shards}, by {store.partition}"))
    facts.append(("disk", f"{disk}: {live} live, {dead} dead"))
    at = f"{store.version}, at step {store.step:,}" if store.version else "no checkpoint yet"
    print_table([*facts, ("version", at)])


def _print_versions(store: "Inspection") -> None:
    lines = [
        (v.version, v.name or "", f"{v.step:,}", f"{sum(v.rows.values()):,}", format_time(v.time))
        for v in store.versions
    ]
    say()
    print_table(lines, ("version", "name", "step", "rows", "written"), right=[0, 2, 3])


def _print_tables(store: "Inspection") -> None:
    header = ["table", "dim", "dtype", "rows", "size", "pushes", "optimizer"]
    header += ["life cycle"] if any(t.spec.lifecycle for t in store.tables.values()) else []
    lines = []
    for name, table in store.tables.items():
        spec, size = table.spec, format_size(table.live_bytes)
        cycle = describe_settings(spec.lifecycle)
        cycle += f", {table.candidates:,} awaiting admission" if table.candidates else ""
        counts = f"{table.rows:,}", size, f"{table.pushes:,}"
        line = name, spec.dim, spec.dtype, *counts, describe_settings(spec.optimizer), cycle
        lines.append(line[: len(header)])
    say()
    print_table(lines, header, right=[1, 3, 4, 5])
