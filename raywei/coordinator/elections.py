"""The coordinator's environment for its `ElectionService`, and its account of the elections that it conducts."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from raywei.cluster.kv import ray_kv
from raywei.consensus.election_service import ElectionService
from raywei.consensus.environment import ProcessId
from raywei.consensus.failure_detector import FailureDetector
from raywei.store.liveness import live_records
from raywei.store.paths import StorePaths


class CoordinatorEnvironment:
    """Blocking calls run in threads, so that a slow GCS holds up nothing else on the actor's event loop."""

    def __init__(self, detector: FailureDetector) -> None:
        self._detector = detector

    def now(self) -> float:
        return time.monotonic()

    async def read(self, keys: Sequence[str]) -> list[Any]:
        return await asyncio.to_thread(ray_kv.read, keys)

    async def put(self, key: str, value: Any, *, overwrite: bool) -> None:
        await asyncio.to_thread(ray_kv.put, key, value, overwrite=overwrite)

    async def is_dead(self, process: ProcessId) -> bool:
        return await asyncio.to_thread(self._detector.is_dead, process)

    async def pause(self, seconds: float, awaited: str, heartbeat: Any) -> None:
        await asyncio.sleep(seconds)


async def open_elections(service: ElectionService, paths: StorePaths) -> list[dict[str, Any]]:
    """Describe the current term of each election that a process of this domain takes part in."""
    sessions, found = defaultdict(set), []
    for record in live_records(paths.sessions, sweep=False):
        if election := record.facts.get("election"):
            sessions[election].add(record.name)
    for election, names in sessions.items():
        if (holder := (term := await service.current(election)).holder) is not None:
            claim = term.entries[0]
            facts = {"purpose": claim["purpose"].split()[0], "keys": claim["keys"], "failures": claim["failures"]}
            waiting = len(names - {holder.session_id})
            found.append(
                {"election": election, "term": term.number, "holder": holder._asdict(), "waiting": waiting, **facts}
            )
    return found
