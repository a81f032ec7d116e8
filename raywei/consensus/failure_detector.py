"""Finding out whether a process on another domain has died, without ever waiting for the answer.

A heartbeat would take a process that holds the GIL for dead. So its own coordinator is asked whether
its ticket is still locked, and Ray whether its node is still there.
"""

from __future__ import annotations

import contextlib
import time
from concurrent.futures import Future
from typing import Any

from raywei.cluster.coordinator_client import CoordinatorLink
from raywei.cluster.kv import BoardError
from raywei.cluster.nodes import alive_nodes
from raywei.consensus.environment import Who

_ASK_SECONDS = 0.5
_NODE_SECONDS = 2.0


class Lookout:
    def __init__(self, who: Who, idle_seconds: float) -> None:
        self._who = who
        self._link = CoordinatorLink(who.node, who.root, who.place, idle_seconds)
        self._answer: Future[Any] | None = None
        self._asked = 0.0
        self._heard = time.monotonic()

    def is_dead(self) -> bool:
        now = time.monotonic()
        if self._answer is not None and self._answer.done():
            if self._answer.exception():
                self._link.forget()
            elif self._answer.result():
                self._heard = now
            else:
                return True
            self._answer = None
        if now - self._heard >= _NODE_SECONDS:
            self._heard = now
            with contextlib.suppress(BoardError):
                if self._who.node not in alive_nodes():
                    return True
        if self._answer is None and self._who.place and now - self._asked >= _ASK_SECONDS:
            self._answer, self._asked = self._link.submit("is_present", self._who.ticket), now
        return False
