"""How much memory the process may use."""

import contextlib
import os
from pathlib import Path

CACHE_SHARE = 0.5


def default_cache_bytes() -> int:
    """Half of the machine's memory, or of the least limit that a control group sets."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers in ("", "memory"):
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                for level in (Path(group), *Path(group).parents):
                    with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                        limit = Path(f"/sys/fs/cgroup/{controllers}{level}/{name}").read_text()
                        limits.append(int(limit))
    return int(min(limits) * CACHE_SHARE)
