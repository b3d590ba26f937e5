"""How the commands and the report put a store's facts into words."""

import dataclasses
from datetime import UTC, datetime
from typing import Any


def describe_settings(settings: Any) -> str:
    """An optimizer, initializer or life cycle, as the call that makes it, less its defaults."""
    if settings is None:
        return "none"
    shown = []
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if value != field.default or field.name == "learning_rate":
            text = describe_settings(value) if dataclasses.is_dataclass(value) else value
            shown.append(f"{field.name}={f'{text:g}' if isinstance(text, float) else text}")
    return f"{type(settings).__name__}({', '.join(shown)})"


def format_time(seconds: float) -> str:
    """A checkpoint's time."""
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def counted(count: int, noun: str) -> str:
    """Such as `1 row` and `2,000 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(items: Any, most: int = 10) -> str:
    """The first few of a list or array, and how many more there are."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return (", ".join(map(str, items[:most])) or "none") + more
