"""`embervault publish`."""

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from embervault.tools.commands._pieces import ModelId, Url, counting_rows, report
from embervault.tools.commands._shared import ExactIds, Folders, KeyKind, Keys, Salt
from embervault.tools.console import note
from embervault.tools.options import Json, Version, parse_version

if TYPE_CHECKING:
    from embervault.storage.pieces import Piece, Publisher

_WATCH_SECONDS = 0.2
_RETRY_SECONDS = 5.0


def publish(
    folders: Folders,
    url: Url,
    version: Version = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Go on, and publish each new checkpoint.")
    ] = False,
    base: Annotated[bool, typer.Option("--base", help="Write a base, not a delta.")] = False,
    keep: Annotated[int, typer.Option(min=1, metavar="N", help="Bases to keep.")] = 2,
    model_id: ModelId = None,
    table: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this table. Repeatable.")
    ] = None,
    min_score: Annotated[
        float | None, typer.Option(metavar="X", help="Only rows that score this, such as 1.5.")
    ] = None,
    min_gain: Annotated[
        float | None, typer.Option(metavar="X", help="Resend a row after this gain, such as 0.25.")
    ] = None,
    max_days_unseen: Annotated[
        int | None, typer.Option(metavar="N", help="Only rows seen this lately, such as 16.")
    ] = None,
    hottest: Annotated[
        float | None, typer.Option(metavar="FRACTION", help="Only the top rows by score.")
    ] = None,
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="[TABLE=]FILE", help="Only the ids or words listed here. Repeatable."),
    ] = None,
    keys: Keys = KeyKind.auto,
    salt: Salt = "",
    exact_ids: ExactIds = False,
    float16: Annotated[bool, typer.Option("--float16", help="Half-precision rows.")] = False,
    as_json: Json = False,
) -> None:
    """Publish weights for replicas to follow: a base at first, then deltas."""
    from embervault.storage.pieces import Filters, Publisher

    if watch and version is not None:
        raise typer.BadParameter("--watch follows the newest version: leave --version out")
    allowed = _read_allow_lists(allow or [], keys=keys.value, salt=salt, exact_ids=exact_ids)
    filters = Filters(min_score, min_gain, max_days_unseen, hottest, allowed, table, float16)
    with Publisher(url, filters, model_id=model_id, keep=keep) as publisher:
        if watch:
            _watch(folders, lambda first: _once(publisher, folders, None, base and first), as_json)
        else:
            report(_once(publisher, folders, parse_version(version), base), as_json)


def _once(
    publisher: "Publisher", folders: list[Path], version: int | str | None, base: bool
) -> "Piece | None":
    from embervault.ps.folders import open_shards
    from embervault.tools.stores import find_folders

    with open_shards(find_folders(folders), version) as shards, counting_rows("publishing") as add:
        return publisher.publish(shards, base=base, progress=add)


def _read_allow_lists(arguments: list[str], **options: Any) -> Any:
    if not arguments:
        return None
    from embervault.tools.exchange.allow_list import read_allow_list

    if len(arguments) == 1 and ("=" not in arguments[0] or Path(arguments[0]).is_file()):
        return read_allow_list(arguments[0], **options)
    files = dict(argument.partition("=")[::2] for argument in arguments)
    if len(files) < len(arguments) or not all(files.values()):
        raise typer.BadParameter("give one --allow FILE for all tables, or one TABLE=FILE for each")
    return {name: read_allow_list(file, **options) for name, file in files.items()}


def _watch(folders: list[Path], once: Callable[[bool], "Piece | None"], as_json: bool) -> None:
    """Until SIGTERM or SIGINT. After the first success, a failure of storage is tried again."""
    from embervault.storage import StorageError
    from embervault.tools.stores import read_catalog

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    published = None
    with suppress(KeyboardInterrupt):
        while True:
            try:
                newest = read_catalog(folders).cuts[-1:]
                if newest and newest != published:
                    report(once(published is None), as_json)
                    published = newest
            except (StorageError, OSError) as error:
                if published is None:
                    raise
                note(f"warning: {error}")
                time.sleep(_RETRY_SECONDS)
            time.sleep(_WATCH_SECONDS)
