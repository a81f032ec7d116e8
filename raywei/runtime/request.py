"""One process's request for one artifact, and the order in which it is tried.

This domain, a peer, outside providers, the producer.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import time
from collections.abc import Callable
from typing import Any

from raywei.contracts.config import HostWeightRuntimeConfig, RemoteOnMiss
from raywei.contracts.failures import FailureCode, HostWeightFailure, ResolutionStage, fail
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.protocols import BuildRequest, HostWeightStore, LookupPhase, WeightProducer
from raywei.contracts.reports import ResolutionAction, StoreResult, StoreStatus
from raywei.runtime.attempt_log import AttemptLog
from raywei.runtime.cluster_store import ClusterStore
from raywei.runtime.miss_diff import explain_miss
from raywei.runtime.providers import remotes_of
from raywei.settings import read_settings
from raywei.store.filesystem import FilesystemStore
from raywei.store.labels import SourceName
from raywei.store.lease import HostWeightLease
from raywei.store.results import ABSENT
from raywei.transfer.remote_import import import_from

log = logging.getLogger("raywei")


@dataclasses.dataclass
class ResolveRequest:
    config: HostWeightRuntimeConfig
    store: HostWeightStore
    identity: WeightArtifactIdentity
    producer: WeightProducer | None
    after_load: bool = False
    # For a cohort: what its members must have in common, and what this one took branches to mean.
    shared_config: dict[str, Any] = dataclasses.field(default_factory=dict)
    revisions: dict[str, str] = dataclasses.field(default_factory=dict)
    # Sees a member's lease before it votes, and raises HostWeightError to vote no.
    accept: Callable[[HostWeightLease], object] = lambda _: None
    source: SourceName | None = None  # by which a miss is explained

    @property
    def timeout(self) -> float:
        return self.config.wait.coordination_timeout_seconds

    @property
    def obstacle(self) -> str | None:
        """Why this process may not produce the artifact, or None if it may."""
        if self.producer is None:
            return "no producer was given"
        if self.after_load:
            return None
        if self.config.remote.on_local_miss is RemoteOnMiss.REQUIRE:
            return "the remote policy requires an import"
        if not self.config.production.allow_local_build:
            return "allow_local_build is off"
        if self.producer.spec.lookup_phase is LookupPhase.POST_LOAD_ONLY:
            return "its producer runs only in publish_after_load()"
        return None

    def look_up(self) -> StoreResult:
        return explain_miss(self.store.lookup(self.identity, **self._how()), self.store, self.identity, self.source)

    @property
    def looks_outside(self) -> bool:
        return self.config.remote.on_local_miss is not RemoteOnMiss.DISABLED and not self.after_load

    def fetch_outside(self) -> StoreResult | None:
        """Import from the remote store or a provider. Returns None if there is none to ask."""
        store, timeout = self.store, self.timeout
        settings = store.settings if isinstance(store, ClusterStore) else read_settings()
        if not (self.looks_outside and (remotes := remotes_of(self.config.remote, settings, timeout))):
            return None
        if not isinstance(store, FilesystemStore):
            raise fail(ResolutionStage.CONFIGURATION, FailureCode.UNSUPPORTED, "Providers need raywei's own store.")

        install = functools.partial(import_from, remotes, store.domain, self.identity, timeout, settings.idle_seconds)
        found = store.lease_after(self.identity, self.config.integrity.local_lookup, timeout, install)
        if is_remote(found) and found.status is not StoreStatus.MISS and self.obstacle is None:
            assert found.failure is not None
            log.warning(
                "raywei cannot import %s, and will produce it: %s", self.identity.key[:12], found.failure.message
            )
        return found

    def build(self) -> StoreResult:
        assert self.producer is not None
        return self.store.get_or_build(BuildRequest(self.identity), self.producer, **self._how())

    def resolve(self, attempts: AttemptLog) -> StoreResult:
        attempts.set_subject(self.store, self.identity, self.source)
        if self.after_load:
            return self.build()
        stage, found = ResolutionStage.LOOKUP, self.look_up()
        if found.status not in ABSENT:
            return attempts.add(stage, found)
        obstacle, invalid = self.obstacle, found.status is StoreStatus.INVALID

        if isinstance(self.store, ClusterStore) and self.store.has_peers:
            attempts.add(stage, found, ResolutionAction.TRY_REMOTE)
            # One who can produce waits for other producers in the election.
            stage, found = ResolutionStage.REMOTE, self.store.fetch(self.identity, wait=bool(obstacle), **self._how())
            if not is_remote(found):
                return attempts.add(stage, found)

        if self.looks_outside:
            attempts.add(stage, found, ResolutionAction.TRY_REMOTE)
            stage, found = ResolutionStage.REMOTE, self.fetch_outside() or found
            if not is_remote(found) and found.status not in ABSENT:
                return attempts.add(stage, found)
            if found.failure and self.config.remote.on_local_miss is RemoteOnMiss.REQUIRE:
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


def is_remote(result: StoreResult) -> bool:
    """Whether it failed through no fault of this domain, so that the next place may do better."""
    return result.failure is not None and result.failure.stage is ResolutionStage.REMOTE
