"""One process's wish for one artifact, and the order in which it is pursued: this domain, a peer, the producer."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from typing import Any

from raywei.cluster.store import ClusterStore
from raywei.contracts.config import HostWeightRuntimeConfig
from raywei.contracts.failures import FailureCode, HostWeightFailure, ResolutionStage
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.protocols import BuildRequest, HostWeightStore, LookupPhase, WeightProducer
from raywei.contracts.reports import ResolutionAction, StoreResult, StoreStatus
from raywei.memory.lease import HostWeightLease
from raywei.runtime.attempts import Attempts
from raywei.runtime.nearest import explained
from raywei.store.results import ABSENT


@dataclasses.dataclass
class Wish:
    config: HostWeightRuntimeConfig
    store: HostWeightStore
    identity: WeightArtifactIdentity
    producer: WeightProducer | None
    after_load: bool = False
    # For a cohort: what its members must have in common, and what this one took branches to mean.
    terms: dict[str, Any] = dataclasses.field(default_factory=dict)
    pins: dict[str, str] = dataclasses.field(default_factory=dict)
    # Sees a member's lease before it votes, and raises HostWeightError to vote no.
    accept: Callable[[HostWeightLease], object] = lambda _: None

    @property
    def timeout(self) -> float:
        return self.config.wait.coordination_timeout_seconds

    @property
    def obstacle(self) -> str | None:
        """Why it cannot be produced here."""
        if self.producer is None:
            return "no producer was given"
        if self.after_load:
            return None
        if not self.config.production.allow_local_build:
            return "allow_local_build is off"
        if self.producer.spec.lookup_phase is LookupPhase.POST_LOAD_ONLY:
            return "its producer runs only in publish_after_load()"
        return None

    def look_up(self) -> StoreResult:
        return explained(self.store.lookup(self.identity, **self._how()), self.store, self.identity)

    def build(self) -> StoreResult:
        assert self.producer is not None
        return self.store.get_or_build(BuildRequest(self.identity), self.producer, **self._how())

    def pursue(self, attempts: Attempts) -> StoreResult:
        attempts.concern(self.store, self.identity)
        stage, found = ResolutionStage.LOOKUP, self.look_up()
        if found.status not in ABSENT:
            return attempts.add(stage, found)
        obstacle, invalid = self.obstacle, found.status is StoreStatus.INVALID

        if isinstance(self.store, ClusterStore) and self.store.has_peers:
            attempts.add(stage, found, ResolutionAction.TRY_REMOTE)
            # One who can produce waits for other producers in the election.
            stage, found = ResolutionStage.REMOTE, self.store.fetch(self.identity, wait=bool(obstacle), **self._how())
            if not (found.failure and found.failure.stage is ResolutionStage.REMOTE):
                return attempts.add(stage, found)

        if obstacle is None:
            action = ResolutionAction.QUARANTINE_THEN_PRODUCE if invalid else ResolutionAction.TRY_PRODUCER
            attempts.add(stage, found, action)
            return attempts.add(ResolutionStage.PRODUCTION, self.build())
        key = self.identity.key[:12]
        miss = found.failure or HostWeightFailure(stage, FailureCode.LOCAL_MISS, True, f"{key} is not stored.")
        attempts.add(stage, dataclasses.replace(found, failure=miss))
        message = f"{miss.message} It cannot be produced, because {obstacle}."
        return attempts.skip(
            HostWeightFailure(ResolutionStage.PRODUCTION, FailureCode.PRODUCER_UNAVAILABLE, True, message)
        )

    def _how(self) -> dict[str, Any]:
        return {"validation": self.config.integrity.local_lookup, "deadline": time.monotonic() + self.timeout}
