"""HTML in which text stays text, and charts as inline SVG."""

import html
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from embervault.tools.console import safe

_HEIGHT = 190
_LEFT, _TOP, _BOTTOM, _RIGHT = 44, 10, 24, 14
_BAR_WIDTH_MAX = 56


class Html(str):
    """Markup. Every other value that goes into an element is escaped."""


def _escape(value: object) -> str:
    return value if isinstance(value, Html) else html.escape(safe(value))


def tag(name: str, *children: object, **attributes: object) -> Html:
    """An element. Write `class_` for class, and `text_anchor` for text-anchor."""
    pairs = (f' {k.rstrip("_").replace("_", "-")}="{_escape(v)}"' for k, v in attributes.items())
    return Html(f"<{name}{''.join(pairs)}>{''.join(map(_escape, children))}</{name}>")


def grid(header: Sequence[str], rows: Iterable[Sequence[object]], *, left: int = 1) -> Html:
    """A table whose first `left` columns are text, and the rest numbers."""

    def line(cell: str, values: Sequence[object]) -> Html:
        kinds = ["text"] * left + ["number"] * (len(values) - left)
        return tag("tr", *(tag(cell, v, class_=k) for v, k in zip(values, kinds, strict=True)))

    body = tag("tbody", *(line("td", row) for row in rows))
    return tag("div", tag("table", tag("thead", line("th", header)), body), class_="scroll")


def short(value: float) -> str:
    """A number for an axis, such as `1.5M`."""
    for size, suffix in (1e9, "G"), (1e6, "M"), (1e3, "k"):
        if size <= value < 1e12:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}"


class Bar(NamedTuple):
    """`parts` are stacked. `label` may be empty; `tip` shows under the pointer."""

    label: str
    parts: Sequence[float]
    tip: str


def _ticks(top: float, whole: bool) -> list[float]:
    rough = (top or 1) / 4
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * m for m in (1, 2, 5, 10) if power * m >= rough)
    step = max(step, 1) if whole else step
    return [step * i for i in range(math.ceil((top or 1) / step) + 1)]


def figure(value: float) -> str:
    """A number for a table: four digits, and no exponent for thousands."""
    return f"{value:,.0f}" if 1000 <= value < 1e12 else f"{value:.4g}"


def bar_chart(title: str, bars: Sequence[Bar], *, touching: bool = False, span: int = 330) -> Html:
    """Upright bars from zero. Bars that are `touching` are bins, labelled at their left edge."""
    whole = all(isinstance(part, int) for bar in bars for part in bar.parts)
    totals = [sum(bar.parts) for bar in bars]
    ticks = _ticks(max(filter(math.isfinite, totals), default=0), whole)
    floor, slot = _HEIGHT - _BOTTOM, (span - _LEFT - _RIGHT) / len(bars)
    scale = (floor - _TOP) / ticks[-1]
    width = slot - 1 if touching else min(slot * 0.7, _BAR_WIDTH_MAX)
    shapes = []
    for tick in ticks:
        y = round(floor - tick * scale, 1)
        shapes.append(tag("line", x1=_LEFT, x2=span - _RIGHT, y1=y, y2=y))
        shapes.append(tag("text", short(tick), x=_LEFT - 6, y=y + 4, text_anchor="end"))
    every = math.ceil(len(bars) / (5 if touching else span // 40))
    for i, bar in enumerate(bars):
        x, y = round(_LEFT + slot * (i + 0.5) - width / 2, 1), float(floor)
        stack = [tag("title", bar.tip)]
        for series, part in enumerate(bar.parts):
            height = max(min(part, ticks[-1]) * scale, 1) if part else 0  # Small is not nothing.
            y -= height
            size = {"width": f"{width:.1f}", "height": f"{height:.1f}"}
            stack.append(tag("rect", x=x, y=f"{y:.1f}", class_=f"s{series}", **size))
        shapes.append(tag("g", *stack))
        if i % every == 0:
            at = x if touching else round(x + width / 2, 1)
            shapes.append(tag("text", bar.label, x=at, y=_HEIGHT - 6, text_anchor="middle"))
    return tag("svg", *shapes, viewBox=f"0 0 {span} {_HEIGHT}", role="img", aria_label=title)


def legend(labels: Iterable[object]) -> Html:
    """The colours of a chart's stacked parts."""
    items = (tag("li", tag("i", class_=f"s{i}"), tag("bdi", text)) for i, text in enumerate(labels))
    return tag("ul", *items, class_="legend")


def shares(parts: Sequence[int]) -> Html:
    """One flat bar, divided in proportion."""
    pieces = (tag("i", class_=f"s{i}", style=f"flex:{n}") for i, n in enumerate(parts) if n)
    return tag("div", *pieces, class_="shares")


def card(title: str, caption: object, *content: object) -> Html:
    """A chart or table under its title."""
    return tag(
        "section", tag("h3", title), tag("p", caption, class_="muted"), *content, class_="card"
    )
