"""What has been learnt about sources, kept in the store so that a warm start need not look again."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from raywei.contracts.failures import HostWeightError
from raywei.store import files, locks

Once = Callable[[str, Callable[[], Any]], Any]


class Memo:
    """Best effort: with no folder, or a failing disk, it only forgets."""

    def __init__(self, folder: str | None, timeout: float, once: Once | None = None) -> None:
        self._folder, self._timeout, self._once = folder, timeout, once
        self.used: dict[str, Any] = {}  # which another node's memo can `adopt`

    def get(self, *topic: object) -> Any:
        name = _name(topic)
        value = files.read_note(f"{self._folder}/{name}") if self._folder else None
        if value is not None:
            self.used[name] = value
        return value

    def put(self, *topic: object, value: object) -> None:
        self.adopt({_name(topic): value})

    def adopt(self, notes: Mapping[str, Any]) -> None:
        self.used |= notes
        for name, value in notes.items() if self._folder else ():
            files.write_note(f"{self._folder}/{name}", value)

    def share(self, *topic: object, compute: Callable[[], Any]) -> Any:
        """Have one process in the cluster work out a topic that means the same on every node."""
        return self._once(_name(topic), compute) if self._once else compute()

    @contextlib.contextmanager
    def turn(self, *topic: object) -> Iterator[Callable[[], None]]:
        """Let one process at a time work a topic out. It calls what is yielded as it makes progress."""
        lock = None
        if self._folder:
            with contextlib.suppress(OSError, HostWeightError):
                files.make_folder(self._folder)
                lock = locks.acquire(f"{self._folder}/{_name(topic)}.lock", exclusive=True, timeout=self._timeout)
        with lock or contextlib.nullcontext():
            yield lock.beat if lock else lambda: None


def _name(topic: tuple[object, ...]) -> str:
    return hashlib.sha256(ascii(topic).encode()).hexdigest()
