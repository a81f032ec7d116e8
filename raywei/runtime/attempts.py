"""The one place where results become a report."""

from __future__ import annotations

import time

from raywei.contracts.config import RuntimeMode
from raywei.contracts.failures import HostWeightFailure, ResolutionStage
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
from raywei.store.files import new_id
from raywei.store.results import store_result

_RESULTS = {
    StoreStatus.HIT: AttemptResult.HIT,
    StoreStatus.MISS: AttemptResult.MISS,
    StoreStatus.BUILT: AttemptResult.SUCCESS,
    StoreStatus.JOINED: AttemptResult.SUCCESS,
    StoreStatus.INVALID: AttemptResult.ERROR,
    StoreStatus.TIMEOUT: AttemptResult.TIMEOUT,
    StoreStatus.FAILED: AttemptResult.ERROR,
}


class Attempts:
    """The steps of one resolution, each timed from the end of the one before."""

    def __init__(self, mode: RuntimeMode) -> None:
        self._mode = mode
        self._attempts: list[ResolutionAttempt] = []
        self._started = self._last = time.monotonic()

    def add(self, stage: ResolutionStage, result: StoreResult, action: ResolutionAction | None = None) -> StoreResult:
        """Without an `action`, it is the last that will be tried."""
        if action is None:
            action = ResolutionAction.RETURN_LEASE if result.lease else self._action_after(is_retryable(result))
        self._add(stage, _RESULTS[result.status], action, result.failure)
        return result

    def fail(self, failure: HostWeightFailure) -> StoreResult:
        status = StoreStatus.TIMEOUT if store_result(failure).status is StoreStatus.TIMEOUT else StoreStatus.FAILED
        return self.add(failure.stage, StoreResult(status, failure=failure))

    def skip(self, failure: HostWeightFailure) -> StoreResult:
        self._add(failure.stage, AttemptResult.SKIPPED, self._action_after(failure.retryable), failure)
        return StoreResult(StoreStatus.FAILED, failure=failure)

    def conclude(self, result: StoreResult | None) -> HostWeightResolution:
        """`result` is that of the last attempt, or None if the cache is disabled."""
        lease = result.lease if result else None
        if result is None:
            outcome = ResolutionOutcome.CANONICAL_DIRECT
        elif lease is None:
            falls_back = self._attempts[-1].action is ResolutionAction.CANONICAL_FALLBACK
            outcome = ResolutionOutcome.CANONICAL_FALLBACK if falls_back else ResolutionOutcome.FAILED
        elif result.status is StoreStatus.HIT:
            outcome = ResolutionOutcome.LOCAL_HIT
        else:
            imported = lease.provenance.provider_id is not None
            outcome = ResolutionOutcome.REMOTE_IMPORT if imported else ResolutionOutcome.LOCAL_PRODUCTION
        resolution_id = new_id() if lease is None else lease.provenance.resolution_id
        report = ResolutionReport(resolution_id, outcome, tuple(self._attempts), time.monotonic() - self._started)
        if lease is not None:
            lease.report = report
        return HostWeightResolution(report, lease)

    def _action_after(self, retryable: bool) -> ResolutionAction:
        falls_back = retryable and self._mode is RuntimeMode.PREFERRED
        return ResolutionAction.CANONICAL_FALLBACK if falls_back else ResolutionAction.FAIL_STARTUP

    def _add(
        self, stage: ResolutionStage, result: AttemptResult, action: ResolutionAction, failure: HostWeightFailure | None
    ) -> None:
        now = time.monotonic()
        self._attempts.append(ResolutionAttempt(stage, result, action, now - self._last, failure))
        self._last = now


def is_retryable(result: StoreResult) -> bool:
    return result.status is not StoreStatus.FAILED or bool(result.failure and result.failure.retryable)
