"""What Linux says of the machine and of this process."""

import os
import platform
from pathlib import Path

THREADS = len(os.sched_getaffinity(0))


def _field(path: str, name: str) -> str | None:
    pairs = (line.partition(":") for line in Path(path).read_text().splitlines())
    return next((value.strip() for key, _, value in pairs if key.strip() == name), None)


def _bytes(path: str, name: str) -> int:
    return int((_field(path, name) or "0").removesuffix("kB")) * 1024


def memory(kind: str = "RssAnon") -> int:
    """Bytes that this process holds: `RssAnon`, `VmRSS` (mapped files too) or its peak, `VmHWM`."""
    return _bytes("/proc/self/status", kind)


def describe() -> str:
    """The hardware and the interpreter, in a line."""
    processor = _field("/proc/cpuinfo", "model name") or "CPU"
    gibibytes = _bytes("/proc/meminfo", "MemTotal") / 2**30
    return (
        f"{THREADS} cores of {processor} ({platform.machine()}), {gibibytes:.0f} GiB of memory, "
        f"Python {platform.python_version()}"
    )
