"""How a call ends: on the shared copy, with the ordinary load, or in an error."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from raywei.contracts.config import RuntimeMode
from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, fail
from raywei.contracts.reports import ResolutionReport
from raywei.integrations.call import Call, Setup, model_in
from raywei.integrations.reports import ModelReport, remember
from raywei.runtime.resolver import Pursuit, after_ordinary_load, failure_of
from raywei.snapshot.capture import Layout
from raywei.snapshot.origin import lineage_of
from raywei.snapshot.sharing import first_copy
from raywei.snapshot.tree import refusal

log = logging.getLogger("raywei")


class Loaded(NamedTuple):
    result: Any  # what the library's loader returns
    report: ModelReport
    layout: Layout | None = None  # if it was restored


def loaded(result: Any, report: ModelReport, layout: Layout | None = None) -> Loaded:
    remember(model_in(result), report)
    return Loaded(result, report, layout)


def fall_back(pursuit: Pursuit, report: ResolutionReport, call: Call, setup: Setup, load: Callable[[], Any]) -> Loaded:
    """`report` is of a resolution that gave no lease, or of none because the cache is disabled."""
    error = failure_of(report) if report.attempts else None
    if error is not None and not _may_fall_back(pursuit, error):
        raise error
    started = time.monotonic()
    try:
        result = load()
    except Exception as fault:
        if error is not None and error.failure.code is FailureCode.CANONICAL_SOURCE_FAILED:
            fault.add_note(f"raywei: {error}")
        raise
    reason = "the cache is disabled" if error is None else f"{error} ({error.failure.code})"
    if error is not None and not setup.quiet:
        log.warning("raywei loads %s without its cache: %s", call.label, reason)
    report = after_ordinary_load(report, time.monotonic() - started)
    return loaded(result, ModelReport(report.outcome, "private", reason, attempts=report.attempts))


def as_reported(made: Loaded, call: Call, setup: Setup) -> Loaded:
    """Check, as a model is handed over, that what ran after its restore has left it on the shared bytes."""
    lineage = lineage_of(model := model_in(made.result))
    if not (lineage and lineage.regions) or (copied := first_copy(model, lineage.regions)) is None:
        return made
    pursuit = Pursuit(setup.settings, None, "from_pretrained")
    report = pursuit.give_up(refusal(f"{copied} is replaced by a copy once it has been loaded"))
    return fall_back(pursuit, report, call, setup, lambda: made.result)


def _may_fall_back(pursuit: Pursuit, error: HostWeightError) -> bool:
    failure = error.failure
    if failure.stage is not ResolutionStage.CANONICAL_LOADING:
        return pursuit.may_fall_back(error)
    # Callers catch their library's own error for a bad source, so it gets to raise that. But it would load
    # a file that failed its checksum, and would leave the rest of a cohort waiting.
    is_alone, is_wrong = pursuit.cohort is None, failure.code is FailureCode.CHECKSUM_MISMATCH
    return is_alone and not is_wrong and pursuit.settings.mode is not RuntimeMode.REQUIRED


@contextlib.contextmanager
def blaming_the_loader() -> Iterator[None]:
    """If the fault is the caller's, the ordinary load will raise it again. If it is raywei's, that load will work."""
    try:
        yield
    except HostWeightError:
        raise
    except Exception as fault:
        log.debug("The loader raised", exc_info=True)
        message = f"The loader raised {type(fault).__name__}: {fault}"
        raise fail(ResolutionStage.PRODUCTION, FailureCode.PRODUCER_FAILED, message) from fault
