"""The votes of an update: one round of a cohort, with as many steps as the update needs."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from raywei.common.activity import counted_as_progress
from raywei.consensus.cohort import settle
from raywei.consensus.environment import drive
from raywei.consensus.round import Round
from raywei.contracts.cohort import Cohort
from raywei.contracts.config import RuntimeMode
from raywei.contracts.failures import (
    FailureCode,
    HostWeightError,
    HostWeightFailure,
    ResolutionStage,
    error_for,
    fail,
    resource_limits,
)
from raywei.runtime.cluster_store import ClusterStore
from raywei.runtime.cohort_member import CohortMember
from raywei.runtime.resolver import resolver_for
from raywei.settings import Settings

log = logging.getLogger("raywei")

Facts = dict[str, Any]


class Steps:
    """Barriers that all members pass in the same order. With no cohort, each only does its work."""

    def __init__(self, round: Round | None = None, call: str = "") -> None:
        self._round, self._policy = round, {"the call": call}

    def take(self, work: Callable[[], Facts | None], *, is_last: bool = False) -> list[Facts]:
        """Do `work`, and return each rank's result. If it fails on any rank, this raises that failure on all."""
        if self._round is None:
            with as_failures():
                return [work() or {}]
        try:
            with counted_as_progress("Updating"), as_failures():
                facts = (work() or {}) | {"ready": is_last}
        except HostWeightError as error:
            facts = {"failure": self._round.blame(error.failure)}
        return drive(self._round.gather(policy=self._policy, **facts))


def in_round(call: str, cohort: Cohort | None, settings: Settings, run: Callable[[Steps], object]) -> None:
    """Run the steps of `call`, which must end with one that `is_last`. It returns on all members, or raises on all.

    The exception is a member that loses the key-value store at the last step. Its failure has UNKNOWN_VERDICT.
    """
    if cohort is None:
        run(Steps())
        return
    resolver = resolver_for(settings, None, call)
    member = _Voter(cohort, {}, open_store(settings), settings.timeout_seconds, resolver.attempts)
    member.run = lambda round: run(Steps(round, call))
    if failure := member.resolve(call, lambda _: None).failure:
        raise error_for(failure)


def open_store(settings: Settings) -> ClusterStore | None:
    """Return None if it is disabled or unusable. What follows from that is the load's to say."""
    with contextlib.suppress(HostWeightError):
        if settings.mode is not RuntimeMode.DISABLED:
            return resolver_for(settings, None, "update").open()[1]
    return None


@contextlib.contextmanager
def as_failures() -> Iterator[None]:
    try:
        with resource_limits():
            yield
    except HostWeightError:
        raise
    except Exception as fault:
        log.debug("An update raised", exc_info=True)
        message = f"The update failed with {type(fault).__name__}: {fault}"
        raise fail(ResolutionStage.LIFECYCLE, FailureCode.RESTORE_PREFLIGHT_FAILED, message) from fault


class _Voter(CohortMember):
    run: Callable[[Round], object]

    async def take_part(self, round: Round) -> HostWeightFailure | None:
        async def work() -> None:
            self.run(round)

        try:
            return await settle(round, work)
        finally:
            del self.run
