"""Frozen settings objects that check their arguments and are stored as JSON."""

import dataclasses
import math
from numbers import Integral, Real
from typing import Any, ClassVar, Self

INT64_MAX = 2**63 - 1


def check_number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    """Return `value` as a finite float in [low, high)."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    number = float(value)
    if not (math.isfinite(number) and low <= number < high):
        raise ValueError(f"{name} must be a finite number in [{low}, {high}), not {value}")
    return number


def check_integer(name: str, value: object, low: int = 0, high: int = INT64_MAX) -> int:
    """Return `value` as an int in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}")
    return int(value)


def check_name(what: str, name: object) -> str:
    """Return the name of a table, version or attachment."""
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a string, not {type(name).__name__}")
    if not 0 < len(name.encode()) <= 1024 or "\0" in name:
        raise ValueError(f"{what} must be 1 to 1024 bytes of text without NUL, not {name[:40]!r}")
    return name


@dataclasses.dataclass(frozen=True)
class Settings:
    """Base of optimizers, initializers and life cycles."""

    _kinds: ClassVar[dict[str, type["Settings"]]] = {}

    def __init_subclass__(cls) -> None:
        Settings._kinds.setdefault(cls.__name__, cls)

    def _number(self, name: str, low: float = -math.inf, high: float = math.inf) -> None:
        object.__setattr__(self, name, check_number(name, getattr(self, name), low, high))

    def _optional_integer(self, name: str, low: int, high: int = INT64_MAX) -> None:
        if (value := getattr(self, name)) is not None:
            object.__setattr__(self, name, check_integer(name, value, low, high))

    def to_json(self) -> dict[str, Any]:
        """The class name under `kind`, and the arguments."""
        return {"kind": type(self).__name__, **json_fields(self)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """The inverse of `to_json`."""
        kind = cls._kinds.get(stored.get("kind", ""))
        if kind is None or not issubclass(kind, cls):
            raise ValueError(f"unknown kind of {cls.__name__.lower()}: {stored.get('kind')!r}")
        return kind(**settings_fields({k: v for k, v in stored.items() if k != "kind"}))


def json_fields(instance: Any) -> dict[str, Any]:
    """A dataclass's fields, with nested settings as JSON."""
    values = {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
    return {k: v.to_json() if isinstance(v, Settings) else v for k, v in values.items()}


def settings_fields(stored: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `json_fields`."""
    return {k: Settings.from_json(v) if isinstance(v, dict) else v for k, v in stored.items()}
