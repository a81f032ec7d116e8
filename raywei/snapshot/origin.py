"""Which artifact a model was restored from, and how to lease that again."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raywei.contracts.cohort import Cohort
    from raywei.contracts.identity import WeightArtifactIdentity
    from raywei.contracts.reports import MappedHostRegion
    from raywei.runtime.runtime import HostWeightRuntime
    from raywei.settings import Settings


@dataclasses.dataclass(eq=False)
class ModelOrigin:
    """Where a model's weights came from. Nothing in it may refer to the model, which would then never be freed."""

    identity: WeightArtifactIdentity | None  # None for a pipeline, and after an ordinary load
    settings: Settings | None = None
    cohort: Cohort | None = None
    produce: Callable[[Cohort | None], None] | None = None  # makes the artifact again
    runtime: HostWeightRuntime | None = None  # of a caller who has no settings
    regions: Sequence[MappedHostRegion] = ()  # where its weights were restored, unless that was on a device


# By id, and not as an attribute, which a copy or a pickle of the model would carry along.
_origins: dict[int, ModelOrigin] = {}


def record_origin(model: object, origin: ModelOrigin) -> None:
    with contextlib.suppress(TypeError):
        if id(model) not in _origins:
            weakref.finalize(model, _origins.pop, id(model), None).atexit = False
        _origins[id(model)] = origin


def origin_of(model: object) -> ModelOrigin | None:
    return _origins.get(id(model))
