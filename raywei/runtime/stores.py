"""Opening the store that a configuration, or the settings, ask for."""

from __future__ import annotations

import dataclasses
import logging
from pathlib import Path

from raywei.contracts.config import (
    CapacityPolicy,
    HostWeightRuntimeConfig,
    IntegrityPolicy,
    StorageDomainPolicy,
    StorageScope,
    ValidationLevel,
    WaitPolicy,
)
from raywei.contracts.failures import HostWeightError
from raywei.numa import topology
from raywei.runtime.cluster_store import ClusterStore
from raywei.runtime.connection import join
from raywei.runtime.providers import remote_policy
from raywei.settings import Settings, read_settings
from raywei.store import files, verity
from raywei.store.domain import Domain, change_policy, open_domain, real_root, storage_class_of
from raywei.store.numa_domains import on_own_node
from raywei.store.roots import root_of

log = logging.getLogger("raywei")


def store_for(config: HostWeightRuntimeConfig) -> ClusterStore:
    """Open the store of a runtime's configuration, whose policies must equal the root's."""
    assert config.domain is not None
    settings = read_settings(carrier=config.carrier, mode=config.mode)
    join(settings)  # first, so that a cohort can be told of what follows
    policy = dataclasses.replace(config.domain, root=Path(real_root(config.domain.root)))
    policy = on_own_node(policy, settings.numa_node)
    domain = open_domain(
        str(policy.root),
        policy=policy,
        capacity=config.capacity,
        trusted_only=config.integrity.require_trusted_permissions,
        timeout=config.wait.coordination_timeout_seconds,
    )
    return ClusterStore(_with_integrity(domain, config.integrity, settings), settings).start_scrub()


def store_from(settings: Settings) -> tuple[HostWeightRuntimeConfig, ClusterStore]:
    """Open the store that the settings name. Also returns a configuration with that root's policies."""
    join(settings)
    domain = domain_from(settings)
    descriptor, limits = domain.descriptor, domain.limits
    config = HostWeightRuntimeConfig(
        mode=settings.mode,
        domain=StorageDomainPolicy(
            Path(domain.paths.base), descriptor.scope, descriptor.domain_id, descriptor.storage_class
        ),
        capacity=CapacityPolicy(limits.max_artifact_bytes, limits.max_store_bytes, limits.min_free_bytes),
        remote=remote_policy(settings),
        wait=WaitPolicy(settings.timeout_seconds),
        integrity=IntegrityPolicy(settings.validation, background_scrub=settings.background_scrub),
        carrier=settings.carrier,
    )
    return config, ClusterStore(_with_integrity(domain, config.integrity, settings), settings).start_scrub()


def domain_from(settings: Settings) -> Domain:
    with files.disk_errors("the mount table"):
        root, policy = root_of(settings), None
    if settings.scope is StorageScope.NUMA:
        with files.disk_errors(root):
            facts = StorageScope.NUMA, "numa", storage_class_of(root)
        policy = StorageDomainPolicy(Path(root), *facts, settings.numa_prefault, settings.verify_numa_residency)
        policy = on_own_node(policy, settings.numa_node)
    root = str(policy.root) if policy else root
    return open_domain(root, policy=policy, timeout=settings.timeout_seconds, is_default=settings.root is None)


def each_domain(settings: Settings) -> list[Settings]:
    """The settings of each domain that this node's ranks may use."""
    if settings.scope is not StorageScope.NUMA or settings.numa_node is not None:
        return [settings]
    return [settings.model_copy(update={"numa_node": node}) for node in topology.rank_nodes()]


def _with_integrity(domain: Domain, integrity: IntegrityPolicy, settings: Settings) -> Domain:
    if integrity.local_lookup is ValidationLevel.FS_VERITY:
        with files.disk_errors(domain.paths.root):
            verity.require_support(domain)
        domain = dataclasses.replace(domain, verity=True)
    if integrity.background_scrub and not domain.maintenance.scrub_bytes_per_second:
        try:  # in the root, where the coordinator and its successors find it
            domain = change_policy(domain, {"scrub_bytes_per_second": settings.scrub_bytes_per_second})
        except HostWeightError as error:
            log.warning("raywei cannot turn its background scrub on: %s", error)
    return domain
