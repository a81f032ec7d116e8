"""vLLM-Omni's entry point, which runs in each of its processes.

Omni's runtime reads only its own root, in the format that raywei shares. The plugin fills that root from other nodes
before Omni takes a miss for final, and tells them what Omni publishes. Every lease is still Omni's own.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import logging
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from raywei.cluster import ray_private
from raywei.cluster.kv import KVError
from raywei.contracts.cohort import Cohort
from raywei.contracts.config import RuntimeMode
from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, fail
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.records import IdentityValidationError
from raywei.runtime.connection import joined
from raywei.runtime.fallback import failure_of
from raywei.runtime.request import ResolveRequest
from raywei.runtime.resolver import Revisions, resolver_for
from raywei.runtime.stores import domain_from
from raywei.settings import Settings, engine_address, export_engine_address, read_settings
from raywei.transfer import directory

log = logging.getLogger("vllm.raywei")  # vLLM shows only its own loggers' INFO lines

_OMNI = "vllm_omni.host_weight_runtime"


@functools.cache
def register() -> None:
    try:
        runtime = importlib.import_module(_OMNI).HostWeightRuntime
        wrapped = _importing(runtime.resolve), _advertising(runtime.publish_after_load)
    except (ImportError, AttributeError) as fault:  # Omni would not start
        log.info("raywei does not know this version of vLLM-Omni: %s", fault)
        return
    runtime.resolve, runtime.publish_after_load = wrapped
    if node := ray_private.connected_node():  # its worker processes would have no way to find this cluster
        export_engine_address(sys.modules["ray"].get_runtime_context().gcs_address, node)


def _importing(resolve: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(resolve)
    def import_and_resolve(runtime: Any, identity: Any = None, **options: Any) -> Any:
        found = resolve(runtime, identity, **options)
        if (settings := _settings_for(runtime)) is None:
            return found
        if found.lease is None and runtime.store is not None:
            with joined():
                resolver = resolver_for(settings, None, _OMNI)
                imported = resolver.resolve(None, lambda _: ResolveRequest(*resolver.open(), _ours(identity), None))
            if imported.lease is None:
                log.info("raywei did not import %s: %s", identity.key[:12], failure_of(imported.report))
            else:
                with imported.lease:  # so that nothing evicts it meanwhile
                    found = resolve(runtime, identity, **options)
                log.info("raywei imported %s in %.2f s", identity.key[:12], imported.report.elapsed_seconds)
        return _agreed(found, runtime, settings) if dist.is_initialized() and dist.get_world_size() > 1 else found

    return import_and_resolve


def _ours(identity: Any) -> WeightArtifactIdentity:
    try:
        return WeightArtifactIdentity.from_dict(identity.to_dict())
    except IdentityValidationError as fault:
        raise fail(
            ResolutionStage.LOOKUP, FailureCode.LOCAL_MISS, f"Its identity is of a later kind: {fault}"
        ) from None


def _agreed(found: Any, runtime: Any, settings: Settings) -> Any:
    """All of a replica's workers must call this. Each keeps its lease only if all have one."""

    def vote(_: Revisions) -> Revisions:
        if found.lease is None:
            causes = [attempt.failure.message for attempt in found.report.attempts if attempt.failure]
            message = f"vLLM-Omni has no lease: {causes[0] if causes else found.report.outcome.value}."
            raise fail(ResolutionStage.LOOKUP, FailureCode.LOCAL_MISS, message, retryable=True)
        return {}

    # They vote through their process group, so a warm start does not join Ray.
    resolver = resolver_for(settings.model_copy(update={"address": None}), Cohort.from_process_group(), _OMNI)
    if (report := resolver.agree("resolve", vote)) is None:
        return found
    if found.lease is not None:
        found.lease.close()
    omni: Any = importlib.import_module(_OMNI)
    fails = runtime.config.mode is omni.RuntimeMode.REQUIRED or found.report.outcome is omni.ResolutionOutcome.FAILED
    stage, message = omni.ResolutionStage.LOOKUP, str(failure_of(report))
    failure = omni.HostWeightFailure(stage, omni.FailureCode.LOCAL_MISS, True, message, omni.CanonicalJson.empty())
    action = omni.ResolutionAction.FAIL_STARTUP if fails else omni.ResolutionAction.CANONICAL_FALLBACK
    attempt = omni.ResolutionAttempt(stage, omni.AttemptResult.ERROR, action, report.elapsed_seconds, failure)
    outcome = omni.ResolutionOutcome.FAILED if fails else omni.ResolutionOutcome.CANONICAL_FALLBACK
    attempts = (*found.report.attempts, attempt)
    return omni.HostWeightResolution(dataclasses.replace(found.report, outcome=outcome, attempts=attempts))


def _advertising(publish: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(publish)
    def publish_and_advertise(runtime: Any, *arguments: Any, **options: Any) -> Any:
        report = publish(runtime, *arguments, **options)
        if report.outcome.value in ("published", "joined", "already_present") and (settings := _settings_for(runtime)):
            try:
                with joined(settings):
                    if node := ray_private.connected_node():
                        directory.advertise(domain_from(settings), node, [report.identity_digest])
            except (HostWeightError, KVError) as error:
                log.warning("raywei cannot tell other nodes about %s: %s", report.identity_digest[:12], error)
        return report

    return publish_and_advertise


def _settings_for(runtime: Any) -> Settings | None:
    """Return raywei's settings on Omni's root, or None if there is nowhere to import from."""
    if not runtime.enabled:
        return None
    try:
        settings = read_settings(root=runtime.config.domain.root, carrier="file", scope="node")  # Omni maps files
    except HostWeightError as error:
        log.warning("raywei leaves vLLM-Omni's runtime alone: %s", error)
        return None
    address = settings.address or engine_address()
    if settings.mode is RuntimeMode.DISABLED or not (address or settings.remote or ray_private.connected_node()):
        return None
    return settings.model_copy(update={"address": address})
