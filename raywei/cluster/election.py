"""Who produces. A pure state machine: it is told who is alive, and what time it is."""

from collections.abc import Mapping
from typing import NamedTuple


class Candidate(NamedTuple):
    beat: int  # changes when it makes progress
    producing: bool


class Election:
    """One producer at a time among all who want the same artifacts."""

    def __init__(self) -> None:
        self._leader = ""
        self._beat: int | None = None
        self._progressed = 0.0
        self._deposed: set[str] = set()

    def ask(self, asker: str, alive: Mapping[str, Candidate], patience: float, now: float) -> str:
        """Name the leader. `asker` takes over from one that is dead, or idle for `patience` seconds."""
        if self._leader not in alive:
            # One that is at work already was elected by an earlier coordinator, or another cluster's.
            at_work = (name for name, c in alive.items() if c.producing and name not in self._deposed)
            self._leader, self._beat, self._progressed = next(at_work, asker), None, now
        leader = alive.get(self._leader)
        if leader is not None and leader.beat != self._beat:
            self._beat, self._progressed = leader.beat, now
        elif self._leader != asker and now - self._progressed >= patience:
            self._deposed.add(self._leader)
            self._leader, self._beat, self._progressed = asker, None, now
        return self._leader
