"""Threads whose work ends promptly when their caller fails or is interrupted."""

from __future__ import annotations

from concurrent.futures import CancelledError, ThreadPoolExecutor

from raywei.contracts.progress import Task


class Workers(ThreadPoolExecutor):
    """A pool whose jobs report through `advance`, which raises once the pool's block has been left."""

    def __init__(self, threads: int, task: Task) -> None:
        super().__init__(threads, "raywei-source")
        self._task = task
        self._left = False

    def advance(self, nbytes: int) -> None:
        if self._left:
            raise CancelledError
        self._task.advance(nbytes)

    def __exit__(self, *_: object) -> None:
        self._left = True
        self.shutdown(cancel_futures=True)
