"""Working a small value out once for the whole cluster."""

from __future__ import annotations

import contextlib
import logging
import time
import weakref
from collections.abc import Callable
from typing import Any

from raywei.cluster.kv import KVError, ray_kv
from raywei.common.progress import ProgressTask
from raywei.consensus.election import Election, obtain
from raywei.consensus.environment import drive
from raywei.contracts.failures import BadInputError, HostWeightError, ResolutionStage
from raywei.runtime.cluster_store import ClusterStore

log = logging.getLogger("raywei")

_HEAD_START_SECONDS = 5.0

_giving_way: weakref.WeakSet[ClusterStore] = weakref.WeakSet()


class _SharedValue:
    def __init__(self, topic: str, compute: Callable[[], Any]) -> None:
        self._key, self._compute = f"fact/{topic}", compute
        self.value: Any = None
        self.is_computing = False

    async def find(self) -> bool:
        self.value = self.value or ray_kv.read([self._key])[0]
        return self.value is not None

    async def survey(self) -> None:
        pass

    async def produce(self) -> None:
        self.is_computing = True
        self.value = self._compute()
        self.is_computing = False

    async def publish(self) -> None:
        ray_kv.put(self._key, self.value)

    async def discard(self) -> None:
        pass


def compute_once(store: ClusterStore, topic: str, compute: Callable[[], Any]) -> Any:
    """`compute()`, or what another process got for the same topic. If sharing fails, it is computed here."""
    fact, timeout = _SharedValue(topic, compute), store.settings.timeout_seconds
    if store.has_peers:
        try:
            with store.session({"work": "fingerprinting"}, timeout) as session:
                drive(obtain(Election(session, [topic], timeout, "fingerprint"), fact))
        except BadInputError:
            raise
        except (KVError, HostWeightError) as fault:
            if (
                fact.is_computing
                and isinstance(fault, HostWeightError)
                and fault.failure.stage is ResolutionStage.REMOTE
            ):
                raise  # the source's own outage, which a second try would wait for again
            log.info("Fingerprinting alone: %s", fault)
    return compute() if fact.value is None else fact.value


def yield_election(store: ClusterStore) -> None:
    """Another node has the source on its disk, and would produce with no second download."""
    _giving_way.add(store)


def await_head_start(store: ClusterStore, key: str) -> None:
    """After `give_way`, wait a moment for another process to begin producing `key`."""
    if store in _giving_way and store.has_peers:
        _giving_way.discard(store)
        deadline = time.monotonic() + _HEAD_START_SECONDS
        with contextlib.suppress(KVError):
            while ray_kv.read([f"making/{key}"]) == [None] and time.monotonic() < deadline:
                ProgressTask("Waiting", where="").advance()
                time.sleep(0.05)


def announce(store: ClusterStore, topic: str, value: Any) -> None:
    """For a day, if there is a cluster."""
    if store.has_peers:
        with contextlib.suppress(KVError):
            ray_kv.put(f"fact/{topic}", value)


def announced(store: ClusterStore, topic: str) -> Any:
    with contextlib.suppress(KVError):
        return ray_kv.read([f"fact/{topic}"])[0] if store.has_peers else None
    return None
