"""The one place where results become a report, and reach the log, the metrics and a domain's slow starts."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import time
from collections.abc import Callable, Iterator

from raywei import metrics
from raywei.contracts.config import RuntimeMode
from raywei.contracts.failures import HostWeightFailure, ResolutionStage
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.protocols import HostWeightStore
from raywei.contracts.reports import (
    AttemptResult,
    HostWeightResolution,
    ResolutionAction,
    ResolutionAttempt,
    ResolutionOutcome,
    ResolutionReport,
    StoreResult,
    StoreStatus,
)
from raywei.runtime.miss_diff import COMPILE_CACHE, is_expected, is_near_miss
from raywei.store.files import new_id
from raywei.store.filesystem import FilesystemStore
from raywei.store.labels import SourceName
from raywei.store.lease import HostWeightLease, provenance_so_far
from raywei.store.results import store_result
from raywei.store.slow_loads import record_slow_load
from raywei.transfer.names import PRODUCER as PUBLISHER

log = logging.getLogger("raywei")

_SLOW_HIT_SECONDS = 1.0
_RESULTS = {
    StoreStatus.HIT: AttemptResult.HIT,
    StoreStatus.MISS: AttemptResult.MISS,
    StoreStatus.BUILT: AttemptResult.SUCCESS,
    StoreStatus.JOINED: AttemptResult.SUCCESS,
    StoreStatus.INVALID: AttemptResult.ERROR,
    StoreStatus.TIMEOUT: AttemptResult.TIMEOUT,
    StoreStatus.FAILED: AttemptResult.ERROR,
}
_ORIGINS = {None: "produced", "ray": "peer", "numa": "numa"}  # by provider

_is_prewarm = contextvars.ContextVar("raywei_is_prewarm", default=False)


@contextlib.contextmanager
def prewarming() -> Iterator[None]:
    """Mark this thread's resolutions as a prewarm's. They are meant to miss, so they are no slow starts."""
    token = _is_prewarm.set(True)
    try:
        yield
    finally:
        _is_prewarm.reset(token)


class AttemptLog:
    """The steps of one resolution, each timed from the end of the one before.

    `falls_back` says which failures the caller answers with its ordinary load in `preferred` mode, so that the report
    and the metrics say how the call really ends. Without it, those are the retryable ones.
    """

    def __init__(self, mode: RuntimeMode, falls_back: Callable[[HostWeightFailure], bool] | None = None) -> None:
        self._mode, self.falls_back = mode, falls_back
        self._attempts: list[ResolutionAttempt] = []
        self._started = self._last = time.monotonic()
        self._subject: tuple[HostWeightStore, WeightArtifactIdentity] | None = None
        self._source: SourceName | None = None
        self._untold_miss: HostWeightFailure | None = None

    def set_subject(self, store: HostWeightStore, identity: WeightArtifactIdentity, source: SourceName | None) -> None:
        """Say which artifact is wanted, so that a slow load can be recorded in its store."""
        self._subject, self._source = (store, identity), source

    def add(self, stage: ResolutionStage, result: StoreResult, action: ResolutionAction | None = None) -> StoreResult:
        """Record a step's result. With no `action`, nothing more will be tried."""
        if action is None:
            action = ResolutionAction.RETURN_LEASE if result.lease else self._action_after(result)
        self._add(stage, _RESULTS[result.status], action, result.failure)
        return result

    def fail(self, failure: HostWeightFailure) -> StoreResult:
        status = StoreStatus.TIMEOUT if store_result(failure).status is StoreStatus.TIMEOUT else StoreStatus.FAILED
        return self.add(failure.stage, StoreResult(status, failure=failure))

    def skip(self, failure: HostWeightFailure) -> StoreResult:
        result = StoreResult(StoreStatus.FAILED, failure=failure)
        self._add(failure.stage, AttemptResult.SKIPPED, self._action_after(result), failure)
        return result

    def conclude(self, result: StoreResult | None) -> HostWeightResolution:
        """Make the report. `result` is that of the last attempt, or None if the cache is disabled."""
        lease = result.lease if result else None
        if result is None:
            outcome = ResolutionOutcome.CANONICAL_DIRECT
        elif lease is None:
            falls_back = self._attempts[-1].action is ResolutionAction.CANONICAL_FALLBACK
            outcome = ResolutionOutcome.CANONICAL_FALLBACK if falls_back else ResolutionOutcome.FAILED
        elif result.status is StoreStatus.HIT:
            outcome = ResolutionOutcome.LOCAL_HIT
        else:
            imported = provenance_so_far(lease).provider_id is not None
            outcome = ResolutionOutcome.REMOTE_IMPORT if imported else ResolutionOutcome.LOCAL_PRODUCTION
        resolution_id = new_id() if lease is None else provenance_so_far(lease).resolution_id
        report = ResolutionReport(resolution_id, outcome, tuple(self._attempts), time.monotonic() - self._started)
        if lease is not None:
            lease.report = report
        self._account_for(report, lease)
        return HostWeightResolution(report, lease)

    def _account_for(self, report: ResolutionReport, lease: HostWeightLease | None) -> None:
        by = _asker(self._subject[1] if self._subject else None)
        metrics.count_resolution(report.outcome, lease.carrier if lease else "none", report.elapsed_seconds, by)
        if lease is not None and metrics.is_reporting():
            is_hit = report.outcome is ResolutionOutcome.LOCAL_HIT
            origin = "stored" if is_hit else _ORIGINS.get(provenance_so_far(lease).provider_id, "remote")
            metrics.count_leased_bytes(origin, sum(region.length for region in lease.mapped_regions), by)
            if self._source and self._source.version and by == "load":
                metrics.show_loaded_version(self._source.published_name, int(self._source.version))
        if report.outcome is ResolutionOutcome.LOCAL_HIT and report.elapsed_seconds < _SLOW_HIT_SECONDS:
            return
        if lease is None and report.attempts and (failure := report.attempts[-1].failure):
            metrics.count_failure(failure.code)
        self._tell_of_miss(logging.INFO, "raywei missed")  # an import is routine, and a fallback has its own warning
        if self._subject and not (by == "version" and lease) and isinstance(store := self._subject[0], FilesystemStore):
            record_slow_load(store.domain.paths, _describe_start(self._subject[1], report, lease))

    def _tell_of_miss(self, level: int, lead: str) -> None:
        if self._untold_miss:
            is_routine = _is_prewarm.get() or is_expected(self._untold_miss)
            log.log(logging.INFO if is_routine else level, "%s: %s", lead, self._untold_miss.message)
            self._untold_miss = None

    def _action_after(self, result: StoreResult) -> ResolutionAction:
        can_go_on = self.falls_back(result.failure) if self.falls_back and result.failure else is_retryable(result)
        falls_back = can_go_on and self._mode is RuntimeMode.PREFERRED
        return ResolutionAction.CANONICAL_FALLBACK if falls_back else ResolutionAction.FAIL_STARTUP

    def _add(
        self, stage: ResolutionStage, result: AttemptResult, action: ResolutionAction, failure: HostWeightFailure | None
    ) -> None:
        now = time.monotonic()
        self._attempts.append(ResolutionAttempt(stage, result, action, now - self._last, failure))
        self._last = now
        if failure and is_near_miss(failure):
            self._untold_miss = failure
        if action is ResolutionAction.TRY_PRODUCER:  # now, since a slow start may be killed before it ends
            self._tell_of_miss(logging.WARNING, "raywei has to produce an artifact")


def _asker(identity: WeightArtifactIdentity | None) -> str:
    """Return the metrics' `by` label. A version's parts and a compile cache come with a load that is counted itself."""
    if identity and identity.producer.producer_id == PUBLISHER.producer_id:
        return "version"
    if identity and identity.component.name == COMPILE_CACHE:
        return "compile_cache"
    return "prewarm" if _is_prewarm.get() else "load"


def _describe_start(
    identity: WeightArtifactIdentity, report: ResolutionReport, lease: HostWeightLease | None
) -> dict[str, object]:
    steps = [
        {
            "stage": attempt.stage,
            "result": attempt.result,
            "seconds": round(attempt.elapsed_seconds, 3),
            "code": attempt.failure and attempt.failure.code,
            "message": attempt.failure and attempt.failure.message[:2000],
        }
        for attempt in report.attempts
    ]
    return {
        "key": identity.key,
        "outcome": report.outcome,
        "seconds": round(report.elapsed_seconds, 3),
        "carrier": lease and lease.carrier,
        "carrier_reason": lease and lease.carrier_reason,
        "steps": steps,
        "is_prewarm": _is_prewarm.get(),
    }


def is_retryable(result: StoreResult) -> bool:
    return result.status is not StoreStatus.FAILED or bool(result.failure and result.failure.retryable)
