"""The one way in which raywei runs work on threads.

`ThreadPoolExecutor` does not fit a library that loads weights. Its threads keep an interrupted process from
exiting, and it raises under a thread limit or once the main thread has returned. These threads are daemons, and
work that gets no thread runs in whoever waits for it.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_TICK_SECONDS = 0.2  # a signal that reaches another thread does not wake the main one, so it never sleeps longer


class Pending(Generic[T]):
    """Work from `start` or `start_all`. It sees the context variables of its creator, such as progress listeners."""

    def __init__(self, work: Callable[[], T]) -> None:
        self.has_thread = False
        self.done = False
        self._unclaimed: list[Callable[[], T]] = [functools.partial(contextvars.copy_context().run, work)]
        self._value: T
        self._errors: list[BaseException] = []
        # A bare lock, because Ctrl-C can leave the inner lock of an Event or a Future held for ever.
        self._running = threading.Lock()
        self._running.acquire()

    def wait(self, seconds: float = math.inf) -> bool:
        """Whether it has ended. If it got no thread it runs now, however long that takes."""
        if not self.has_thread:
            self._run(Exception)
        deadline = time.monotonic() + seconds
        while not self.done and (left := deadline - time.monotonic()) > 0:
            self._running.acquire(timeout=min(left, _TICK_SECONDS))
        return self.done

    def result(self) -> T:
        """Wait for its value. An error is raised only once: if kept, it would keep the caller's leases alive."""
        self.wait()
        if self._errors:
            raise self._errors.pop()
        return self._value

    def cancel(self) -> None:
        """Keep it from beginning. It then has no result."""
        with contextlib.suppress(IndexError):
            self._unclaimed.pop()
            self.done = True

    def _run(self, kept: type[BaseException]) -> None:
        try:
            work = self._unclaimed.pop()
        except IndexError:
            return
        try:
            self._value = work()
        except kept as fault:
            self._errors.append(fault)
        finally:
            del work
            self.done = True
            self._running.release()


def start_daemon(name: str, target: Callable[[], object]) -> threading.Thread | None:
    """For work that nobody waits for. Returns None, and runs nothing, where no thread can start."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError as fault:
        if "new thread" not in str(fault):  # Ctrl-C can break a lock inside `start`, and must not be lost
            raise fault.__context__ or fault from None
        return None
    return thread


def start(name: str, work: Callable[[], T]) -> Pending[T]:
    return start_all(name, [work], 1)[0]


def start_all(name: str, works: Iterable[Callable[[], T]], width: int) -> list[Pending[T]]:
    """Begin them in order, on at most `width` threads. Call `abandon` if their results are no longer wanted."""
    started = [Pending(work) for work in works]
    queue = started[::-1]

    def serve() -> None:
        with contextlib.suppress(IndexError):
            while True:
                queue.pop()._run(BaseException)

    try:
        threads = [start_daemon(name, serve) for _ in started[:width]]
    except BaseException:
        abandon(started, 0)
        raise
    for pending in started:
        pending.has_thread = any(threads)
    return started


def abandon(started: Sequence[Pending[Any]], seconds: float) -> None:
    """Cancel what has not begun, and give the rest `seconds` in all to end. What is stuck is left behind."""
    for pending in started:
        pending.cancel()
    deadline = time.monotonic() + seconds
    for pending in started:
        pending.wait(deadline - time.monotonic())
