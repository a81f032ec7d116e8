"""The digests by which the Hub names files, so that a model and a copy of it get one key."""

import hashlib
import os
from collections.abc import Callable
from io import FileIO

from raywei.sources.folder import unreadable

THREADS = min(8, len(os.sched_getaffinity(0)))
SHA256, GIT_SHA1 = "sha256", "git-sha1"

_READ_BYTES = 1 << 20


def hash_file(file: FileIO, algorithm: str, advance: Callable[[int], None]) -> str:
    """A digest such as "sha256:<hex>". `advance` hears of each piece, and may raise to stop the work."""
    digest = hashlib.sha256()
    if algorithm == GIT_SHA1:  # how the Hub names the small files that are not in LFS
        digest = hashlib.sha1(b"blob %d\0" % os.fstat(file.fileno()).st_size, usedforsecurity=False)
    buffer, position = memoryview(bytearray(_READ_BYTES)), 0
    try:
        while count := os.preadv(file.fileno(), [buffer], position):
            digest.update(buffer[:count])
            position += count
            advance(count)
    except OSError as fault:
        raise unreadable(str(file.name), fault) from None
    return f"{algorithm}:{digest.hexdigest()}"
