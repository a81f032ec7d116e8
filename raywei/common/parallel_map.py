"""Work on several files at once, which ends promptly when its caller fails or is interrupted."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

from raywei.common import threads
from raywei.common.progress import ProgressTask

T = TypeVar("T")
Advance = Callable[[int], None]

_CLEANUP_SECONDS = 0.5  # in which a download that is still moving removes its partial file


class _AbandonedError(BaseException):
    """Not an Exception, so that nothing takes it for a fault and retries."""


def for_each(names: Sequence[str], work: Callable[[str, Advance], T], width: int, task: ProgressTask) -> list[T]:
    """`work` reports its bytes through its second argument, which raises once the results are no longer wanted."""
    is_abandoned = False

    def advance(nbytes: int) -> None:
        if is_abandoned:
            raise _AbandonedError
        task.advance(nbytes)

    started = []
    try:
        started = threads.start_all("raywei-source", [functools.partial(work, name, advance) for name in names], width)
        return [pending.result() for pending in started]
    finally:
        is_abandoned = True
        threads.abandon(started, _CLEANUP_SECONDS)
