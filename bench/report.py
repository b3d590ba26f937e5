"""Writes the recorded results into docs/performance.md, and draws its charts."""

import inspect
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from bench import charts, records, suites
from bench.cell import HEADINGS, Cell
from bench.environments import ROOT

MARKER = "<!-- `python -m bench.report` writes all that follows. -->"
RANKED = 15

# The page starts with these, and goes on alphabetically.
_FIRST = "headline", "tiers", "restart", "scale", "optimizers", "pooled", "lifecycle", "sweep"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Markdown, less the columns that are empty."""
    columns = [column for column in zip(headings, *rows, strict=True) if any(column[1:])]
    lines = [[text.replace("|", r"\|") for text in row] for row in zip(*columns, strict=True)]
    lines.insert(1, ["---"] * len(columns))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _description(suite: str) -> tuple[str, str]:
    title, _, introduction = (inspect.getdoc(suites.load(suite)) or suite).partition("\n")
    return title.rstrip("."), introduction.strip()


def _command(suite: str, parts: dict[str, dict[str, Any]]) -> str:
    seconds = sum(part["seconds"] for part in parts.values())
    absent = ", ".join(f"`{part}`" for part in suites.load(suite).PARTS if part not in parts)
    gap = f", without these parts, which have no results: {absent}" if absent else ""
    return f"`python -m bench {suite}` took {seconds} s{gap}."


def ranking(cells: dict[str, list[Cell]]) -> list[tuple[str, Cell]]:
    """The cells that race another system, with their suites, from the lowest ratio up."""
    races = [(suite, cell) for suite in cells for cell in cells[suite] if cell.is_race]
    return sorted(races, key=lambda pair: pair[1].ratio or 0)


def _summary(cells: dict[str, list[Cell]]) -> list[str]:
    def listed(pairs: list[tuple[str, Cell]]) -> str:
        rows = ([suite, *cell.columns()[:-1]] for suite, cell in pairs)
        return _table(["Suite", *HEADINGS[:-1]], rows)

    judged = [(suite, cell) for suite in cells for cell in cells[suite] if cell.met is not None]
    missed = [(suite, cell) for suite, cell in judged if not cell.met]
    blocks = ["## Targets", f"{len(judged) - len(missed)} of {len(judged)} targets are met."]
    if missed:
        blocks += ["These are missed:", listed(missed)]
    if closest := [pair for pair in ranking(cells) if pair[1].met][:RANKED]:
        blocks += ["Of the races that meet their target, these are the closest:", listed(closest)]
    return blocks


def write(docs: Path = ROOT / "docs", results: Path = records.FOLDER) -> None:
    """Replace what follows `MARKER` in the page."""
    names = dict.fromkeys([*_FIRST, *suites.names()])
    recorded = {suite: parts for suite in names if (parts := records.load(suite, results))}
    cells = {
        suite: [Cell(**cell) for part in parts.values() for cell in part["cells"]]
        for suite, parts in recorded.items()
    }
    machines = sorted({part["machine"] for parts in recorded.values() for part in parts.values()})
    blocks = ["## Hardware", "\n".join(f"- {machine}" for machine in machines), *_summary(cells)]
    blocks.append(charts.draw_ratios(ranking(cells), docs))
    for suite, parts in recorded.items():
        title, introduction = _description(suite)
        blocks += [f"## {title}", introduction, _command(suite, parts)]
        if suite == "headline":
            blocks.append(charts.draw_headline(cells[suite], docs))
        blocks.append(_table(HEADINGS, (cell.columns() for cell in cells[suite])))
    page = docs / "performance.md"
    method = page.read_text(encoding="utf-8").partition(MARKER)[0]
    page.write_text(method + "\n\n".join([MARKER, *filter(None, blocks)]) + "\n", encoding="utf-8")


if __name__ == "__main__":
    write()
