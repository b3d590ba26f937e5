"""What Linux says of the machine and of this process."""

import os
import platform
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

THREADS = len(os.sched_getaffinity(0))


def _field(path: str, name: str) -> str | None:
    pairs = (line.partition(":") for line in Path(path).read_text().splitlines())
    return next((value.strip() for key, _, value in pairs if key.strip() == name), None)


def _bytes(path: str, name: str) -> int:
    return int((_field(path, name) or "0").removesuffix("kB")) * 1024


def memory(kind: str = "RssAnon", process: int | str = "self") -> int:
    """Bytes that a process holds: `RssAnon`, `VmRSS` (mapped files too) or its peak, `VmHWM`."""
    return _bytes(f"/proc/{process}/status", kind)


def bytes_read() -> int:
    """What this process has fetched from devices, past the page cache."""
    return int(_field("/proc/self/io", "read_bytes") or 0)


def disk_bytes(folder: Path) -> int:
    """The space that the files under `folder` take. They may come and go meanwhile."""
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_blocks * 512
    return total


@contextmanager
def sampling(measure: Callable[[], float], seconds: float) -> Iterator[list[float]]:
    """A list that gains a value of `measure` at intervals, and at the end of the block."""
    samples: list[float] = []
    ended = threading.Event()

    def sample() -> None:
        while not ended.wait(seconds):
            samples.append(measure())
        samples.append(measure())

    with ThreadPoolExecutor(1) as pool:
        sampler = pool.submit(sample)
        try:
            yield samples
        finally:
            ended.set()
        sampler.result()


def describe() -> str:
    """The hardware and the interpreter, in a line."""
    processor = _field("/proc/cpuinfo", "model name") or "CPU"
    gibibytes = _bytes("/proc/meminfo", "MemTotal") / 2**30
    return (
        f"{THREADS} cores of {processor} ({platform.machine()}), {gibibytes:.0f} GiB of memory, "
        f"Python {platform.python_version()}"
    )
