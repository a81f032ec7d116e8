"""The one loop that hashes bytes. Its callers differ in how they read them."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any


def digest(chunks: Iterable[bytes | memoryview], advance: Callable[[int], None], hasher: Any = None) -> str:
    """Return the hex digest, by default SHA-256. `advance` gets each chunk's size, and may sleep or raise."""
    hasher = hasher or hashlib.sha256()
    for chunk in chunks:
        hasher.update(chunk)
        advance(len(chunk))
    return str(hasher.hexdigest())


def slices(data: memoryview, size: int) -> Iterator[memoryview]:
    return (data[start : start + size] for start in range(0, len(data), size))
