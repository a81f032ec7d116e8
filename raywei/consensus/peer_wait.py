"""Waiting for others: until they die, or show no progress for too long."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from raywei.consensus.environment import Who, World

_LOOK_SECONDS = 0.25
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 1.0


class Watch:
    """One wait. `pace` is the time between polls in its first seconds; a long wait polls ever less often."""

    def __init__(self, world: World, patience: float, pace: float = 0.05) -> None:
        self._world, self._patience, self._pace = world, patience, pace
        self._began = self._changed = self._progressed = self._looked = world.now()
        self._news: object = None
        self._pulses: dict[str, Any] = {}
        self._latest: Any = None
        self.expired = False

    @property
    def silent_seconds(self) -> float:
        """From the last progress to the last look."""
        return self._looked - self._progressed

    def quiet_for(self, news: object) -> float:
        return self._world.now() - self._changed if news == self._news else 0.0

    async def wait(self, awaited: Sequence[Who], news: object, what: str) -> Who | None:
        """Pause once, or return one of `awaited` that has gone. A change in `news` is progress, as their pulses are."""
        now = self._world.now()
        if news != self._news:
            self._news, self._changed, self._progressed, self.expired = news, now, now, False
        if now - self._looked >= _LOOK_SECONDS:
            self._looked = now
            if gone := await self._look(awaited, now):
                self._looked = self._began  # others may have gone with it
                return gone
            self.expired = self.silent_seconds > self._patience
        if not self.expired:
            # After its first second, polling adds at most 2% to a wait.
            longest = min(max(self._pace, (now - self._began - 1) / 50), _LONGEST_PAUSE)
            await self._world.pause(min(max(_SHORTEST_PAUSE, (now - self._changed) / 2), longest), what, self._latest)
        return None

    async def _look(self, awaited: Sequence[Who], now: float) -> Who | None:
        pulses = await self._world.read([who.pulse for who in awaited]) if awaited else []
        for who, pulse in zip(awaited, pulses, strict=True):
            if pulse is None and who.ticket in self._pulses:
                return who
            if pulse != self._pulses.get(who.ticket):
                self._pulses[who.ticket] = self._latest = pulse
                self._progressed = now
            elif await self._world.is_dead(who):
                return who
        return None
