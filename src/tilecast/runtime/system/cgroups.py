"""The control groups that limit this process. A limit on any group above its own holds for it too."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIPS = Path("/proc/self/cgroup")  # Lines of "number:controllers:path". Version 2 names no controllers.


def folders(controller: str = "") -> Iterator[Path]:
    """Those of version 2, or of one controller of version 1. A container may see only some of them."""
    own = "/"
    with suppress(OSError):
        for line in MEMBERSHIPS.read_text(errors="surrogateescape").splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = path
    group = Path(own.lstrip("/"))
    return (ROOT / controller / each for each in (group, *group.parents))


def cpu_quota() -> float:
    """In cores. Without a limit, version 2 says "max" and version 1 says -1."""
    sources = [[folder / "cpu.max"] for folder in folders()]
    sources += [[folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"] for folder in folders("cpu")]
    least = math.inf
    for files in sources:
        with suppress(OSError, ValueError):
            quota, period = (int(word) for file in files for word in file.read_text().split())
            if quota > 0:
                least = min(least, quota / period)
    return least
