"""Opening the store that a configuration, or the settings, ask for."""

from __future__ import annotations

import logging
import sys
from pathlib import Path

from raywei.cluster import connection
from raywei.cluster.store import ClusterStore
from raywei.contracts.config import (
    CapacityPolicy,
    HostWeightRuntimeConfig,
    IntegrityPolicy,
    StorageDomainPolicy,
    StorageScope,
    ValidationLevel,
    WaitPolicy,
)
from raywei.contracts.failures import BadInputError, FailureCode, HostWeightError, ResolutionStage, fail
from raywei.runtime.providers import remote_policy
from raywei.settings import Settings, read_settings
from raywei.store.domain import open_domain, real_root
from raywei.store.roots import root_of

log = logging.getLogger("raywei")


def store_for(config: HostWeightRuntimeConfig) -> ClusterStore:
    """The store of a contract configuration, whose policies must be its root's."""
    assert config.domain is not None
    settings = read_settings(carrier=config.carrier, mode=config.mode)
    join(settings)  # first, so that a cohort can be told of what follows
    _require_supported(config, config.domain)
    domain = open_domain(
        real_root(config.domain.root),
        policy=config.domain,
        capacity=config.capacity,
        trusted_only=config.integrity.require_trusted_permissions,
        timeout=config.wait.coordination_timeout_seconds,
    )
    return ClusterStore(domain, settings)


def store_from(settings: Settings) -> tuple[HostWeightRuntimeConfig, ClusterStore]:
    """The store that the settings name, and a configuration that adopts its root's policies."""
    join(settings)
    root = root_of(settings)
    domain = open_domain(root, timeout=settings.timeout_seconds)
    descriptor, limits = domain.descriptor, domain.limits
    config = HostWeightRuntimeConfig(
        mode=settings.mode,
        domain=StorageDomainPolicy(Path(root), descriptor.scope, descriptor.domain_id, descriptor.storage_class),
        capacity=CapacityPolicy(limits.max_artifact_bytes, limits.max_store_bytes, limits.min_free_bytes),
        remote=remote_policy(settings),
        wait=WaitPolicy(settings.timeout_seconds),
        integrity=IntegrityPolicy(ValidationLevel(settings.validation)),
        carrier=settings.carrier,
    )
    return config, ClusterStore(domain, settings)


def join(settings: Settings) -> None:
    """Connect to the address that was given, if any. Without it, the node's store still works."""
    if settings.address is None or ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        return
    try:
        connection.connect(settings.address)
    except BadInputError:
        raise
    except HostWeightError as error:
        log.warning("raywei goes on without Ray. %s", error)


def _require_supported(config: HostWeightRuntimeConfig, domain: StorageDomainPolicy) -> None:
    unsupported = {
        "scope=numa": domain.scope is StorageScope.NUMA,
        "eviction=lru": config.capacity.eviction != "none",
        "local_lookup=fs_verity": config.integrity.local_lookup is ValidationLevel.FS_VERITY,
        "background_scrub": config.integrity.background_scrub,
    }
    if names := [name for name, wanted in unsupported.items() if wanted]:
        message = f"This version of raywei does not support {', '.join(names)}."
        raise fail(ResolutionStage.CONFIGURATION, FailureCode.UNSUPPORTED, message)
