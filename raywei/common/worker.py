"""One thread that runs calls in order, as CUDA needs. It never keeps the process from exiting."""

from __future__ import annotations

import functools
import queue
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from raywei.common import threads

Result = TypeVar("Result")


class Worker:
    """The thread ends when this object is dropped. If no thread can start, `submit` runs each call itself."""

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._has_thread = threads.start_daemon(name, functools.partial(_serve, self._calls)) is not None
        weakref.finalize(self, self._calls.put, None).atexit = False

    def submit(self, call: Callable[..., Result], *arguments: Any) -> Future[Result]:
        future: Future[Result] = Future()
        self._calls.put((future, call, arguments))
        if not self._has_thread:
            self._calls.put(None)
            _serve(self._calls)
        return future


def _serve(calls: queue.SimpleQueue[Any]) -> None:
    while (item := calls.get()) is not None:
        future, call, arguments = item
        try:
            outcome, conclude = call(*arguments), future.set_result
        except BaseException as fault:
            outcome, conclude = fault, future.set_exception
        del item, call, arguments  # first, so that whoever waits may count on their memory being free
        conclude(outcome)
        del future, outcome, conclude
