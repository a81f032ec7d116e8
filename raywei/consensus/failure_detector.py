"""Finding out whether a process on another domain has died, without ever waiting for the answer.

A heartbeat would take a process that holds the GIL for dead. So its own coordinator is asked whether
its ticket is still locked, and Ray whether its node is still there.
"""

from __future__ import annotations

import contextlib
import time
from concurrent.futures import Future
from typing import Any

from raywei.cluster.coordinator_client import CoordinatorClient
from raywei.cluster.kv import KVError
from raywei.cluster.nodes import alive_nodes
from raywei.consensus.environment import ProcessId

_ASK_SECONDS = 0.5
_NODE_SECONDS = 2.0


class FailureDetector:
    def __init__(self, process_id: ProcessId, idle_seconds: float) -> None:
        self._process_id = process_id
        self._client = CoordinatorClient(process_id.node, process_id.root, process_id.instance_id, idle_seconds)
        self._answer: Future[Any] | None = None
        self._asked = 0.0
        self._heard = time.monotonic()

    def is_dead(self) -> bool:
        now = time.monotonic()
        if self._answer is not None and self._answer.done():
            if self._answer.exception():
                self._client.forget()
            elif self._answer.result():
                self._heard = now
            else:
                return True
            self._answer = None
        if now - self._heard >= _NODE_SECONDS:
            self._heard = now
            with contextlib.suppress(KVError):
                if self._process_id.node not in alive_nodes():
                    return True
        if self._answer is None and self._process_id.instance_id and now - self._asked >= _ASK_SECONDS:
            self._answer, self._asked = self._client.submit("is_present", self._process_id.session_id), now
        return False
