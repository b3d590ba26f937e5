"""Laying out the report."""

from collections.abc import Sequence
from pathlib import Path

from embervault.ps.folders import open_shards
from embervault.tools.console import format_size
from embervault.tools.diffing import Ranked
from embervault.tools.inspecting import Inspection, TableInfo, describe
from embervault.tools.output import new_file
from embervault.tools.report.figures import Drift, Histogram, TableFigures, table_figures
from embervault.tools.report.markup import (
    Bar,
    Html,
    bar_chart,
    card,
    figure,
    grid,
    legend,
    shares,
    tag,
)
from embervault.tools.report.style import STYLE
from embervault.tools.stores import FilePath, Location, VersionKey, catalog_of, find_folders
from embervault.tools.streams import Progress, no_progress, part_of
from embervault.tools.wording import counted, describe_settings, format_time

_SERIES_MAX = 6
_OPEN_TABLES = 3
_HEAD = Html(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)


def _row_of(*cards: Html) -> Html:
    return tag("div", *cards, class_="cards")


def _tiles(store: Inspection) -> Html:
    tiles = {
        "rows": f"{sum(table.rows for table in store.tables.values()):,}",
        "tables": len(store.tables),
        "steps": f"{store.step:,}",
        "kept versions": len(store.versions),
        "on disk": format_size(store.disk_bytes),
    }
    cards = (tag("div", tag("b", value), label, class_="card") for label, value in tiles.items())
    return tag("div", *cards, class_="tiles")


def _growth(store: Inspection) -> Html:
    sizes = {name: rows for version in store.versions for name, rows in version.rows.items()}
    names = sorted(sizes, key=lambda name: -sizes[name])
    groups = {name: [name] for name in names}
    if len(names) > _SERIES_MAX:
        rest = names[_SERIES_MAX - 1 :]
        groups = {name: [name] for name in names[: _SERIES_MAX - 1]}
        groups[f"{len(rest)} other tables"] = rest
    bars = [
        Bar(
            f"v{v.version}",
            [sum(v.rows.get(name, 0) for name in group) for group in groups.values()],
            f"version {v.version}, step {v.step:,}: {counted(sum(v.rows.values()), 'row')}",
        )
        for v in store.versions
    ]
    caption = "Rows in each kept version"
    return card("Growth", caption, bar_chart(caption, bars, span=520), legend(groups))


def _disk_use(store: Inspection) -> Html:
    rows = min(sum(table.live_bytes for table in store.tables.values()), store.live_bytes)
    parts = {
        f"Rows of version {store.version}": rows,
        "Other versions and metadata": store.live_bytes - rows,
        "Dead: compact reclaims it": store.dead_bytes,
    }
    lines = [
        (
            tag("span", tag("i", class_=f"s{i}"), label),
            format_size(n),
            f"{n / store.disk_bytes:.0%}",
        )
        for i, (label, n) in enumerate(parts.items())
    ]
    content = [shares(list(parts.values())), grid(("Part", "Size", "Share"), lines)]
    if store.attachments:
        largest = sorted(store.attachments.items(), key=lambda item: -item[1])[:4]
        content.append(tag("p"))
        content.append(
            grid(("Largest attachments", "Size"), [(a, format_size(n)) for a, n in largest])
        )
    where = f"{format_size(store.disk_bytes)} in {counted(len(store.folders), 'folder')}"
    return card("Disk use", f"{where}, on {store.backend}", *content)


def _versions(store: Inspection) -> Html:
    lines = [
        (v.version, v.name or "", format_time(v.time), f"{v.step:,}", f"{sum(v.rows.values()):,}")
        for v in reversed(store.versions)
    ]
    table = grid(("Version", "Name", "Written", "Step", "Rows"), lines, left=3)
    return card("Versions", "Newest first. A named version stays until it is released.", table)


def _overview(store: Inspection, figures: dict[str, TableFigures]) -> Html:
    lines = []
    for number, (name, table) in enumerate(store.tables.items()):
        histogram, drift = figures[name].histogram, figures[name].drift
        lines.append(
            (
                tag("a", name, href=f"#table-{number}", title=name),
                type(table.spec.optimizer).__name__ if table.spec.optimizer else "none",
                table.spec.dtype,
                table.spec.dim,
                f"{table.rows:,}",
                format_size(table.live_bytes),
                f"{histogram.median:.3g}" if histogram else "",
                f"{drift[-1].mean_distance:.3g}" if drift else "",
            )
        )
    header = "Table", "Optimizer", "Type", "Dim", "Rows", "Size", "Median norm", "Last drift"
    return tag("div", grid(header, lines, left=3), class_="card")


def _norms(histogram: Histogram | None) -> Html:
    if histogram is None:
        return card("Norms", "The table has no rows.")
    edges = histogram.edges
    bars = [
        Bar(f"{low:.3g}", [count], f"{low:.4g} to {high:.4g}: {counted(count, 'row')}")
        for low, high, count in zip(edges[:-1], edges[1:], histogram.counts.tolist(), strict=True)
    ]
    caption = f"Median {histogram.median:.3g}, 99th percentile {histogram.high:.3g}"
    notes = ["Log scale."] if histogram.logarithmic else []
    if histogram.beyond:
        notes.append(f"Not drawn: {counted(histogram.beyond, 'row')} past {edges[-1]:.3g}.")
    chart = bar_chart("Rows by norm", bars, touching=True)
    return card("Rows by norm", caption, chart, tag("p", " ".join(notes), class_="muted note"))


def _drift(steps: Sequence[Drift]) -> list[Html]:
    if not steps:
        return [card("Drift", "It takes two kept versions to show how rows move.")]
    caption = "Mean distance moved by changed rows"
    bars = [Bar(f"v{s.version}", [s.mean_distance], f"{s.mean_distance:.4g}") for s in steps]
    kinds = "added", "changed", "deleted"
    changes = [
        Bar(f"v{s.version}", s[1:4], ", ".join(f"{getattr(s, k):,} {k}" for k in kinds))
        for s in steps
    ]
    return [
        card("Drift", caption, bar_chart(caption, bars)),
        card(
            "Changes",
            "Rows, since the version before",
            bar_chart("Changes", changes),
            legend(kinds),
        ),
    ]


def _ranking(title: str, caption: str, measure: str, rows: Sequence[Ranked]) -> Html:
    if not rows:
        return card(title, caption, tag("p", "None."))
    key = "Word" if any(row.word for row in rows) else "Id"
    lines = [(tag("span", r.word or r.id, title=f"id {r.id}"), figure(r.value)) for r in rows]
    return card(title, caption, grid((key, measure), lines))


def _table(number: int, name: str, table: TableInfo, figures: TableFigures) -> Html:
    spec = table.spec
    facts = [counted(table.rows, "row"), f"dim {spec.dim}", describe_settings(spec.optimizer)]
    facts = facts if spec.optimizer else facts[:2]
    if spec.lifecycle:
        facts += [describe_settings(spec.lifecycle), f"{table.candidates:,} awaiting admission"]
    if figures.heat:
        hot = _ranking("Hot rows", f"Most used, by {figures.heat}", "Heat", figures.hot)
    else:
        hot = card("Hot rows", "Only a life cycle, Adagrad or Ftrl records how much a row is used.")
    lists = _row_of(
        hot,
        _ranking("Largest movers", "Since the version before", "Distance", figures.movers),
        _ranking("Largest rows", "By norm", "Norm", figures.largest),
    )
    return tag(
        "details",
        tag("summary", tag("b", tag("bdi", name)), tag("span", " · ".join(facts), class_="muted")),
        tag(
            "div", _row_of(_norms(figures.histogram), *_drift(figures.drift)), id=f"table-{number}"
        ),
        lists,
        **({"open": ""} if number < _OPEN_TABLES else {}),
    )


def _page(store: Inspection, figures: dict[str, TableFigures]) -> str:
    folder = Path(store.folders[0]).resolve()
    title = (folder if len(store.folders) == 1 else folder.parent).name
    shown = next(kept for kept in store.versions if kept.version == store.version)
    facts = ["EmberVault store", f"version {shown.version}", shown.name, format_time(shown.time)]
    facts += [f"{store.shards} shards by {store.partition}"] if store.shards > 1 else []
    body = tag(
        "body",
        tag("h1", title),
        tag("p", " · ".join(filter(None, facts)), class_="muted"),
        _tiles(store),
        _row_of(_growth(store), _disk_use(store)),
        _versions(store),
        tag("h2", "Tables"),
        _overview(store, figures),
        *(
            _table(i, name, info, figures[name])
            for i, (name, info) in enumerate(store.tables.items())
        ),
    )
    head = tag("head", _HEAD, tag("title", f"{title} · EmberVault"), tag("style", Html(STYLE)))
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"


def write_report(
    location: Location,
    file: FilePath,
    version: VersionKey = None,
    *,
    force: bool = False,
    progress: Progress = no_progress,
) -> Inspection:
    """Write one HTML page that needs no network and runs no script. Returns what it is about."""
    folders = find_folders(location)
    with new_file(Path(file), force) as draft, open_shards(folders, version) as shards:
        catalog = catalog_of(shards)
        store = describe(catalog, shards.cut.version)
        figures, done = {}, 0
        total = sum(table.rows for table in store.tables.values())
        for name, table in store.tables.items():
            figures[name] = table_figures(
                shards, catalog, name, part_of(progress, done, table.rows, total)
            )
            done += table.rows
        draft.write_text(_page(store, figures), encoding="utf-8")
    return store
