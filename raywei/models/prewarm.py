"""Making every rank's artifact ahead of time, on this node."""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

from raywei.contracts.config import Carrier, RuntimeMode
from raywei.contracts.reports import ResolutionOutcome
from raywei.models.load import failure_of
from raywei.models.request import Request, write_labels
from raywei.runtime.runtime import HostWeightRuntime
from raywei.runtime.stores import store_from
from raywei.settings import Settings


class Warmed(NamedTuple):
    tp_rank: int
    key: str
    outcome: ResolutionOutcome
    size_bytes: int
    tensors: int
    carrier: Carrier
    carrier_reason: str | None


def prewarm(request: Request, settings: Settings) -> list[Warmed]:
    """Publish and stage all ranks, or raise HostWeightError: there is no ordinary load to fall back to."""
    config, store = store_from(settings.model_copy(update={"mode": RuntimeMode.REQUIRED}))
    runtime, paths = HostWeightRuntime(config, store), store.domain.paths
    producer = request.producer(paths, settings.timeout_seconds)
    outputs = producer.spec.outputs
    cold = {identity.key for identity in outputs if not os.path.exists(paths.artifact(identity.key))}
    warmed = []
    with contextlib.ExitStack() as leases:  # held to the end, or staging one rank could evict another
        for rank, identity in enumerate(outputs):
            resolution = runtime.resolve(identity, producer=producer)
            if resolution.lease is None:
                raise failure_of(resolution.report)
            lease = leases.enter_context(resolution.lease)
            # The first rank's production makes the others too, which then look like hits.
            outcome = ResolutionOutcome.LOCAL_PRODUCTION if identity.key in cold else resolution.report.outcome
            size = sum(tensor.nbytes for tensor in lease.tensors.values())
            warmed.append(
                Warmed(rank, identity.key, outcome, size, len(lease.tensors), lease.carrier, lease.carrier_reason)
            )
    write_labels(paths, producer)
    return warmed
