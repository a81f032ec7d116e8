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
from raywei.memory.lease import HostWeightLease
from raywei.store.files import new_id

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

    def add(self, stage: ResolutionStage, result: StoreResult, action: ResolutionAction) -> None:
        self._add(stage, _RESULTS[result.status], action, result.failure)

    def succeed(self, stage: ResolutionStage, result: StoreResult) -> HostWeightResolution:
        self.add(stage, result, ResolutionAction.RETURN_LEASE)
        hit = result.status is StoreStatus.HIT
        return self.conclude(ResolutionOutcome.LOCAL_HIT if hit else ResolutionOutcome.LOCAL_PRODUCTION, result.lease)

    def give_up(self, stage: ResolutionStage, result: StoreResult) -> HostWeightResolution:
        retryable = result.status is not StoreStatus.FAILED or bool(result.failure and result.failure.retryable)
        self.add(stage, result, self.action_after(retryable=retryable))
        return self._end_without_lease()

    def fail(self, failure: HostWeightFailure) -> HostWeightResolution:
        return self.give_up(failure.stage, StoreResult(StoreStatus.FAILED, failure=failure))

    def skip(self, failure: HostWeightFailure) -> HostWeightResolution:
        self._add(failure.stage, AttemptResult.SKIPPED, self.action_after(retryable=failure.retryable), failure)
        return self._end_without_lease()

    def action_after(self, *, retryable: bool) -> ResolutionAction:
        falls_back = retryable and self._mode is RuntimeMode.PREFERRED
        return ResolutionAction.CANONICAL_FALLBACK if falls_back else ResolutionAction.FAIL_STARTUP

    def conclude(self, outcome: ResolutionOutcome, lease: HostWeightLease | None = None) -> HostWeightResolution:
        resolution_id = new_id() if lease is None else lease.provenance.resolution_id
        report = ResolutionReport(resolution_id, outcome, tuple(self._attempts), time.monotonic() - self._started)
        if lease is not None:
            lease.report = report
        return HostWeightResolution(report, lease)

    def _end_without_lease(self) -> HostWeightResolution:
        falls_back = self._attempts[-1].action is ResolutionAction.CANONICAL_FALLBACK
        return self.conclude(ResolutionOutcome.CANONICAL_FALLBACK if falls_back else ResolutionOutcome.FAILED)

    def _add(
        self, stage: ResolutionStage, result: AttemptResult, action: ResolutionAction, failure: HostWeightFailure | None
    ) -> None:
        now = time.monotonic()
        self._attempts.append(ResolutionAttempt(stage, result, action, now - self._last, failure))
        self._last = now
