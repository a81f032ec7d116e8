"""`raywei.load`: one rank's tensors, from the cache or else the ordinary way."""

from __future__ import annotations

import dataclasses
import logging
import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from raywei.contracts.config import CarrierChoice, RuntimeMode
from raywei.contracts.failures import BAD_INPUT_CODES, HostWeightError, ResolutionStage, bad_argument, error_for
from raywei.contracts.reports import (
    AttemptResult,
    ResolutionAction,
    ResolutionAttempt,
    ResolutionOutcome,
    ResolutionReport,
)
from raywei.memory.lease import HostWeightLease
from raywei.memory.mapping import Backing
from raywei.models.checkpoint_producer import CheckpointProducer
from raywei.models.request import Request, whole_number, write_labels
from raywei.runtime.attempts import Attempts
from raywei.runtime.runtime import HostWeightRuntime
from raywei.runtime.stores import store_from
from raywei.settings import read_settings

if TYPE_CHECKING:
    import torch

log = logging.getLogger("raywei")


def load(
    source: str | os.PathLike[str],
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
) -> HostWeightLease:
    """Lease one rank's tensors of a checkpoint: a Hub id, a folder or one file.

    Call it in the process that will use the tensors. The first caller on a node converts and splits the
    checkpoint for all `tp_size` ranks; those who ask meanwhile wait for it, and later ones only map it.

    In `preferred` mode, the default, a failure of the cache ends in a private copy and one warning. In
    `required` mode it raises HostWeightError. Bad input raises in both, and is also a ValueError.
    """
    settings = read_settings(root=root, mode=mode, carrier=carrier)
    request = Request(source, dtype, tp_size, tp_plan, revision, subfolder, variant, token)
    rank = whole_number("tp_rank", tp_rank)
    if not 0 <= rank < request.tp_size:
        raise bad_argument(f"tp_rank must be from 0 to {request.tp_size - 1} when tp_size is {tp_size}, not {rank}.")

    if settings.mode is RuntimeMode.DISABLED:
        report = Attempts(settings.mode).conclude(ResolutionOutcome.CANONICAL_DIRECT).report
        return _load_privately(request.producer(None, settings.timeout_seconds), rank, report, "the cache is disabled")
    try:
        config, store = store_from(settings)
    except HostWeightError as error:
        report = Attempts(settings.mode).fail(error.failure).report
        reason = _excuse(report, settings.mode)
        return _fall_back(request.producer(None, settings.timeout_seconds), rank, report, reason)

    producer = request.producer(store.domain.paths, settings.timeout_seconds)
    resolution = HostWeightRuntime(config, store).resolve(producer.identity(rank), producer=producer)
    if resolution.lease is None:
        return _fall_back(producer, rank, resolution.report, _excuse(resolution.report, settings.mode))
    if resolution.report.outcome is ResolutionOutcome.LOCAL_PRODUCTION:
        write_labels(store.domain.paths, producer)
    return resolution.lease


def failure_of(report: ResolutionReport) -> HostWeightError:
    """The error that a resolution without a lease stands for."""
    return error_for(next(attempt.failure for attempt in reversed(report.attempts) if attempt.failure))


def _excuse(report: ResolutionReport, mode: RuntimeMode) -> str:
    """Why the cache failed, if the ordinary load may follow. Else raise it."""
    error = failure_of(report)
    if mode is RuntimeMode.REQUIRED or error.failure.code in BAD_INPUT_CODES:
        raise error
    return f"{error} ({error.failure.code})"


def _fall_back(producer: CheckpointProducer, rank: int, report: ResolutionReport, reason: str) -> HostWeightLease:
    log.warning("raywei loads %s without its cache: %s", producer.checkpoint.label, reason)
    *earlier, last = report.attempts
    attempts = (*earlier, dataclasses.replace(last, action=ResolutionAction.CANONICAL_FALLBACK))
    report = dataclasses.replace(report, outcome=ResolutionOutcome.CANONICAL_FALLBACK, attempts=attempts)
    return _load_privately(producer, rank, report, reason)


def _load_privately(producer: CheckpointProducer, rank: int, report: ResolutionReport, reason: str) -> HostWeightLease:
    started = time.monotonic()
    lease = HostWeightLease(producer.load_privately(rank), Backing("private", [], reason), None)
    elapsed = time.monotonic() - started
    loading = ResolutionAttempt(
        ResolutionStage.CANONICAL_LOADING, AttemptResult.SUCCESS, ResolutionAction.RETURN_LEASE, elapsed
    )
    lease.report = dataclasses.replace(
        report, attempts=(*report.attempts, loading), elapsed_seconds=report.elapsed_seconds + elapsed
    )
    return lease
