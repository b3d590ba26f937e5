import json
import subprocess
import sys

import numpy as np
import pytest
import typer
from support.command import run

from embervault.storage import CorruptionError, StorageError, StoreLockedError
from embervault.tools import cli, console
from embervault.tools.options import parse_size


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "embervault.tools", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and "train" in done.stdout
    assert not imported & {"numpy", "pyarrow", "tensorflow", "grpc", "rich.console"}


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (CorruptionError("log is cut"), 1, "log is cut"),
        (ValueError("two\nlines \x1b[31m"), 2, r"two lines \x1b[31m"),
        (FileNotFoundError(2, "No such file", "a.csv"), 2, "a.csv: No such file"),
        (StoreLockedError("busy"), 3, "busy"),
        (StorageError("closed"), 4, "closed"),
        (OSError("disk full"), 4, "disk full"),
        (ModuleNotFoundError("needs an extra"), 5, "needs an extra"),
    ],
)
def test_a_failure_is_one_line_and_a_code(monkeypatch, error, code, message):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(cli, "build_app", lambda _: fail)
    outcome = run("anything")
    assert (outcome.code, outcome.out, outcome.err) == (code, "", f"error: {message}\n")


def test_an_unknown_command_is_a_usage_error():
    outcome = run("trian")
    assert outcome.code == 2 and "trian" in outcome.err


def test_sizes():
    sizes = {"4096": 4096, "512MiB": 2**29, "1.5 g": 3 * 2**29, "2GB": 2 * 10**9, "7B": 7}
    assert {text: parse_size(text) for text in sizes} == sizes
    for text in "", "-1", "lots", "1,5G", "3iB":
        with pytest.raises(typer.BadParameter):
            parse_size(text)


def test_json_is_strict_and_exact(capsys):
    console.print_json({"ids": np.array([2**53 + 1]), "rows": np.array([np.nan, 0.5])})
    assert json.loads(capsys.readouterr().out) == {"ids": [2**53 + 1], "rows": ["nan", 0.5]}


def test_a_table_keeps_text_as_text(capsys):
    console.print_table([["[red]\x1b", 5], ["表", 120]], ["name", "rows"], right=[1])
    assert capsys.readouterr().out == "name       rows\n[red]\\x1b     5\n表          120\n"
