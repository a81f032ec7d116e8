"""Waiting for other processes until they die, or show no progress for too long."""

from collections.abc import Sequence
from typing import Any

from raywei.common.deadline import Deadline
from raywei.consensus.environment import Environment, ProcessId

_CHECK_SECONDS = 0.25  # between two reads of the heartbeats
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 1.0


class PeerWait:
    """One wait. Its first polls, and those after a change, are `shortest` apart, and slow down to `pace`.

    A long wait polls ever less often.
    """

    def __init__(self, env: Environment, timeout: float, pace: float = 0.05, shortest: float = 0) -> None:
        self._env, self._pace, self._shortest = env, pace, max(shortest, _SHORTEST_PAUSE)
        self._began = self._changed = self._now = self.checked_at = env.now()
        # Its clock stops before each check, or a pause of this process would count as the others' silence.
        self._deadline = Deadline(timeout, lambda: self._now)
        self._version: object = None
        self._heartbeats: dict[str, Any] = {}
        self.heartbeat: Any = None  # the latest that was read
        self.silent_seconds, self.expired = 0.0, False  # as of the last check

    def unchanged_seconds(self, version: object) -> float:
        return self._env.now() - self._changed if version == self._version else 0.0

    async def wait(self, awaited: Sequence[ProcessId], version: object, what: str) -> ProcessId | None:
        """Pause once, or return one of `awaited` that has gone. A new `version` or heartbeat is progress."""
        self._now = now = self._env.now()
        if version != self._version:
            self._version, self._changed, self._deadline.progressed_at = version, now, now
            self.silent_seconds, self.expired = 0.0, False
        if now - self.checked_at >= _CHECK_SECONDS:
            if gone := await self._check(awaited):
                return gone  # and check again at once, since others may have gone with it
            self.checked_at = now
            self.silent_seconds, self.expired = self._deadline.silent_seconds, self._deadline.expired
        if not self.expired:
            # After its first second, polling adds at most 2% to a wait.
            longest = min(max(self._pace, (now - self._began - 1) / 50), _LONGEST_PAUSE)
            await self._env.pause(min(max(self._shortest, (now - self._changed) / 2), longest), what, self.heartbeat)
        return None

    async def _check(self, awaited: Sequence[ProcessId]) -> ProcessId | None:
        heartbeats = await self._env.read([process.heartbeat_key for process in awaited]) if awaited else []
        for process, heartbeat in zip(awaited, heartbeats, strict=True):
            if heartbeat is None and process.session_id in self._heartbeats:
                return process
            if heartbeat != self._heartbeats.get(process.session_id):
                self._heartbeats[process.session_id] = self.heartbeat = heartbeat
                self._deadline.progressed_at = self._now
            elif await self._env.is_dead(process):
                return process
        return None
