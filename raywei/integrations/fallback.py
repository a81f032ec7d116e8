"""Handing a model to the caller with its report, after a restore or after the library's ordinary load."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from raywei.contracts.cohort import Cohort
from raywei.contracts.config import RuntimeMode
from raywei.contracts.failures import FailureCode, HostWeightError, HostWeightFailure, ResolutionStage, fail
from raywei.contracts.reports import ResolutionReport
from raywei.integrations.call import LoadCall, LoadContext, model_in
from raywei.integrations.reports import ModelReport, remember
from raywei.runtime.fallback import fall_back
from raywei.runtime.resolver import allows_ordinary_load, resolver_for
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


def load_ordinarily(
    report: ResolutionReport, call: LoadCall, context: LoadContext, cohort: Cohort | None, load: Callable[[], Any]
) -> LoadedModel:
    """Fall back on the library's own `load`, or raise. `report` is of a resolution that gave no lease."""

    def is_allowed(failure: HostWeightFailure) -> bool:
        if context.settings.mode is RuntimeMode.REQUIRED:
            return False
        if failure.stage is not ResolutionStage.CANONICAL_LOADING:
            return allows_ordinary_load(failure)
        # Callers catch their library's own error for a bad source, so it gets to raise that. But it would load
        # a file that failed its checksum, and would leave the rest of a cohort waiting.
        return cohort is None and failure.code is not FailureCode.CHECKSUM_MISMATCH

    result, report, reason = fall_back(report, is_allowed, lambda: None if context.quiet else call.label, load)
    return loaded(result, ModelReport(report.outcome, "private", reason, attempts=report.attempts))


def as_reported(made: LoadedModel, call: LoadCall, context: LoadContext) -> LoadedModel:
    """Check that the restored model is still on the shared bytes. If it is not, report it as a fallback."""
    origin = origin_of(model := model_in(made.result))
    if not (origin and origin.regions) or (copied := first_copy(model, origin.regions)) is None:
        return made
    resolver = resolver_for(context.settings, None, "from_pretrained")
    report = resolver.give_up(refusal(f"{copied} is replaced by a copy once it has been loaded"))
    told = load_ordinarily(report, call, context, None, lambda: made.result).report
    return loaded(made.result, dataclasses.replace(told, source=made.report.source, revision=made.report.revision))


@contextlib.contextmanager
def loader_errors() -> Iterator[None]:
    """Turn a loader's exception into `producer_failed`. If the caller is at fault, the fallback raises it again."""
    try:
        yield
    except HostWeightError:
        raise
    except Exception as fault:
        log.debug("The loader raised", exc_info=True)
        message = f"The loader raised {type(fault).__name__}: {fault}"
        raise fail(ResolutionStage.PRODUCTION, FailureCode.PRODUCER_FAILED, message) from fault
