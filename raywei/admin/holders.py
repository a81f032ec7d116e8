"""Naming the job, actor and Serve replica that hold a lease. It is worked out when asked, so a load pays nothing."""

from __future__ import annotations

import contextlib

_MOST_ANCESTORS = 4


def ancestors_of(pid: int) -> list[int]:
    """Return the pids of a process's parent and of its parents in turn. Call it on that process's node."""
    found: list[int] = []
    with contextlib.suppress(OSError, IndexError, ValueError):
        while len(found) < _MOST_ANCESTORS:
            with open(f"/proc/{pid}/stat", "rb") as status:
                pid = int(status.read().rpartition(b")")[2].split()[1])
            if pid <= 1:
                break
            found.append(pid)
    return found
