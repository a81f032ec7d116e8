"""The digests by which the Hub names files, so that a model and a copy of it get one key."""

import hashlib
import os
from collections.abc import Callable
from io import FileIO

from raywei.common.hashing import digest
from raywei.sources.folder import unreadable

THREADS = min(8, len(os.sched_getaffinity(0)))
SHA256, GIT_SHA1 = "sha256", "git-sha1"

_READ_BYTES = 1 << 20


def hash_bytes(data: bytes, algorithm: str) -> str:
    if algorithm == GIT_SHA1:
        return f"{algorithm}:" + hashlib.sha1(b"blob %d\0%b" % (len(data), data), usedforsecurity=False).hexdigest()
    return f"{algorithm}:{hashlib.sha256(data).hexdigest()}"


def hash_file(file: FileIO, algorithm: str, advance: Callable[[int], None]) -> str:
    """Return a digest such as "sha256:<hex>". `advance` gets each chunk's size, and may raise to stop the work."""
    hasher = None
    if algorithm == GIT_SHA1:  # how the Hub names the small files that are not in LFS
        hasher = hashlib.sha1(b"blob %d\0" % os.fstat(file.fileno()).st_size, usedforsecurity=False)
    buffer = memoryview(bytearray(_READ_BYTES))
    try:
        file.seek(0)
        return f"{algorithm}:{digest((buffer[:n] for n in iter(lambda: file.readinto(buffer), 0)), advance, hasher)}"
    except OSError as fault:
        raise unreadable(str(file.name), fault) from None
