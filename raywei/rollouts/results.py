"""What a rollout reports."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ReplicaResult:
    """One replica that is now on `source`."""

    replica: str  # Serve's id
    nodes: tuple[str, ...]
    source: str
    outcome: str | None  # how its first rank got the weights, as in `raywei.report`
    pause_seconds: float | None  # from its last running request to its next one. None if it had the weights already


@dataclass(frozen=True)
class RolloutReport:
    app: str
    model: str
    source: str  # pinned: with its version or commit
    previous: str | None  # where an undo would go
    replicas: tuple[ReplicaResult, ...]
