"""The package as users get it: built from its sdist, and installed outside the checkout."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
CORE_JOB = """
from embervault.storage import SGD, Store, Zeros
with Store("run") as store:
    store.table("t", 2, optimizer=SGD(1.0), initializer=Zeros()).push([5], [[1, 2]])
"""


def test_the_core_works_alone_and_a_missing_extra_says_what_to_install(tmp_path):
    def run(*command, cwd=tmp_path, check=True):
        ran = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
        assert (ran.returncode == 0) == check, ran.stderr
        return ran.stdout + ran.stderr

    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", tmp_path, cwd=ROOT)
    run(sys.executable, "-m", "venv", "clean")
    python, command = tmp_path / "clean/bin/python", tmp_path / "clean/bin/embervault"
    run(python, "-m", "pip", "install", *tmp_path.glob("*.tar.gz"))

    run(python, "-c", CORE_JOB)
    assert "-2" in run(command, "get", "run", "t", "5")
    run(command, "verify", "run")
    for extra, *arguments in [
        ("tensorflow", command, "train", "--store", "other"),
        ("tensorflow", python, "-c", "import embervault.tfbridge"),
        ("ps", command, "serve", "shard", "--port", "0"),
        ("files", command, "export", "run", "t", "t.parquet"),
        ("lmdb", python, "-c", "from embervault.storage import *; Store('l', backend='lmdb')"),
    ]:
        assert f"'{extra}' extra" in run(*arguments, check=False)
