"""The Python environments that peers run in. Each is made when it is first needed."""

import os
import subprocess
import sys
import venv
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Environment:
    """`installs` holds the arguments of each `pip install`. With none, it is the runner's own."""

    name: str
    installs: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)

    def python(self) -> str:
        """The interpreter, in a folder under `$EMBERVAULT_BENCH_ENVS` (default: .venv-bench)."""
        if not self.installs:
            return sys.executable
        folder = Path(os.environ.get("EMBERVAULT_BENCH_ENVS", ROOT / ".venv-bench"), self.name)
        python, receipt = str(folder / "bin" / "python"), folder / "installed.txt"
        wanted = "\n".join(self.installs)
        if not receipt.exists() or receipt.read_text() != wanted:
            print(f"  installing {self.name} in {folder}", flush=True)
            venv.create(folder, with_pip=True, symlinks=True)
            for arguments in self.installs:
                command = [python, "-m", "pip", "install", "--quiet", *arguments.split()]
                subprocess.run(command, check=True)
            receipt.write_text(wanted)
        return python

    def process_variables(self) -> dict[str, str]:
        """The whole environment of a process that runs here, and can import `bench`."""
        quiet = {"TF_CPP_MIN_LOG_LEVEL": "3"}
        return {**quiet, **os.environ, "PYTHONPATH": str(ROOT), **self.variables}


# Peers get huge pages, and keep freed buffers so that no step faults them in again.
TUNED_MALLOC = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0"
    ":glibc.malloc.trim_threshold=2000000000"
}

OURS = Environment("ours")

# TFRA supports no later TensorFlow, and on later ones `unsorted_segment_sum` is slower.
TF216 = Environment(
    "tf216",
    ("tensorflow==2.16.2 tf-keras==2.16.0 tensorflow-recommenders-addons==0.8.1",),
    {**TUNED_MALLOC, "TF_USE_LEGACY_KERAS": "1"},
)
FBGEMM = Environment(
    "fbgemm",
    ("torch==2.13.0 numpy", "--no-deps fbgemm-gpu-cpu==1.8.0"),
    {**TUNED_MALLOC, "THP_MEM_ALLOC_ENABLE": "1"},
)
# LMDB ran slower with the tuned allocator.
LMDB = Environment("key-value", ("lmdb rocksdict numpy scipy",))
ROCKSDB = Environment(LMDB.name, LMDB.installs, TUNED_MALLOC)
