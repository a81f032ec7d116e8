"""The deadline of a wait, counted from the last progress."""

import logging
import time
from collections.abc import Callable

from raywei.contracts.progress import Task

log = logging.getLogger("raywei")

_LONGEST_PAUSE = 0.05
_FIRST_NOTICE = 10.0


class Notices:
    """Says what a long wait is for: after 10 s, and then ever less often."""

    def __init__(self) -> None:
        self._started, self._next = time.monotonic(), _FIRST_NOTICE

    def give(self, awaited: Callable[[], str]) -> None:
        waited = time.monotonic() - self._started
        if waited >= self._next:
            log.warning("raywei has waited %.0f s for %s.", waited, awaited())
            self._next = min(3 * self._next, self._next + 120)


class Patience:
    """One wait. Poll, tell it what you saw, and `pause()` until it has `expired`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._progressed = time.monotonic()
        self._seen: object = None
        self._pause = 0.001
        self._notices = Notices()

    @property
    def expired(self) -> bool:
        return time.monotonic() - self._progressed >= self._seconds

    def observe(self, progress: object) -> None:
        """Restart the clock if `progress` differs from what was last seen."""
        if progress != self._seen:
            self._seen, self._progressed = progress, time.monotonic()

    def pause(self, awaited: Callable[[], str]) -> None:
        """Sleep a little. This wait has its own deadline, so those who wait for this process need not give up."""
        self._notices.give(awaited)
        Task("Waiting", where="").advance()
        time.sleep(self._pause)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
