"""Calls that take no deadline. Each runs on a thread of its own, which is left behind if it hangs.

Where no thread can start, a call runs when its result is asked for, and has only its own time-outs.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Generic, TypeVar

from raywei.common import threads
from raywei.common.deadline import Deadline, WaitLogger
from raywei.common.progress import ProgressTask, listening
from raywei.contracts.failures import FailureCode, remote_error

T = TypeVar("T")

_TICK_SECONDS = 0.25


class BackgroundCall(Generic[T]):
    """It starts at once. Any task that its work advances counts as progress."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._steps = 0
        self._pending = threads.start("raywei-outside", functools.partial(self._run, work))

    def result(self, seconds: float, awaited: str) -> T:
        wait, wait_logger = Deadline(seconds), WaitLogger()
        while not self._pending.wait(min(seconds, _TICK_SECONDS)):
            wait.observe(self._steps)
            if wait.expired:
                raise remote_error(FailureCode.REMOTE_TIMEOUT, f"{awaited} gave no answer for {seconds:.3g} s.")
            if not self._steps:
                wait_logger.give(lambda: awaited)
            ProgressTask(
                "Waiting", where=""
            ).advance()  # this wait is bounded, so those who wait for it need not give up
        return self._pending.result()

    def _run(self, work: Callable[[], T]) -> T:
        with listening(self._hear):
            return work()

    def _hear(self, _: ProgressTask) -> None:
        self._steps += 1


def in_order(works: Iterable[Callable[[], T]], width: int, seconds: float, awaited: str) -> Generator[T, None, None]:
    """Their results, with `width` of them under way at a time."""
    coming = deque[BackgroundCall[T]]()
    for work in works:
        coming.append(BackgroundCall(work))
        if len(coming) == width:
            yield coming.popleft().result(seconds, awaited)
    while coming:
        yield coming.popleft().result(seconds, awaited)
