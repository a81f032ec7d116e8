"""What has been learnt about sources, kept in the store so that a warm start need not look again."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

from raywei.contracts.failures import HostWeightError
from raywei.store import files, locks


class Memo:
    """Best effort: with no folder, or a failing disk, it only forgets."""

    def __init__(self, folder: str | None, timeout: float) -> None:
        self._folder, self._timeout = folder, timeout

    def get(self, *topic: object) -> Any:
        return files.read_note(self._path(topic)) if self._folder else None

    def put(self, *topic: object, value: object) -> None:
        if self._folder:
            files.write_note(self._path(topic), value)

    @contextlib.contextmanager
    def turn(self, *topic: object) -> Iterator[Callable[[], None]]:
        """Let one process at a time work a topic out. It calls what is yielded as it makes progress."""
        lock = None
        if self._folder:
            with contextlib.suppress(OSError, HostWeightError):
                files.make_folder(self._folder)
                lock = locks.acquire(f"{self._path(topic)}.lock", exclusive=True, timeout=self._timeout)
        with lock or contextlib.nullcontext():
            yield lock.beat if lock else lambda: None

    def _path(self, topic: tuple[object, ...]) -> str:
        return f"{self._folder}/{hashlib.sha256(ascii(topic).encode()).hexdigest()}"
