"""Liveness files, which last exactly as long as a process holds them: for leases, sessions and coordinators.

Each is a small JSON file whose flock proves that its holder lives. They therefore need no message
when a process dies, and survive any coordinator.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from raywei.cluster import ray_private
from raywei.store import files
from raywei.store.locks import FileLock, is_locked


class LiveRecord(NamedTuple):
    name: str
    facts: dict[str, Any]  # the holder's own, and host, pid, program, job and since


class LivenessFile(FileLock):
    def __init__(self, folder: str, prefix: str, facts: dict[str, Any], *, inheritable: bool) -> None:
        self.fd = -1
        self.name = f"{prefix}.{files.new_id()}"
        self._path = f"{folder}/{self.name}"
        super().__init__(files.create(self._path), inheritable=inheritable)
        program = os.path.basename(sys.argv[0]) if sys.argv else ""
        process = {"host": socket.gethostname(), "pid": os.getpid(), "program": program, "job": ray_private.job_id()}
        record = {**facts, **process, "since": time.time()}
        # Nobody probes an empty file, so this lock is free, and no sweep can come between.
        self.try_lock(exclusive=True)
        files.write_all(self.fd, json.dumps(record).encode(), 0)

    def release(self) -> None:
        if self.fd >= 0:
            super().release()
            with contextlib.suppress(OSError):
                if not is_locked(self._path, exclusively=True):  # else another of the forks still holds it
                    os.unlink(self._path)


def live_records(
    folder: str, prefix: str = "", *, sweep: bool = True, known: Mapping[str, LiveRecord] | None = None
) -> list[LiveRecord]:
    """The live records whose names start with `prefix`. `sweep` removes those of dead processes."""
    found = []
    for name in files.list_folder(folder):
        if not name.startswith(prefix):
            continue
        path = f"{folder}/{name}"
        with contextlib.suppress(FileNotFoundError, ValueError):
            status = os.stat(path)
            if status.st_size and is_locked(path, exclusively=True):
                found.append((known or {}).get(name) or LiveRecord(name, json.loads(files.read_bounded(path))))
            elif sweep and (status.st_size or time.time() - status.st_mtime > files.ABANDONED_SECONDS):
                with contextlib.suppress(OSError):
                    os.unlink(path)
    return found
