"""Outputs that appear whole or not at all, and replace nothing unasked."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _beside(path: Path, suffix: str) -> Path:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the folder {path.parent} does not exist")
    return path.with_name(f"{path.name[:50]}.{secrets.token_hex(4)}.{suffix}")


def _check_free(path: Path, force: bool) -> None:
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file; name a file to write")
    if path.exists() and not force:
        raise FileExistsError(f"{path} exists; pass --force to replace it")


@contextmanager
def new_file(path: Path, force: bool) -> Iterator[Path]:
    """Yield an empty draft, which durably becomes `path` if the block succeeds."""
    _check_free(path, force)
    path = path.resolve()
    draft = _beside(path, "partial")
    draft.touch(exist_ok=False)
    try:
        if path.exists():
            shutil.copymode(path, draft)
        yield draft
        _sync(draft)
        _check_free(path, force)
        draft.replace(path)
        _sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def is_vacant(path: Path) -> bool:
    """Whether nothing is at `path`, or only an empty folder."""
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


@contextmanager
def new_folder(path: Path, *, replace: bool = False) -> Iterator[Path]:
    """Yield an empty folder, which becomes `path` if the block succeeds.

    Unless `replace`, `path` must be vacant. The caller syncs the files that it writes.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft, old = _beside(path, "partial"), _beside(path, "old")
    draft.mkdir()
    try:
        yield draft
        _sync(draft)
        if replace and path.exists():
            path.rename(old)
        draft.rename(path)
        _sync(path.parent)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
