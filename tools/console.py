"""What commands print: results on standard output, notes and progress on standard error."""

import enum
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager


class ExitCode(enum.IntEnum):
    """How a command ended."""

    OK = 0
    DAMAGE = 1  # stored data is damaged
    BAD_INPUT = 2  # an argument or an input file is wrong
    LOCKED = 3  # another writer has the store
    FAILED = 4  # the disk, the network or another process failed
    MISSING_EXTRA = 5


def safe(text: object) -> str:
    """`text` with control characters spelled out, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def say(text: object = "") -> None:
    """Print one line of the result."""
    print(safe(text), flush=True)


def note(text: object) -> None:
    """Print one line that is not part of the result."""
    print(safe(text), file=sys.stderr, flush=True)


def format_size(size: float) -> str:
    """Bytes as people read them, such as `1.5 MiB`."""
    for unit in "B", "KiB", "MiB", "GiB", "TiB":
        if abs(size) < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars
        return _plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no number for it
    return value


def print_json(value: object) -> None:
    """Print one line of strict JSON. Integers stay exact; NaN and infinities become strings."""
    print(json.dumps(_plain(value), default=str), flush=True)


def print_table(
    rows: Iterable[Sequence[object]], header: Sequence[str] = (), *, right: Iterable[int] = ()
) -> None:
    """Print aligned columns, never cut or wrapped. Columns numbered in `right` align right."""
    from rich.cells import cell_len

    lines = [[safe(cell) for cell in row] for row in ([header, *rows] if header else rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    to_right = set(right)
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = [gaps[i] + cell if i in to_right else cell + gaps[i] for i, cell in enumerate(line)]
        print("  ".join(cells).rstrip())


@contextmanager
def progress(description: str, total: float | None = None) -> Iterator[Callable[..., None]]:
    """A bar, if standard error is a terminal. Yields `update(done, total=None, status=None)`."""
    if not sys.stderr.isatty():
        yield lambda *_, **__: None
        return
    from rich import console
    from rich import progress as bars

    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.fields[status]}", markup=False),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task(safe(description), total=total, status="")

        def update(done: float, total: float | None = None, status: str | None = None) -> None:
            bar.update(task, completed=done, total=total)
            if status is not None:
                bar.update(task, status=safe(status))

        yield update
