"""The producer that captures whatever a loader finished."""

from __future__ import annotations

from collections.abc import Callable

import torch

from raywei.common.activity import counted_as_progress
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.protocols import (
    ArtifactWriter,
    CoordinationScope,
    LookupPhase,
    ProductionMetadata,
    ProductionSourceMode,
    WeightProductionSpec,
)
from raywei.contracts.records import CanonicalJson
from raywei.snapshot.capture import SCHEMA, Capture


class ModelProducer:
    """Captures a model for ModelRestorer, whose `schema` must be the identity's `restorer_schema`.

    `model` is a function that loads it, for `resolve`, or a loaded model, for `publish_after_load`. A loader
    that uses collectives needs the scope GROUP_COHORT. What cannot be kept ends in `producer_unsupported`.
    """

    def __init__(
        self,
        identity: WeightArtifactIdentity,
        model: torch.nn.Module | Callable[[], torch.nn.Module],
        *,
        scope: CoordinationScope = CoordinationScope.SINGLE_PROCESS,
    ) -> None:
        self._model, self._producer = model, identity.producer
        if self._producer.restorer_schema != SCHEMA:
            raise ValueError(f"The identity's restorer_schema must be {SCHEMA!r}, which is ModelRestorer.schema.")
        if not callable(model):
            raise ValueError(f"model must be an nn.Module or a function that returns one, not {model!r:.80}.")
        phase = LookupPhase.POST_LOAD_ONLY if isinstance(model, torch.nn.Module) else LookupPhase.PRE_LOAD_SAFE
        mode = ProductionSourceMode.FINALIZED_MODEL
        self.spec = WeightProductionSpec(self._producer.producer_id, (identity,), mode, scope, phase)

    def produce(self, writer: ArtifactWriter) -> ProductionMetadata:
        with counted_as_progress("Loading the model"):
            model = self._model if isinstance(self._model, torch.nn.Module) else self._model()
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"the loader returned {model!r:.80}, not an nn.Module")
        capture = Capture(model)
        capture.write(writer)
        return ProductionMetadata(self._producer.manifest_schema, SCHEMA, CanonicalJson.from_value(capture.layout))
