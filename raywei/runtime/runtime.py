"""The contract's runtime."""

from __future__ import annotations

import dataclasses
import logging
import time
from collections.abc import Callable
from typing import Self, TypeVar

from raywei.contracts.config import HostWeightRuntimeConfig, RuntimeMode
from raywei.contracts.failures import FailureCode, HostWeightError, HostWeightFailure, ResolutionStage
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.protocols import BuildRequest, HostWeightStore, LookupPhase, WeightProducer
from raywei.contracts.reports import (
    HostWeightResolution,
    PostLoadPublicationOutcome,
    PostLoadPublicationReport,
    ResolutionAction,
    ResolutionOutcome,
    ResolutionReport,
    StoreResult,
    StoreStatus,
)
from raywei.runtime.attempts import Attempts
from raywei.runtime.stores import store_for
from raywei.store.files import new_id

log = logging.getLogger("raywei")

Report = TypeVar("Report")

_PUBLICATION_OUTCOMES = {
    StoreStatus.HIT: PostLoadPublicationOutcome.ALREADY_PRESENT,
    StoreStatus.BUILT: PostLoadPublicationOutcome.PUBLISHED,
    StoreStatus.JOINED: PostLoadPublicationOutcome.JOINED,
}


class HostWeightRuntime:
    """Resolves identities to leases. It reports failures, and raises only for a caller's misuse."""

    def __init__(
        self,
        config: HostWeightRuntimeConfig,
        store: HostWeightStore | None = None,
        *,
        observer: Callable[[ResolutionReport], None] | None = None,
        publication_observer: Callable[[PostLoadPublicationReport], None] | None = None,
    ) -> None:
        self.config = config
        self.store = store
        self._observer, self._publication_observer = observer, publication_observer
        if self.enabled:
            self._open_store()

    @classmethod
    def from_config(
        cls,
        config: HostWeightRuntimeConfig,
        *,
        observer: Callable[[ResolutionReport], None] | None = None,
        publication_observer: Callable[[PostLoadPublicationReport], None] | None = None,
    ) -> Self:
        """A runtime on the configured domain. If that cannot be opened, each call says why."""
        return cls(config, observer=observer, publication_observer=publication_observer)

    @property
    def enabled(self) -> bool:
        return self.config.mode is not RuntimeMode.DISABLED

    def resolve(
        self, identity: WeightArtifactIdentity | None = None, *, producer: WeightProducer | None = None
    ) -> HostWeightResolution:
        """Lease the artifact, producing it if need be. Of all who ask at once, one runs its producer."""
        attempts = Attempts(self.config.mode)
        if not self.enabled:
            resolution = attempts.conclude(ResolutionOutcome.CANONICAL_DIRECT)
        elif identity is None:
            raise ValueError("resolve() needs an identity unless the runtime is disabled.")
        else:
            resolution = self._resolve(identity, producer, attempts)
        _notify(self._observer, resolution.report)
        return resolution

    def publish_after_load(
        self, identity: WeightArtifactIdentity | None = None, *, producer: WeightProducer | None = None
    ) -> PostLoadPublicationReport:
        """Publish from a model that was loaded the ordinary way, for later starts. It gives no lease."""
        started, key, failure = time.monotonic(), None, None
        if not self.enabled:
            outcome = PostLoadPublicationOutcome.RUNTIME_DISABLED
        elif not self.config.production.allow_post_load_publish:
            outcome = PostLoadPublicationOutcome.POLICY_DISABLED
        elif identity is None or producer is None or producer.spec.lookup_phase is not LookupPhase.POST_LOAD_ONLY:
            raise ValueError("publish_after_load() needs an identity and a POST_LOAD_ONLY producer.")
        else:
            result = self._build(identity, producer)
            if result.lease is not None:
                result.lease.close()
            key, failure = identity.key, result.failure
            outcome = _PUBLICATION_OUTCOMES.get(result.status, PostLoadPublicationOutcome.FAILED)
        report = PostLoadPublicationReport(new_id(), outcome, key, time.monotonic() - started, failure)
        _notify(self._publication_observer, report)
        return report

    def _resolve(
        self, identity: WeightArtifactIdentity, producer: WeightProducer | None, attempts: Attempts
    ) -> HostWeightResolution:
        store = self._open_store()
        if isinstance(store, HostWeightFailure):
            return attempts.fail(store)

        found = store.lookup(identity, validation=self.config.integrity.local_lookup, deadline=self._deadline())
        if found.lease is not None:
            return attempts.succeed(ResolutionStage.LOOKUP, found)
        if found.status not in (StoreStatus.MISS, StoreStatus.INVALID):
            return attempts.give_up(ResolutionStage.LOOKUP, found)

        if producer is None:
            return _not_produced(attempts, identity, found, "no producer was given")
        if not self.config.production.allow_local_build:
            return _not_produced(attempts, identity, found, "allow_local_build is off")
        if producer.spec.lookup_phase is LookupPhase.POST_LOAD_ONLY:
            return _not_produced(attempts, identity, found, "its producer runs only in publish_after_load()")

        missed = found.status is StoreStatus.MISS
        action = ResolutionAction.TRY_PRODUCER if missed else ResolutionAction.QUARANTINE_THEN_PRODUCE
        attempts.add(ResolutionStage.LOOKUP, found, action)
        built = self._build(identity, producer)
        if built.lease is not None:
            return attempts.succeed(ResolutionStage.PRODUCTION, built)
        return attempts.give_up(ResolutionStage.PRODUCTION, built)

    def _build(self, identity: WeightArtifactIdentity, producer: WeightProducer) -> StoreResult:
        store = self._open_store()
        if isinstance(store, HostWeightFailure):
            return StoreResult(StoreStatus.FAILED, failure=store)
        validation = self.config.integrity.local_lookup
        return store.get_or_build(BuildRequest(identity), producer, validation=validation, deadline=self._deadline())

    def _open_store(self) -> HostWeightStore | HostWeightFailure:
        """A domain that could not be opened is tried again on each call."""
        if self.store is None:
            try:
                self.store = store_for(self.config)
            except HostWeightError as error:
                return error.failure
        return self.store

    def _deadline(self) -> float:
        return time.monotonic() + self.config.wait.coordination_timeout_seconds


def _not_produced(
    attempts: Attempts, identity: WeightArtifactIdentity, found: StoreResult, why: str
) -> HostWeightResolution:
    if found.failure is None:
        miss = HostWeightFailure(
            ResolutionStage.LOOKUP, FailureCode.LOCAL_MISS, True, f"{identity.key[:12]} is not stored."
        )
        found = dataclasses.replace(found, failure=miss)
    attempts.add(ResolutionStage.LOOKUP, found, attempts.action_after(retryable=True))
    message = f"{identity.key[:12]} cannot be produced, because {why}."
    return attempts.skip(HostWeightFailure(ResolutionStage.PRODUCTION, FailureCode.PRODUCER_UNAVAILABLE, True, message))


def _notify(observer: Callable[[Report], None] | None, report: Report) -> None:
    if observer is not None:
        try:
            observer(report)
        except Exception:
            log.exception("An observer raised, which changes no outcome")
