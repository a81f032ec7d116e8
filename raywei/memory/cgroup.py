"""How much memory this process may use."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIPS = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


def memory_limit() -> int:
    """The host's memory, or the lowest limit of this process's cgroup and its ancestors."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _limit_files():
        with contextlib.suppress(OSError, ValueError):  # no such level is mounted, or its limit is "max"
            limits.append(int(file.read_text()))
    return min(limits)


def _limit_files() -> Iterator[Path]:
    """Yield the limit files of cgroup v2 and v1, for each ancestor. A container sees its own at the mount's top."""
    for line in os.fsdecode(MEMBERSHIPS.read_bytes()).splitlines() if MEMBERSHIPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            if not controllers:
                yield MOUNT / level / "memory.max"
            elif "memory" in controllers.split(","):
                yield MOUNT / controllers / level / "memory.limit_in_bytes"
