"""The deadline of a wait, counted from the last progress."""

import concurrent.futures
import logging
import math
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any, TypeVar

from raywei.common.progress import ProgressTask

log = logging.getLogger("raywei")

T = TypeVar("T")

_LONGEST_PAUSE = 0.05
_SIGN_SECONDS = 0.2
_FIRST_NOTICE = 10.0


class WaitLogger:
    """Says what a long wait is for: after 10 s, and then ever less often."""

    def __init__(self) -> None:
        self._started, self._next = time.monotonic(), _FIRST_NOTICE

    def give(self, awaited: Callable[[], str]) -> None:
        waited = time.monotonic() - self._started
        if waited >= self._next:
            log.warning("raywei has waited %.0f s for %s.", waited, awaited())
            self._next = min(3 * self._next, self._next + 120)


class Deadline:
    """One wait. Poll, tell it what you saw, and `pause()` until it has `expired`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._progressed = time.monotonic()
        self._seen: object = None
        self._pause = 0.001
        self._wait_logger = WaitLogger()

    @property
    def expired(self) -> bool:
        return time.monotonic() - self._progressed >= self._seconds

    def observe(self, progress: object) -> None:
        """Restart the clock if `progress` differs from what was last seen."""
        if progress != self._seen:
            self._seen, self._progressed = progress, time.monotonic()

    def pause(self, awaited: Callable[[], str]) -> None:
        """Sleep a little. This wait has its own deadline, so those who wait for this process need not give up."""
        self._wait_logger.give(awaited)
        ProgressTask("Waiting", where="").advance()
        time.sleep(self._pause)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)


def await_all(futures: Collection[Future[Any]], seconds: float) -> None:
    """Like `Patience.pause`, it shows that this process lives, or it would be blamed for another's silence."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        if not concurrent.futures.wait(futures, min(left, _SIGN_SECONDS)).not_done:
            return
        ProgressTask("Waiting", where="").advance()


def result_of(future: Future[T], seconds: float = math.inf) -> T:
    """Or TimeoutError. With no `seconds`, the future must have a deadline of its own."""
    await_all([future], seconds)
    try:
        return future.result(0)
    finally:
        del future  # or its error would hold it in a cycle, and with it the callers' frames, locks and leases
