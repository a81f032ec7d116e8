"""Progress of long work. It feeds both progress bars and the heartbeats that keep waiters patient."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listeners: ContextVar[tuple[Callable[[ProgressTask], None], ...]] = ContextVar("raywei_progress", default=())


class ProgressTask:
    """A piece of work, counted in bytes. Any thread may advance it; the creator's listeners hear.

    With `where`, it is only waited for: it mirrors work on that host, or "" if that is not known.
    """

    def __init__(self, label: str, total: int = 0, *, where: str | None = None) -> None:
        self.where = where
        self.label = label
        self.total = total
        self.done = 0
        self._listeners = _listeners.get()
        self._lock = threading.Lock()

    def advance(self, nbytes: int = 0) -> None:
        """Count finished bytes. With none, it only shows that the work is alive."""
        with self._lock:
            self.done += nbytes
        for listener in self._listeners:
            listener(self)


@contextmanager
def listening(listener: Callable[[ProgressTask], None]) -> Iterator[None]:
    """Hear of every task that is created inside the block."""
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


def readable_progress(label: str, done: int, total: int) -> str:
    return f"{label}: {readable_size(done)} of {readable_size(total)}" if total else label


def readable_size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"
