"""What some tests need of the machine. `.ci/run` installs it all, so nothing skips in CI."""

import ctypes.util
import functools
import os
import shutil
import subprocess

import pytest


@functools.cache
def _is_present(what):
    if what == "libpmem2":
        return bool(ctypes.util.find_library("pmem2"))
    if what == "namespaces":
        command = ["unshare", "--map-root-user", "--net", "--mount", "true"]
        return (
            _is_present("unshare") and not subprocess.run(command, capture_output=True).returncode
        )
    return bool(shutil.which(what))


def needs(*things):
    """Each is "libpmem2", "namespaces" (the right to make them), or a program."""
    if missing := [what for what in things if not _is_present(what)]:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"this machine lacks {', '.join(missing)}")
