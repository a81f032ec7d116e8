"""One call that has an ordinary load to fall back on: its store, its attempts, and what its failure means."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable

from raywei.consensus.cohort import UNKNOWN_VERDICT, Vote
from raywei.contracts.cohort import Cohort
from raywei.contracts.config import HostWeightRuntimeConfig, RuntimeMode
from raywei.contracts.failures import (
    BAD_INPUT_CODES,
    HostWeightError,
    HostWeightFailure,
    ResolutionStage,
    bad_argument,
    error_for,
    resource_limits,
)
from raywei.contracts.reports import (
    AttemptResult,
    HostWeightResolution,
    ResolutionAction,
    ResolutionAttempt,
    ResolutionOutcome,
    ResolutionReport,
)
from raywei.runtime.attempt_log import AttemptLog
from raywei.runtime.cluster_store import ClusterStore
from raywei.runtime.cohort_member import CohortMember
from raywei.runtime.request import ResolveRequest
from raywei.runtime.stores import store_from
from raywei.settings import Settings, read_settings

Revisions = dict[str, str]


class Resolver:
    """`call` names the entry point, which all of a cohort's members must have used."""

    def __init__(self, settings: Settings, cohort: Cohort | None, call: str) -> None:
        self.settings, self.cohort, self._call = settings, cohort, call
        self.attempts = AttemptLog(settings.mode, _allows_ordinary_load)
        self.revisions: Revisions = {}  # as the cohort agreed them
        self._opened: tuple[HostWeightRuntimeConfig, ClusterStore] | None = None

    @property
    def store(self) -> ClusterStore | None:
        """If it has been opened."""
        return self._opened[1] if self._opened else None

    def open(self) -> tuple[HostWeightRuntimeConfig, ClusterStore]:
        with resource_limits():
            self._opened = self._opened or store_from(self.settings)
        return self._opened

    def resolve(self, subject: object, prepare: Callable[[Revisions], ResolveRequest]) -> HostWeightResolution:
        if self.cohort is None:
            try:
                with resource_limits():
                    result = prepare({}).pursue(self.attempts)
            except HostWeightError as error:
                result = self.attempts.fail(error.failure)
        else:
            participant = self._participant(self.cohort)
            result = participant.pursue(subject, prepare)
            self.revisions = participant.revisions | self.revisions
        return self.attempts.conclude(result)

    def agree(self, subject: object, prepare: Callable[[Revisions], Revisions]) -> ResolutionReport | None:
        """Have every member `prepare`, on equal pins. Returns a report only if any failed."""
        if self.cohort is None:
            try:
                with resource_limits():
                    prepare({})
            except HostWeightError as error:
                return self.give_up(error)
            return None
        participant = self._participant(self.cohort)
        result = participant.pursue(subject, lambda revisions: Vote("", True, False, {}, prepare(revisions)))
        self.revisions = participant.revisions
        return self.attempts.conclude(result).report if result.failure else None

    def give_up(self, error: HostWeightError) -> ResolutionReport:
        return self.attempts.conclude(self.attempts.fail(error.failure)).report

    def may_fall_back(self, error: HostWeightError) -> bool:
        return _allows_ordinary_load(error.failure) and self.settings.mode is not RuntimeMode.REQUIRED

    def _participant(self, cohort: Cohort) -> CohortMember:
        with contextlib.suppress(HostWeightError):  # `prepare` meets it again, and tells the others
            self.open()
        shared = self.settings.model_dump(include={"mode", "validation", "timeout_seconds", "remote_on_miss"})
        policy = {"the call": self._call, **shared}
        return CohortMember(cohort, policy, self.store, self.settings.timeout_seconds, self.attempts)


def _allows_ordinary_load(failure: HostWeightFailure) -> bool:
    return failure.code not in BAD_INPUT_CODES and failure.details != UNKNOWN_VERDICT


def failure_of(report: ResolutionReport) -> HostWeightError:
    """The error that a resolution without a lease stands for."""
    return error_for(next(attempt.failure for attempt in reversed(report.attempts) if attempt.failure))


def after_ordinary_load(report: ResolutionReport, seconds: float) -> ResolutionReport:
    """`report` is of a resolution that gave no lease."""
    attempts, outcome = [*report.attempts], report.outcome
    if attempts:
        attempts[-1] = dataclasses.replace(attempts[-1], action=ResolutionAction.CANONICAL_FALLBACK)
        outcome = ResolutionOutcome.CANONICAL_FALLBACK
    stage, action = ResolutionStage.CANONICAL_LOADING, ResolutionAction.RETURN_LEASE
    attempts.append(ResolutionAttempt(stage, AttemptResult.SUCCESS, action, seconds))
    return ResolutionReport(report.resolution_id, outcome, tuple(attempts), report.elapsed_seconds + seconds)


def require_cohort(cohort: object) -> None:
    if not isinstance(cohort, Cohort | None):
        raise bad_argument(f"cohort must be a raywei.Cohort, not {cohort!r:.80}.")


def report_bad_input(cohort: Cohort | None, error: HostWeightError, root: object, mode: object) -> None:
    """Join only to bring bad input to the other members, who would otherwise wait for this one."""
    if cohort is None or mode == RuntimeMode.DISABLED:
        return
    settings, store = Settings(), None
    with contextlib.suppress(HostWeightError):
        settings = read_settings(root=root)
        if settings.mode is RuntimeMode.DISABLED:
            return
        store = store_from(settings)[1]

    def refuse(_: object) -> None:
        raise error

    CohortMember(cohort, {}, store, settings.timeout_seconds, AttemptLog(settings.mode)).pursue(None, refuse)
