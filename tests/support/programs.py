"""Running a module of this folder as a program."""

import os
import subprocess
import sys
from pathlib import Path


def start(module, *arguments, before=(), variables=None):
    """`before` is a command that runs the interpreter, such as `unshare`."""
    return subprocess.Popen(
        [*before, sys.executable, "-P", "-m", f"support.{module}", *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])} | (variables or {}),
    )


def run(module, *arguments, **options):
    """Its output. It must succeed."""
    with start(module, *arguments, **options) as process:
        try:
            output, _ = process.communicate()
        finally:
            process.kill()
    assert process.returncode == 0, f"exit code {process.returncode}:\n{output}"
    return output
