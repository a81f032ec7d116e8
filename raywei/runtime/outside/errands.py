"""Calls that take no deadline. Each runs on a thread of its own, which is left behind if it hangs."""

from __future__ import annotations

import concurrent.futures
import contextvars
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Generic, TypeVar

from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, fail
from raywei.contracts.progress import Task, listening
from raywei.store.patience import Notices, Patience

T = TypeVar("T")

_TICK_SECONDS = 0.25


class Errand(Generic[T]):
    """It starts at once. Any task that its work advances counts as progress."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._future: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._steps = 0
        run = contextvars.copy_context().run
        threading.Thread(target=run, args=(self._run, work), name="raywei-outside", daemon=True).start()

    def result(self, seconds: float, awaited: str) -> T:
        patience, notices = Patience(seconds), Notices()
        while not concurrent.futures.wait([self._future], min(seconds, _TICK_SECONDS)).done:
            patience.observe(self._steps)
            if patience.expired:
                raise remote_error(FailureCode.REMOTE_TIMEOUT, f"{awaited} gave no answer for {seconds:.3g} s.")
            if not self._steps:
                notices.give(lambda: awaited)
            Task("Waiting", where="").advance()  # this wait is bounded, so those who wait for it need not give up
        try:
            return self._future.result()
        finally:
            del self._future  # a kept error's traceback would keep the caller's leases alive

    def _run(self, work: Callable[[], T]) -> None:
        future = self._future
        try:
            with listening(self._hear):
                future.set_result(work())
        except BaseException as fault:
            future.set_exception(fault)
        del future

    def _hear(self, _: Task) -> None:
        self._steps += 1


def in_order(works: Iterable[Callable[[], T]], width: int, seconds: float, awaited: str) -> Generator[T, None, None]:
    """Their results, with `width` of them under way at a time."""
    coming = deque[Errand[T]]()
    for work in works:
        coming.append(Errand(work))
        if len(coming) == width:
            yield coming.popleft().result(seconds, awaited)
    while coming:
        yield coming.popleft().result(seconds, awaited)


def remote_error(code: FailureCode, message: str) -> HostWeightError:
    return fail(ResolutionStage.REMOTE, code, message, retryable=code is not FailureCode.REMOTE_AUTH_FAILED)
