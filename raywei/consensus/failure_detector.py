"""Finding out whether a process has died, without ever waiting for the answer.

A missing heartbeat proves nothing, since a process that holds the GIL is silent too. A process is dead once its
liveness file is unlocked, which its own coordinator can check, or once Ray has given up on its node.
"""

import contextlib
import itertools
import time
from concurrent.futures import Future
from typing import Any

from raywei.cluster import ray_private
from raywei.cluster.coordinator_client import CoordinatorClient
from raywei.cluster.kv import KVError
from raywei.cluster.nodes import alive_among
from raywei.consensus.environment import ProcessId
from raywei.store import locks
from raywei.store.domain import Domain
from raywei.store.numa_domains import siblings

_ASK_SECONDS = 0.5
_NODE_SECONDS = 2.0
_FORGET_SECONDS = 60.0


class FailureDetector:
    """For a process that works in `domain`."""

    def __init__(self, domain: Domain | None, idle_seconds: float) -> None:
        self._domain, self._idle_seconds = domain, idle_seconds
        self._probes: dict[str, _RemoteProbe] = {}

    def is_dead(self, process: ProcessId) -> bool:
        domain = self._domain
        for near in itertools.chain([domain], siblings(domain)) if domain and process.instance_id else ():
            if process.instance_id == near.instance_id:
                with contextlib.suppress(OSError):
                    return not locks.is_locked(f"{near.paths.sessions}/{process.session_id}", exclusively=True)
        if not (process.node and ray_private.connected_node()):
            return False
        if (probe := self._probes.get(process.session_id)) is None:
            probe, recent = _RemoteProbe(process, self._idle_seconds), time.monotonic() - _FORGET_SECONDS
            in_use = {name: other for name, other in self._probes.items() if other.heard_at > recent}
            self._probes = in_use | {process.session_id: probe}
        return probe.is_dead()


class _RemoteProbe:
    def __init__(self, process: ProcessId, idle_seconds: float) -> None:
        self._process = process
        self._client = CoordinatorClient(process.node, process.root, process.instance_id, idle_seconds)
        self._answer: Future[Any] | None = None
        self._asked_at, self.heard_at = 0.0, time.monotonic()

    def is_dead(self) -> bool:
        now = time.monotonic()
        if (answer := self._answer) is not None and answer.done():
            if answer.exception():
                self._client.forget()
            elif answer.result():
                self.heard_at = now
            else:
                return True
            self._answer = None
        if now - self.heard_at >= _NODE_SECONDS:
            self.heard_at = now
            with contextlib.suppress(KVError):
                if not alive_among([self._process.node]):
                    return True
        if self._answer is None and self._process.instance_id and now - self._asked_at >= _ASK_SECONDS:
            self._answer, self._asked_at = self._client.submit("is_alive", self._process.session_id), now
        return False
