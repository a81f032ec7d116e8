"""Which artifacts were used least recently, without looking at all of them.

A file lists the keys by their last use when it was written, the oldest at its end. Whatever has been used or published
since is newer than every entry that still holds. So the order stays exact, and is renewed only when it runs out.
"""

from __future__ import annotations

import contextlib
import os
import struct
from collections.abc import Generator

from raywei.common.progress import ProgressTask
from raywei.store import files
from raywei.store.keys import is_key
from raywei.store.paths import MARKER, StorePaths

_ENTRY = struct.Struct("32sd")  # a key, and its last use


def last_used(paths: StorePaths, key: str) -> float:
    return max(files.modified(paths.artifact_lock(key)), files.modified(f"{paths.artifact(key)}/{MARKER}"))


def sort_all(paths: StorePaths) -> list[str]:
    """Return every unpinned key, the least recently used first, and save that order if the disk has room."""
    uses, task = [], ProgressTask("Measuring the store")
    for key in filter(is_key, {*files.list_folder(paths.artifacts)} - {*files.list_folder(paths.pins)}):
        uses.append((last_used(paths, key), key))
        task.advance()
    uses.sort()
    entries = (_ENTRY.pack(bytes.fromhex(key), used) for used, key in reversed(uses))
    with contextlib.suppress(OSError):
        files.write_atomic(paths.recency, b"".join(entries), durable=False, mode=0o600)
    return [key for _, key in uses]


def oldest_first(paths: StorePaths) -> Generator[str, None, None]:
    """Yield every unpinned key, the least recently used first. Close the generator when you have had enough."""
    seen = set()
    with contextlib.suppress(OSError), contextlib.closing(_saved(paths)) as saved:
        for key in saved:
            if key not in seen:
                seen.add(key)
                yield key
    yield from (key for key in sort_all(paths) if key not in seen)


def _saved(paths: StorePaths) -> Generator[str, None, None]:
    """Yield the saved entries that are still valid, and drop the others from the file as they are read."""
    with open(paths.recency, "r+b", buffering=0) as file:
        fd, holding = file.fileno(), []
        end = os.fstat(fd).st_size // _ENTRY.size * _ENTRY.size
        try:
            while end and len(entry := os.pread(fd, _ENTRY.size, end - _ENTRY.size)) == _ENTRY.size:
                end -= _ENTRY.size
                digest, used = _ENTRY.unpack(entry)
                is_evictable = os.path.lexists(paths.artifact(key := digest.hex())) and not os.path.lexists(
                    paths.pin(key)
                )
                if is_evictable and last_used(paths, key) == used:
                    holding.append(entry)
                    yield key
        finally:
            files.write_all(fd, b"".join(reversed(holding)), end)
            file.truncate(end + len(holding) * _ENTRY.size)
