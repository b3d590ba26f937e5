"""The benchmark's command line."""

import tempfile
import time
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

import typer

from bench import records, suites
from bench.cell import Cell
from bench.environments import ROOT
from bench.worker import Worker, WorkerError


def _choose(names: list[str], only: list[str]) -> list[tuple[str, str]]:
    if unknown := set(names) - set(suites.names()):
        raise typer.BadParameter(f"no suite {min(unknown)}: choose from {suites.names()}")
    parts = [(suite, part) for suite in names for part in suites.load(suite).PARTS]
    chosen = [pair for pair in parts if any(fnmatchcase(pair[1], pattern) for pattern in only)]
    if not chosen:
        raise typer.BadParameter("no part matches --only: --list shows them")
    return chosen


def _run(suite: str, part: str, data: Path, quick: bool) -> bool:
    print(f"{suite} {part}", flush=True)
    started, cells = time.monotonic(), []
    try:
        with tempfile.TemporaryDirectory(dir=data) as folder, Worker() as worker:
            coming = worker.create(
                "bench.run:cells_of", suite=suite, part=part, folder=folder, quick=quick
            )
            while cell := coming.call("__next__"):
                print("  " + " | ".join(filter(None, Cell(**cell).columns())), flush=True)
                cells.append(cell)
    except WorkerError as error:
        typer.echo(f"{suite} {part} failed: {error}", err=True)
        return False
    seconds = time.monotonic() - started
    print(f"  took {seconds:.0f} s", flush=True)
    if not quick:
        records.save(suite, part, cells, seconds)
    return True


def main(
    names: Annotated[list[str] | None, typer.Argument(metavar="[SUITE]...")] = None,
    only: Annotated[
        list[str] | None, typer.Option(help="Parts to run; * matches any text.")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Tiny sizes; record nothing.")] = False,
    show: Annotated[bool, typer.Option("--list", help="List the parts; run nothing.")] = False,
    data: Annotated[Path, typer.Option(help="A folder on the device to test.")] = ROOT / "build",
) -> None:
    """Time EmberVault beside its peers, and record the results in bench/results/.

    `python -m bench.report` then writes them into docs/performance.md.
    """
    parts = _choose(names or suites.names(), only or ["*"])
    if show:
        for suite, part in parts:
            seconds = records.load(suite).get(part, {}).get("seconds")
            print(f"{suite} --only {part}" + ("" if seconds is None else f"  # {seconds} s"))
        return
    data.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=data.resolve()) as scratch:
        passed = [_run(suite, part, Path(scratch), quick) for suite, part in parts]
    if not all(passed):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
