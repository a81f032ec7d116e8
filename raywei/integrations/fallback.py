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
from raywei.integrations.call import LoadCall, LoadContext, model_in
from raywei.integrations.reports import ModelReport, remember
from raywei.runtime.resolver import Resolver, after_ordinary_load, failure_of
from raywei.snapshot.capture import Layout
from raywei.snapshot.origin import origin_of
from raywei.snapshot.sharing import first_copy
from raywei.snapshot.tree import refusal

log = logging.getLogger("raywei")


class LoadedModel(NamedTuple):
    result: Any  # what the library's loader returns
    report: ModelReport
    layout: Layout | None = None  # if it was restored


def loaded(result: Any, report: ModelReport, layout: Layout | None = None) -> LoadedModel:
    remember(model_in(result), report)
    return LoadedModel(result, report, layout)


def fall_back(
    resolver: Resolver, report: ResolutionReport, call: LoadCall, context: LoadContext, load: Callable[[], Any]
) -> LoadedModel:
    """`report` is of a resolution that gave no lease, or of none because the cache is disabled."""
    error = failure_of(report) if report.attempts else None
    if error is not None and not _may_fall_back(resolver, error):
        raise error
    started = time.monotonic()
    try:
        result = load()
    except Exception as fault:
        if error is not None and error.failure.code is FailureCode.CANONICAL_SOURCE_FAILED:
            fault.add_note(f"raywei: {error}")
        raise
    reason = "the cache is disabled" if error is None else f"{error} ({error.failure.code})"
    if error is not None and not context.quiet:
        log.warning("raywei loads %s without its cache: %s", call.label, reason)
    report = after_ordinary_load(report, time.monotonic() - started)
    return loaded(result, ModelReport(report.outcome, "private", reason, attempts=report.attempts))


def as_reported(made: LoadedModel, call: LoadCall, context: LoadContext) -> LoadedModel:
    """Check, as a model is handed over, that what ran after its restore has left it on the shared bytes."""
    origin = origin_of(model := model_in(made.result))
    if not (origin and origin.regions) or (copied := first_copy(model, origin.regions)) is None:
        return made
    resolver = Resolver(context.settings, None, "from_pretrained")
    report = resolver.give_up(refusal(f"{copied} is replaced by a copy once it has been loaded"))
    return fall_back(resolver, report, call, context, lambda: made.result)


def _may_fall_back(resolver: Resolver, error: HostWeightError) -> bool:
    failure = error.failure
    if failure.stage is not ResolutionStage.CANONICAL_LOADING:
        return resolver.may_fall_back(error)
    # Callers catch their library's own error for a bad source, so it gets to raise that. But it would load
    # a file that failed its checksum, and would leave the rest of a cohort waiting.
    is_alone, is_wrong = resolver.cohort is None, failure.code is FailureCode.CHECKSUM_MISMATCH
    return is_alone and not is_wrong and resolver.settings.mode is not RuntimeMode.REQUIRED


@contextlib.contextmanager
def loader_errors() -> Iterator[None]:
    """If the fault is the caller's, the ordinary load will raise it again. If it is raywei's, that load will work."""
    try:
        yield
    except HostWeightError:
        raise
    except Exception as fault:
        log.debug("The loader raised", exc_info=True)
        message = f"The loader raised {type(fault).__name__}: {fault}"
        raise fail(ResolutionStage.PRODUCTION, FailureCode.PRODUCER_FAILED, message) from fault
