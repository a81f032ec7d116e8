"""What a prewarm reports."""

from __future__ import annotations

from dataclasses import dataclass, replace

from raywei.contracts.config import Carrier
from raywei.contracts.failures import HostWeightFailure
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.reports import ResolutionOutcome
from raywei.integrations.results import LoadResult


@dataclass(frozen=True)
class PrewarmedArtifact:
    identity: WeightArtifactIdentity  # any node can pass it to `raywei.load`
    outcome: ResolutionOutcome
    size_bytes: int
    carrier: Carrier
    carrier_reason: str | None
    pinned: bool
    name: str | None = None  # as `raywei ls` shows it, with its commit or version

    @property
    def is_compile_cache(self) -> bool:
        return self.identity.component.name == "compile-cache"


@dataclass(frozen=True)
class NodeResult:
    """One model in one domain of a node. It has every rank's artifact, in rank order, or a failure."""

    model: str
    node: str | None  # Ray's id; None without Ray, and for a failure that is no node's
    host: str | None
    root: str | None
    seconds: float
    artifacts: tuple[PrewarmedArtifact, ...] = ()
    failure: HostWeightFailure | None = None
    warning: str | None = None  # if it has the artifacts, but could not get the config and tokenizer


@dataclass(frozen=True)
class PushedArtifact:
    key: str
    name: str | None
    size_bytes: int
    uploaded: bool  # not if the remote store had it already
    failure: HostWeightFailure | None = None


@dataclass(frozen=True)
class PrewarmReport:
    results: tuple[NodeResult, ...]
    pushed: tuple[PushedArtifact, ...] = ()

    @property
    def ok(self) -> bool:
        return not (any(result.failure for result in self.results) or any(one.failure for one in self.pushed))

    @property
    def identities(self) -> tuple[WeightArtifactIdentity, ...]:
        """Each artifact once, by model and then by rank."""
        return tuple({a.identity.key: a.identity for result in self.results for a in result.artifacts}.values())


def credited(made: LoadResult, result: NodeResult) -> NodeResult:
    """Give the loader's own node the outcome of the loader's work. Warming it afterwards sees only a hit."""
    outcomes = [
        made.outcomes.get((result.node, a.identity.key), a.outcome)
        if a.outcome is ResolutionOutcome.LOCAL_HIT
        else a.outcome  # another NUMA domain of that node
        for a in result.artifacts
    ]
    artifacts = (replace(a, outcome=outcome) for a, outcome in zip(result.artifacts, outcomes, strict=True))
    return replace(result, artifacts=tuple(artifacts))
