"""The `embervault` command: finds the subcommands, and turns failures into messages."""

import importlib
import os
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import typer

from embervault.tools import commands
from embervault.tools.console import ExitCode, note


def build_app(only: str | None = None) -> typer.Typer:
    """The application, with just the subcommand `only` if there is one of that name."""
    # Rich's help formatter would take most of the time that `--help` may take.
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )

    @app.callback()
    def embervault() -> None:
        """Train on, look inside, move and serve stores of embedding tables."""

    found = (module.name for module in pkgutil.iter_modules(commands.__path__))
    modules = {name.rstrip("_"): name for name in found if not name.startswith("_")}
    for name in [only] if only is not None and only in modules else modules:
        module = importlib.import_module(f"{commands.__name__}.{modules[name]}")
        settings = getattr(module, "CONTEXT_SETTINGS", None)
        app.command(name, context_settings=settings)(getattr(module, modules[name]))
    return app


def exit_code_of(error: BaseException) -> ExitCode | None:
    """The code for a failure that a user can act on; `None` for a fault of ours."""
    from embervault.storage.errors import CorruptionError, StorageError, StoreLockedError

    bad_paths = FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError
    codes: list[tuple[tuple[type[BaseException], ...], ExitCode]] = [
        ((CorruptionError,), ExitCode.DAMAGE),
        ((StoreLockedError,), ExitCode.LOCKED),
        ((ValueError, TypeError, *bad_paths), ExitCode.BAD_INPUT),
        ((StorageError, OSError, MemoryError), ExitCode.FAILED),
        ((ModuleNotFoundError,), ExitCode.MISSING_EXTRA),
    ]
    return next((code for kinds, code in codes if isinstance(error, kinds)), None)


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    return " ".join(str(error).splitlines()) or type(error).__name__


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run one command line, and exit with its code."""
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    app = build_app(arguments[0] if arguments else None)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            app(arguments, prog_name="embervault")
    except Exception as error:
        code = exit_code_of(error)
        if code is None or os.environ.get("EMBERVAULT_TRACEBACK"):
            raise
        note(f"error: {_describe(error)}")
        sys.exit(code)
    sys.exit(ExitCode.OK)
