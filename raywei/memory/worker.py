"""One thread that runs calls in order. Unlike an executor's, it never keeps the process from ending."""

from __future__ import annotations

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")


class Worker:
    """Its thread ends once this object has gone and the calls have been made."""

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(self._calls,), name=name, daemon=True).start()
        weakref.finalize(self, self._calls.put, None).atexit = False

    def submit(self, call: Callable[..., Result], *arguments: Any) -> Future[Result]:
        future: Future[Result] = Future()
        self._calls.put((future, call, arguments))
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
