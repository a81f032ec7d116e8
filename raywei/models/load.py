"""`raywei.load`: one rank's tensors, from the cache or else the ordinary way."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from raywei.cluster.protocol.cohort import UNKNOWN_VERDICT
from raywei.cluster.store import ClusterStore
from raywei.contracts.cohort import Cohort
from raywei.contracts.config import CarrierChoice, HostWeightRuntimeConfig, RuntimeMode
from raywei.contracts.failures import BAD_INPUT_CODES, HostWeightError, ResolutionStage, bad_argument, error_for
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.reports import (
    AttemptResult,
    ResolutionAction,
    ResolutionAttempt,
    ResolutionOutcome,
    ResolutionReport,
    StoreResult,
)
from raywei.memory.lease import HostWeightLease
from raywei.memory.mapping import Backing
from raywei.models.checkpoint_producer import CheckpointProducer
from raywei.models.request import Request, memo_of, whole_number, write_labels
from raywei.runtime.attempts import Attempts
from raywei.runtime.stores import store_from
from raywei.runtime.together import Participant, subject_of
from raywei.runtime.wish import Wish
from raywei.settings import Settings, read_settings

if TYPE_CHECKING:
    import torch

log = logging.getLogger("raywei")


def load(
    source: str | os.PathLike[str] | WeightArtifactIdentity,
    *,
    dtype: str | torch.dtype | None = None,
    tp_size: int = 1,
    tp_rank: int = 0,
    tp_plan: Mapping[str, Any] | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    variant: str | None = None,
    token: str | bool | None = None,
    root: str | os.PathLike[str] | None = None,
    mode: RuntimeMode | str | None = None,
    carrier: CarrierChoice | None = None,
    cohort: Cohort | None = None,
) -> HostWeightLease:
    """Lease one rank's tensors of a checkpoint: a Hub id, a folder or one file.

    Call it in the process that will use the tensors. The first caller in a cluster converts and splits the
    checkpoint for all `tp_size` ranks; the others wait for it, import their part if need be, and map it.
    `source` may also be the identity of an artifact that some node has; there is then no ordinary load.

    In `preferred` mode, the default, a failure of the cache ends in a private copy and one warning. In
    `required` mode it raises HostWeightError. Bad input raises in both, and is also a ValueError.
    The members of a `cohort` all get leases, or all fall back, or all raise.
    """

    def check() -> tuple[Request | WeightArtifactIdentity, int]:
        if isinstance(source, WeightArtifactIdentity):
            if (dtype, tp_size, tp_rank, tp_plan, revision, subfolder, variant) != (None, 1, 0, None, None, None, None):
                raise bad_argument(
                    "An identity names one rank's finished tensors, so it takes no dtype, TP or revision."
                )
            return source, 0
        request = Request(source, dtype, tp_size, tp_plan, revision, subfolder, variant, token)
        rank = whole_number("tp_rank", tp_rank)
        if not 0 <= rank < request.tp_size:
            raise bad_argument(
                f"tp_rank must be from 0 to {request.tp_size - 1} when tp_size is {tp_size}, not {rank}."
            )
        return request, rank

    if not isinstance(cohort, Cohort | None):
        raise bad_argument(f"cohort must be a raywei.Cohort, not {cohort!r:.80}.")
    try:
        loading = _Loading(read_settings(root=root, mode=mode, carrier=carrier), *check())
    except HostWeightError as error:
        if cohort is not None and mode != RuntimeMode.DISABLED:
            _tell(cohort, error, root)
        raise
    return loading.run(cohort)


class _Loading:
    def __init__(self, settings: Settings, wanted: Request | WeightArtifactIdentity, rank: int) -> None:
        self._settings, self._wanted, self._rank = settings, wanted, rank
        self._opened: tuple[HostWeightRuntimeConfig, ClusterStore] | None = None
        self._producer: CheckpointProducer | None = None
        self._pins: dict[str, str] = {}

    def run(self, cohort: Cohort | None) -> HostWeightLease:
        attempts = Attempts(self._settings.mode)
        if self._settings.mode is RuntimeMode.DISABLED:
            if not isinstance(self._wanted, Request):
                raise bad_argument("An identity can be loaded only from the cache, and the mode is disabled.")
            return self._load_privately(attempts.conclude(None).report, "the cache is disabled")
        resolution = attempts.conclude(self._pursue(cohort, attempts))
        if resolution.lease is None:
            return self._fall_back(resolution.report)
        if resolution.report.outcome is ResolutionOutcome.LOCAL_PRODUCTION and self._producer and self._opened:
            write_labels(self._opened[1].domain.paths, self._producer)
        return resolution.lease

    def _pursue(self, cohort: Cohort | None, attempts: Attempts) -> StoreResult:
        if cohort is None:
            try:
                return self._wish({}).pursue(attempts)
            except HostWeightError as error:
                return attempts.fail(error.failure)
        with contextlib.suppress(HostWeightError):  # `_wish` meets it again, and tells the others
            self._opened = store_from(self._settings)
        settings, store = self._settings, self._opened and self._opened[1]
        policy = {"the call": "load", **settings.model_dump(include={"mode", "validation", "timeout_seconds"})}
        participant = Participant(cohort, policy, store, settings.timeout_seconds, attempts)
        wanted = self._wanted
        result = participant.pursue(wanted.subject if isinstance(wanted, Request) else subject_of(wanted), self._wish)
        self._adopt(participant.pins)
        return result

    def _wish(self, pins: dict[str, str]) -> Wish:
        self._opened = config, store = self._opened or store_from(self._settings)
        if not isinstance(self._wanted, Request):
            return Wish(config, store, self._wanted, None)
        self._adopt(pins)
        producer = self._open_source(self._wanted)
        identity, terms = producer.identity(self._rank), {"tp_size": producer.tp_size}
        wish = Wish(config, store, identity, producer, terms=terms, pins=self._wanted.pins(producer))
        if producer.tp_size > 1:  # ranks that split nothing may each have a checkpoint of their own
            wish.terms |= {
                "the checkpoint's fingerprint": identity.source.fingerprint[:16],
                "dtype": identity.representation.dtype,
                "tp_plan": identity.layout.metadata.encoded.decode(),
            }
        return wish

    def _adopt(self, pins: dict[str, str]) -> None:
        self._pins = pins
        if self._producer and isinstance(self._wanted, Request):
            own = self._wanted.pins(self._producer)
            if any(pins.get(name, commit) != commit for name, commit in own.items()):
                self._producer = None

    def _open_source(self, request: Request) -> CheckpointProducer:
        if self._producer is None:
            self._producer = request.pinned(self._pins).producer(memo_of(self._opened and self._opened[1]))
        return self._producer

    def _fall_back(self, report: ResolutionReport) -> HostWeightLease:
        error = failure_of(report)
        hopeless = error.failure.code in BAD_INPUT_CODES or error.failure.details == UNKNOWN_VERDICT
        if hopeless or self._settings.mode is RuntimeMode.REQUIRED or not isinstance(self._wanted, Request):
            raise error
        reason = f"{error} ({error.failure.code})"
        log.warning("raywei loads %s without its cache: %s", self._open_source(self._wanted).checkpoint.label, reason)
        *earlier, last = report.attempts
        attempts = (*earlier, dataclasses.replace(last, action=ResolutionAction.CANONICAL_FALLBACK))
        report = dataclasses.replace(report, outcome=ResolutionOutcome.CANONICAL_FALLBACK, attempts=attempts)
        return self._load_privately(report, reason)

    def _load_privately(self, report: ResolutionReport, reason: str) -> HostWeightLease:
        assert isinstance(self._wanted, Request)
        started = time.monotonic()
        tensors = self._open_source(self._wanted).load_privately(self._rank)
        lease, elapsed = HostWeightLease(tensors, Backing("private", [], reason), None), time.monotonic() - started
        loading = ResolutionAttempt(
            ResolutionStage.CANONICAL_LOADING, AttemptResult.SUCCESS, ResolutionAction.RETURN_LEASE, elapsed
        )
        lease.report = dataclasses.replace(
            report, attempts=(*report.attempts, loading), elapsed_seconds=report.elapsed_seconds + elapsed
        )
        return lease


def failure_of(report: ResolutionReport) -> HostWeightError:
    """The error that a resolution without a lease stands for."""
    return error_for(next(attempt.failure for attempt in reversed(report.attempts) if attempt.failure))


def _tell(cohort: Cohort, error: HostWeightError, root: object) -> None:
    """Join only to bring bad input to the other members, who would otherwise wait for this one."""
    settings, store = Settings(), None
    with contextlib.suppress(HostWeightError):
        settings = read_settings(root=root)
        if settings.mode is RuntimeMode.DISABLED:
            return
        store = store_from(settings)[1]

    def refuse(_: object) -> None:
        raise error

    Participant(cohort, {}, store, settings.timeout_seconds, Attempts(settings.mode)).pursue(None, refuse)
