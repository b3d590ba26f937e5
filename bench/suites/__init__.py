"""Each module here that does not start with `_` is a suite.

Its docstring is its title and introduction in docs/performance.md. Its `PARTS` maps names to
functions that take a `Run` and yield `Cell`s. A part runs in a process of its own, takes a minute
or two at most, and raises if a result that it timed is wrong.
"""

import importlib
import pkgutil
from types import ModuleType


def names() -> list[str]:
    """The suites, found without importing them."""
    return [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]


def load(name: str) -> ModuleType:
    """Import a suite."""
    return importlib.import_module(f"{__name__}.{name}")
