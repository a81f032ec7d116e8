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
from raywei.cluster.kv import KVError, KVStore
from raywei.common.deadline import Deadline
from raywei.common.progress import ProgressTask, listening, readable_progress
from raywei.consensus.environment import ProcessId
from raywei.consensus.failure_detector import FailureDetector
from raywei.store import files, locks
from raywei.store.domain import Domain
from raywei.store.liveness import LivenessFile
from raywei.store.numa_domains import siblings

_HEARTBEAT_SECONDS = 0.2
_WAITING_HEARTBEAT_SECONDS = 2.0  # at most: a thousand waiters should not load the board


class Session:
    """Inside its block, all progress in this context shows to those who wait for this process.

    `facts` go on the ticket, for `raywei status`. Its methods block, so its machines run under `drive`.
    A `quiet` one has no pulse until it has lasted a moment, which spares a warm start two calls.
    """

    def __init__(
        self,
        kv: KVStore,
        domain: Domain | None,
        facts: dict[str, Any],
        timeout: float,
        idle_seconds: float,
        *,
        quiet: bool = False,
    ) -> None:
        self._kv, self._domain, self._facts, self._idle_seconds = kv, domain, facts, idle_seconds
        self._waiting_interval = min(_WAITING_HEARTBEAT_SECONDS, timeout / 5)
        self._detectors: dict[str, FailureDetector] = {}
        self._stack = contextlib.ExitStack()
        self._pulsing = threading.Lock()
        self._heartbeats, self._pulsed, self._left = 0, 0.0, False
        self._known, self._quiet = False, quiet  # nobody watches a process that has written nothing
        self._awaited, self._notices = "", Deadline()
        self._shown = ProgressTask("Waiting")

    def __enter__(self) -> Self:
        session_id, instance_id, root = files.new_id(), "", ""
        if self._domain is not None:
            with contextlib.suppress(OSError):  # with a full disk it can still vote, or take a hit
                presence = LivenessFile(self._domain.paths.sessions, "ticket", self._facts, inheritable=False)
                session_id = self._stack.enter_context(presence).name
                instance_id, root = self._domain.instance_id, self._domain.paths.root
        self.me = ProcessId(
            session_id, instance_id, ray_private.connected_node() or "", root, socket.gethostname(), os.getpid()
        )
        self._stack.enter_context(listening(self._hear))
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack, self._pulsing, contextlib.suppress(KVError):
            self._left = True
            if self._heartbeats:
                self._kv.delete(self.me.heartbeat)

    def now(self) -> float:
        return time.monotonic()

    async def read(self, keys: Sequence[str]) -> list[Any]:
        return self._kv.read(keys)

    async def put(self, key: str, value: Any, *, overwrite: bool) -> None:
        if not self._known:
            self._known, self._pulsed = True, time.monotonic()
            if not self._quiet:
                self._heartbeat(ProgressTask("Starting"))
        self._kv.put(key, value, overwrite=overwrite)

    async def is_dead(self, process_id: ProcessId) -> bool:
        for near in (
            itertools.chain([self._domain], siblings(self._domain)) if self._domain and process_id.instance_id else ()
        ):
            if process_id.instance_id == near.instance_id:
                with contextlib.suppress(OSError):
                    return not locks.is_locked(f"{near.paths.sessions}/{process_id.session_id}", exclusively=True)
        if not (process_id.node and self.me.node):
            return False
        if process_id.session_id not in self._detectors:
            self._detectors[process_id.session_id] = FailureDetector(process_id, self._idle_seconds)
        return self._detectors[process_id.session_id].is_dead()

    async def pause(self, seconds: float, awaited: str, heartbeat: Any) -> None:
        label, done, total, where = heartbeat[1:] if heartbeat else ("Waiting", 0, 0, "")
        if awaited != self._awaited:
            self._awaited, self._notices = awaited, Deadline()
        if (label, where) != (self._shown.label, self._shown.where):
            self._shown = ProgressTask(label, where=where)
        self._shown.done, self._shown.total = done, total
        self._shown.advance()
        self._notices.log_wait(lambda: f"{awaited} ({readable_progress(label, done, total)})" if total else awaited)
        time.sleep(seconds)

    def _hear(self, task: ProgressTask) -> None:
        interval = _HEARTBEAT_SECONDS if task.where is None else self._waiting_interval
        if self._known and time.monotonic() - self._pulsed >= interval and self._pulsing.acquire(blocking=False):
            try:
                if not self._left:  # a task can outlive the block in which it was made
                    self._heartbeat(task)
            except KVError:
                self._pulsed = time.monotonic() + 10  # the work must not crawl because the board is down
            finally:
                self._pulsing.release()

    def _heartbeat(self, task: ProgressTask) -> None:
        self._kv.put(
            self.me.heartbeat, [self._heartbeats, task.label, task.done, task.total, task.where or self.me.host]
        )
        self._heartbeats, self._pulsed = self._heartbeats + 1, time.monotonic()
