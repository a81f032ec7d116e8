"""A domain's latest slow starts, so that `raywei status` can say where their time went."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from typing import Any

from raywei.store import files
from raywei.store.paths import StorePaths

_KEPT = 100
_PREFIX = "v1."
_PREWARM_PREFIX = "prewarm.v1."  # kept apart, so that a large prewarm pushes no real start out


def record_slow_load(paths: StorePaths, facts: dict[str, Any]) -> None:
    """Record a slow load, keeping the latest hundred. The record may be lost, as on a full disk."""
    folder, program = _folder(paths), os.path.basename(sys.argv[0]) if sys.argv else ""
    who = {"pid": os.getpid(), "program": program, "ended": time.time()}
    prefix = _PREWARM_PREFIX if facts.get("is_prewarm") else _PREFIX
    files.write_sidecar(f"{folder}/{prefix}{time.time_ns():020}.{files.new_id()[:8]}", facts | who)
    with contextlib.suppress(OSError):
        for name in _names(folder, prefix)[:-_KEPT]:
            files.remove_file(f"{folder}/{name}")


def slow_loads(paths: StorePaths) -> list[dict[str, Any]]:
    """Return the records of real starts and then those of prewarms, each the latest first."""
    folder = _folder(paths)
    names = [*_names(folder, _PREWARM_PREFIX), *_names(folder, _PREFIX)]
    return [sidecar for name in reversed(names) if (sidecar := files.read_sidecar(f"{folder}/{name}"))]


def _folder(paths: StorePaths) -> str:
    return f"{paths.own}/starts"


def _names(folder: str, prefix: str) -> list[str]:
    return [name for name in files.list_folder(folder) if name.startswith(prefix)]
