"""The contract's runtime."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable
from typing import Self, TypeVar

from raywei.contracts.cohort import Cohort
from raywei.contracts.config import HostWeightRuntimeConfig, RuntimeMode
from raywei.contracts.failures import HostWeightError, resource_limits
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.protocols import HostWeightStore, LookupPhase, WeightProducer
from raywei.contracts.reports import (
    HostWeightResolution,
    PostLoadPublicationOutcome,
    PostLoadPublicationReport,
    ResolutionReport,
    StoreResult,
    StoreStatus,
)
from raywei.runtime.attempt_log import AttemptLog
from raywei.runtime.cohort_member import CohortMember, Prepare, subject_of
from raywei.runtime.request import ResolveRequest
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
            with contextlib.suppress(HostWeightError):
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
        self,
        identity: WeightArtifactIdentity | None = None,
        *,
        producer: WeightProducer | None = None,
        cohort: Cohort | None = None,
    ) -> HostWeightResolution:
        """Lease the artifact from this domain, a peer, a provider or the producer. Of all who ask at once, one works.

        With a `cohort`, every member calls it with its own identity. All get leases, or all report one cause.
        """
        attempts, result = AttemptLog(self.config.mode), None
        if self.enabled:
            if identity is None:
                raise ValueError("resolve() needs an identity unless the runtime is disabled.")
            if cohort is not None:
                result = self._together(
                    cohort, "resolve", identity, attempts, lambda _: self._request(identity, producer)
                )
            else:
                result = self._alone(attempts, lambda: self._request(identity, producer).pursue(attempts))
        resolution = attempts.conclude(result)
        _notify(self._observer, resolution.report)
        return resolution

    def publish_after_load(
        self,
        identity: WeightArtifactIdentity | None = None,
        *,
        producer: WeightProducer | None = None,
        cohort: Cohort | None = None,
    ) -> PostLoadPublicationReport:
        """Publish from a model that was loaded the ordinary way, for later starts. It gives no lease."""
        started, attempts = time.monotonic(), AttemptLog(self.config.mode)
        allowed = self.config.production.allow_post_load_publish
        key, result = None, StoreResult(StoreStatus.MISS)
        if not self.enabled:
            outcome = PostLoadPublicationOutcome.RUNTIME_DISABLED
        elif not allowed:
            if cohort is not None:  # the others must hear of it if their policy is not the same
                result = self._together(cohort, "publish_after_load", identity, attempts, lambda _: None)
            outcome = (
                PostLoadPublicationOutcome.FAILED if result.failure else PostLoadPublicationOutcome.POLICY_DISABLED
            )
        elif identity is None or producer is None or producer.spec.lookup_phase is not LookupPhase.POST_LOAD_ONLY:
            raise ValueError("publish_after_load() needs an identity and a POST_LOAD_ONLY producer.")
        else:
            request = functools.partial(self._request, identity, producer, after_load=True)
            if cohort is not None:
                result = self._together(cohort, "publish_after_load", identity, attempts, lambda _: request())
            else:
                result = self._alone(attempts, lambda: request().build())
            if result.lease is not None:
                result.lease.close()
            key, outcome = identity.key, _PUBLICATION_OUTCOMES.get(result.status, PostLoadPublicationOutcome.FAILED)
        report = PostLoadPublicationReport(new_id(), outcome, key, time.monotonic() - started, result.failure)
        _notify(self._publication_observer, report)
        return report

    def _alone(self, attempts: AttemptLog, pursue: Callable[[], StoreResult]) -> StoreResult:
        try:
            with resource_limits():
                return pursue()
        except HostWeightError as error:
            return attempts.fail(error.failure)

    def _together(
        self, cohort: Cohort, call: str, identity: WeightArtifactIdentity | None, attempts: AttemptLog, prepare: Prepare
    ) -> StoreResult:
        if not isinstance(cohort, Cohort):
            raise ValueError(f"cohort must be a raywei.Cohort, not {cohort!r:.80}.")
        config, timeout = self.config, self.config.wait.coordination_timeout_seconds
        policy = {"the call": call, "mode": config.mode, "coordination_timeout_seconds": timeout}
        for part in (config.production, config.integrity):
            policy |= dataclasses.asdict(part)
        policy["on_local_miss"] = config.remote.on_local_miss
        with contextlib.suppress(HostWeightError):  # `prepare` meets it again, and tells the others
            self._open_store()
        return CohortMember(cohort, policy, self.store, timeout, attempts).pursue((call, subject_of(identity)), prepare)

    def _request(
        self, identity: WeightArtifactIdentity, producer: WeightProducer | None, after_load: bool = False
    ) -> ResolveRequest:
        return ResolveRequest(self.config, self._open_store(), identity, producer, after_load)

    def _open_store(self) -> HostWeightStore:
        """A domain that could not be opened is tried again on each call."""
        if self.store is None:
            with resource_limits():
                self.store = store_for(self.config)
        return self.store


def _notify(observer: Callable[[Report], None] | None, report: Report) -> None:
    if observer is not None:
        try:
            observer(report)
        except Exception:
            log.exception("An observer raised, which changes no outcome")
