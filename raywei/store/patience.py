"""The deadline of a wait, counted from the last progress."""

import logging
import time
from collections.abc import Callable

log = logging.getLogger("raywei")

_LONGEST_PAUSE = 0.05
_FIRST_NOTICE = 10.0


class Patience:
    """One wait. Poll, tell it what you saw, and `pause()` until it has `expired`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._started = self._progressed = time.monotonic()
        self._seen: object = None
        self._pause = 0.001
        self._next_notice = _FIRST_NOTICE

    @property
    def expired(self) -> bool:
        return time.monotonic() - self._progressed >= self._seconds

    def observe(self, progress: object) -> None:
        """Restart the clock if `progress` differs from what was last seen."""
        if progress != self._seen:
            self._seen, self._progressed = progress, time.monotonic()

    def pause(self, awaited: Callable[[], str]) -> None:
        """Sleep a little. In a long wait, say now and then what is awaited."""
        waited = time.monotonic() - self._started
        if waited >= self._next_notice:
            log.warning("raywei has waited %.0f s for %s.", waited, awaited())
            self._next_notice *= 3
        time.sleep(self._pause)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
