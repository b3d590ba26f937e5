"""One module for each file format. A new module here is a new format.

A module defines `SUFFIXES`; `read(path, ReadOptions) -> Incoming`; and, if the format is written
too, `write(path, Outgoing)`. `HOLDS_STATE = False` says that it has no place for optimizer state,
and `COMPRESSIBLE = True` that its files may end in `.gz` and the like. All of them are imported
together, so each imports its libraries inside its functions.
"""

import importlib
import pkgutil
from pathlib import Path
from types import ModuleType

CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}


def all_formats() -> dict[str, ModuleType]:
    """The modules by name."""
    names = (module.name for module in pkgutil.iter_modules(__path__))
    return {name.replace("_", "-"): importlib.import_module(f"{__name__}.{name}") for name in names}


def name_of(module: ModuleType) -> str:
    """What `--format` calls a format."""
    return module.__name__.rpartition(".")[2].replace("_", "-")


def compression_of(path: Path) -> str | None:
    """The codec that a file's name asks for."""
    return CODECS.get(path.suffix.lower())


def suffix_of(path: Path) -> str:
    """The part of a file's name that gives its format."""
    return (path.with_suffix("") if compression_of(path) else path).suffix.lower()


def find_format(path: Path, name: str | None, job: str) -> ModuleType:
    """The format called `name`, or else the one for the file's suffix. `job` is read or write."""
    able = {name: module for name, module in all_formats().items() if hasattr(module, job)}
    if name is not None:
        found = able.get(name.lower())
    else:
        found = next((m for m in able.values() if suffix_of(path) in m.SUFFIXES), None)
    if found is None:
        choices = ", ".join(f"{own} ({' '.join(m.SUFFIXES)})" for own, m in able.items())
        asked = f"the format {name}" if name else f"{path}: end its name so, or pass --format"
        raise ValueError(f"cannot {job} {asked}. The formats are {choices}")
    if compression_of(path) and not getattr(found, "COMPRESSIBLE", False):
        raise ValueError(f"{path}: {name_of(found)} files cannot be compressed as {path.suffix}")
    return found
