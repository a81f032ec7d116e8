"""`raywei.report`: how a model came to be loaded."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field

from raywei.contracts.config import Carrier
from raywei.contracts.failures import bad_argument
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.reports import ResolutionAttempt, ResolutionOutcome

_WORST_FIRST = (
    ResolutionOutcome.CANONICAL_FALLBACK,
    ResolutionOutcome.CANONICAL_DIRECT,
    ResolutionOutcome.LOCAL_PRODUCTION,
    ResolutionOutcome.REMOTE_IMPORT,
    ResolutionOutcome.LOCAL_HIT,
)


@dataclass(frozen=True)
class ModelReport:
    """How a model was loaded. A pipeline's has `components`, and the outcome, carrier and reason of the worst one."""

    outcome: ResolutionOutcome
    carrier: Carrier
    reason: str | None = None  # why it was loaded the ordinary way
    identity: WeightArtifactIdentity | None = None
    attempts: tuple[ResolutionAttempt, ...] = field(default=(), repr=False)
    components: Mapping[str, ModelReport] = field(default_factory=dict)
    source: str | None = None  # whose weights it has now, such as "raywei://policy@7". None if its models' differ
    revision: str | None = None  # that source's commit, or the number of its version


# By id, and not as an attribute, which a copy or a pickle of the model would carry along.
_reports: dict[int, ModelReport] = {}


def report(model: object) -> ModelReport:
    """Say how a model or pipeline from `raywei.from_pretrained`, or one of that pipeline's models, was loaded."""
    if not has_report(model):
        raise bad_argument(f"This {type(model).__name__} did not come from raywei.from_pretrained in this process.")
    made = _reports[id(model)]
    parts = {name: getattr(model, name, None) for name in made.components}
    now = {
        name: _reports.get(id(getattr(part, "_orig_mod", part)), made.components[name]) for name, part in parts.items()
    }
    # One of a pipeline's models may have been updated by itself.
    return made if now == made.components else combined(now)


def has_report(model: object) -> bool:
    return id(model) in _reports


def remember(model: object, made: ModelReport) -> None:
    with contextlib.suppress(TypeError):
        if id(model) not in _reports:
            weakref.finalize(model, _reports.pop, id(model), None)
        _reports[id(model)] = made


def combined(components: Mapping[str, ModelReport]) -> ModelReport:
    name, worst = min(components.items(), key=lambda item: _WORST_FIRST.index(item[1].outcome))
    return ModelReport(worst.outcome, worst.carrier, worst.reason and f"{name}: {worst.reason}", components=components)
