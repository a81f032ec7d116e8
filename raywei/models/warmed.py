"""What a prewarm reports."""

from __future__ import annotations

from dataclasses import dataclass

from raywei.contracts.config import Carrier
from raywei.contracts.failures import HostWeightFailure
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.reports import ResolutionOutcome


@dataclass(frozen=True)
class PrewarmedArtifact:
    identity: WeightArtifactIdentity  # any node can pass it to `raywei.load`
    outcome: ResolutionOutcome
    size_bytes: int
    carrier: Carrier
    carrier_reason: str | None
    pinned: bool


@dataclass(frozen=True)
class NodeResult:
    """One model on one node. It has every rank's artifact, in rank order, or a failure."""

    model: str
    node: str | None  # Ray's id; None without Ray, and for a failure that is no node's
    host: str | None
    root: str | None
    seconds: float
    artifacts: tuple[PrewarmedArtifact, ...] = ()
    failure: HostWeightFailure | None = None


@dataclass(frozen=True)
class PrewarmReport:
    results: tuple[NodeResult, ...]

    @property
    def ok(self) -> bool:
        return not any(result.failure for result in self.results)

    @property
    def identities(self) -> tuple[WeightArtifactIdentity, ...]:
        """Each artifact once, by model and then by rank."""
        return tuple({a.identity.key: a.identity for result in self.results for a in result.artifacts}.values())
