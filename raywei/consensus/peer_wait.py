"""Waiting for others: until they die, or show no progress for too long."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from raywei.consensus.environment import Environment, ProcessId

_LOOK_SECONDS = 0.25
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 1.0


class PeerWait:
    """One wait. `pace` is the time between polls in its first seconds; a long wait polls ever less often."""

    def __init__(self, env: Environment, timeout: float, pace: float = 0.05) -> None:
        self._env, self._timeout, self._pace = env, timeout, pace
        self._began = self._changed = self._progressed = self._looked = env.now()
        self._news: object = None
        self._heartbeats: dict[str, Any] = {}
        self._latest: Any = None
        self.expired = False

    @property
    def silent_seconds(self) -> float:
        """From the last progress to the last look."""
        return self._looked - self._progressed

    def quiet_for(self, news: object) -> float:
        return self._env.now() - self._changed if news == self._news else 0.0

    async def wait(self, awaited: Sequence[ProcessId], news: object, what: str) -> ProcessId | None:
        """Pause once, or return one of `awaited` that has gone. A change in `news` is progress, as their pulses are."""
        now = self._env.now()
        if news != self._news:
            self._news, self._changed, self._progressed, self.expired = news, now, now, False
        if now - self._looked >= _LOOK_SECONDS:
            self._looked = now
            if gone := await self._look(awaited, now):
                self._looked = self._began  # others may have gone with it
                return gone
            self.expired = self.silent_seconds > self._timeout
        if not self.expired:
            # After its first second, polling adds at most 2% to a wait.
            longest = min(max(self._pace, (now - self._began - 1) / 50), _LONGEST_PAUSE)
            await self._env.pause(min(max(_SHORTEST_PAUSE, (now - self._changed) / 2), longest), what, self._latest)
        return None

    async def _look(self, awaited: Sequence[ProcessId], now: float) -> ProcessId | None:
        heartbeats = await self._env.read([process_id.heartbeat for process_id in awaited]) if awaited else []
        for process_id, heartbeat in zip(awaited, heartbeats, strict=True):
            if heartbeat is None and process_id.session_id in self._heartbeats:
                return process_id
            if heartbeat != self._heartbeats.get(process_id.session_id):
                self._heartbeats[process_id.session_id] = self._latest = heartbeat
                self._progressed = now
            elif await self._env.is_dead(process_id):
                return process_id
        return None
