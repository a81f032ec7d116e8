"""The real world of a state machine: a board, a ticket that proves this process alive, and its pulse."""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
import threading
import time
from collections.abc import Sequence
from typing import Any, Self

from raywei.cluster import ray_private
from raywei.cluster.kv import Board, BoardError
from raywei.common.deadline import Notices
from raywei.common.progress import Task, listening, readable_progress
from raywei.consensus.environment import Who
from raywei.consensus.failure_detector import Lookout
from raywei.store import files, locks
from raywei.store.domain import Domain
from raywei.store.liveness import Presence
from raywei.store.numa_domains import siblings

_PULSE_SECONDS = 0.2
_WAITING_PULSE_SECONDS = 2.0  # at most: a thousand waiters should not load the board


class Seat:
    """Inside its block, all progress in this context shows to those who wait for this process.

    `facts` go on the ticket, for `raywei status`. Its methods block, so its machines run under `drive`.
    A `quiet` one has no pulse until it has lasted a moment, which spares a warm start two calls.
    """

    def __init__(
        self,
        board: Board,
        domain: Domain | None,
        facts: dict[str, Any],
        timeout: float,
        idle_seconds: float,
        *,
        quiet: bool = False,
    ) -> None:
        self._board, self._domain, self._facts, self._idle_seconds = board, domain, facts, idle_seconds
        self._waiting_interval = min(_WAITING_PULSE_SECONDS, timeout / 5)
        self._lookouts: dict[str, Lookout] = {}
        self._stack = contextlib.ExitStack()
        self._pulsing = threading.Lock()
        self._pulses, self._pulsed, self._left = 0, 0.0, False
        self._known, self._quiet = False, quiet  # nobody watches a process that has written nothing
        self._awaited, self._notices = "", Notices()
        self._shown = Task("Waiting")

    def __enter__(self) -> Self:
        ticket, place, root = files.new_id(), "", ""
        if self._domain is not None:
            with contextlib.suppress(OSError):  # with a full disk it can still vote, or take a hit
                presence = Presence(self._domain.paths.tickets, "ticket", self._facts, inheritable=False)
                ticket = self._stack.enter_context(presence).name
                place, root = self._domain.place, self._domain.paths.root
        self.me = Who(ticket, place, ray_private.connected_node() or "", root, socket.gethostname(), os.getpid())
        self._stack.enter_context(listening(self._hear))
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack, self._pulsing, contextlib.suppress(BoardError):
            self._left = True
            if self._pulses:
                self._board.delete(self.me.pulse)

    def now(self) -> float:
        return time.monotonic()

    async def read(self, keys: Sequence[str]) -> list[Any]:
        return self._board.read(keys)

    async def put(self, key: str, value: Any, *, overwrite: bool) -> None:
        if not self._known:
            self._known, self._pulsed = True, time.monotonic()
            if not self._quiet:
                self._pulse(Task("Starting"))
        self._board.put(key, value, overwrite=overwrite)

    async def is_dead(self, who: Who) -> bool:
        for near in itertools.chain([self._domain], siblings(self._domain)) if self._domain and who.place else ():
            if who.place == near.place:
                with contextlib.suppress(OSError):
                    return not locks.is_locked(f"{near.paths.tickets}/{who.ticket}", exclusively=True)
        if not (who.node and self.me.node):
            return False
        if who.ticket not in self._lookouts:
            self._lookouts[who.ticket] = Lookout(who, self._idle_seconds)
        return self._lookouts[who.ticket].is_dead()

    async def pause(self, seconds: float, awaited: str, pulse: Any) -> None:
        label, done, total, where = pulse[1:] if pulse else ("Waiting", 0, 0, "")
        if awaited != self._awaited:
            self._awaited, self._notices = awaited, Notices()
        if (label, where) != (self._shown.label, self._shown.where):
            self._shown = Task(label, where=where)
        self._shown.done, self._shown.total = done, total
        self._shown.advance()
        self._notices.give(lambda: f"{awaited} ({readable_progress(label, done, total)})" if total else awaited)
        time.sleep(seconds)

    def _hear(self, task: Task) -> None:
        interval = _PULSE_SECONDS if task.where is None else self._waiting_interval
        if self._known and time.monotonic() - self._pulsed >= interval and self._pulsing.acquire(blocking=False):
            try:
                if not self._left:  # a task can outlive the block in which it was made
                    self._pulse(task)
            except BoardError:
                self._pulsed = time.monotonic() + 10  # the work must not crawl because the board is down
            finally:
                self._pulsing.release()

    def _pulse(self, task: Task) -> None:
        self._board.put(self.me.pulse, [self._pulses, task.label, task.done, task.total, task.where or self.me.host])
        self._pulses, self._pulsed = self._pulses + 1, time.monotonic()
