"""Looking at a domain and its artifacts without changing them."""

from __future__ import annotations

from collections.abc import Iterator

from raywei.contracts.failures import HostWeightError
from raywei.contracts.reports import (
    ArtifactInspection,
    ArtifactInventoryEntry,
    ArtifactInventoryState,
    DomainInspection,
    StoreStatus,
)
from raywei.store import files, locks
from raywei.store.artifact import open_artifact, read_denial
from raywei.store.capacity import free_bytes
from raywei.store.domain import Domain
from raywei.store.results import store_result

_PUBLICATION_WAIT_SECONDS = 5.0


def inspect_domain(domain: Domain) -> DomainInspection:
    descriptor, limits = domain.descriptor, domain.limits
    with files.disk_errors(domain.paths.root):
        return DomainInspection(
            domain_uuid=descriptor.domain_uuid,
            scope=descriptor.scope.value,
            domain_id=descriptor.domain_id,
            storage_class=descriptor.storage_class.value,
            filesystem_type=descriptor.filesystem_type,
            policy_version=limits.policy_version,
            store_bytes=files.tree_size(domain.paths.root),
            filesystem_free_bytes=free_bytes(domain.paths.root),
            max_artifact_bytes=limits.max_artifact_bytes,
            max_store_bytes=limits.max_store_bytes,
            min_free_bytes=limits.min_free_bytes,
            inventory=tuple(sorted(inventory(domain), key=lambda e: (e.artifact_key, e.state, e.storage_name))),
        )


def inventory(domain: Domain, prefix: str = "") -> Iterator[ArtifactInventoryEntry]:
    paths = domain.paths
    denied = {name.removesuffix(".json") for name in files.list_folder(paths.deny)}
    for folder, state in (
        (paths.artifacts, ArtifactInventoryState.READY),
        (paths.quarantine, ArtifactInventoryState.QUARANTINED),
        (paths.tmp, ArtifactInventoryState.TEMPORARY),
        (paths.staging, ArtifactInventoryState.TEMPORARY),
    ):
        for name in files.list_folder(folder):
            key, *rest = name.split(".")
            if len(key) != 64 or not key.startswith(prefix):
                continue
            size = files.tree_size(f"{folder}/{name}")
            if state is ArtifactInventoryState.READY and key in denied:
                yield ArtifactInventoryEntry(
                    key, ArtifactInventoryState.DENIED, name, size, read_denial(domain, key)[0]
                )
            else:
                reason = rest[0] if rest and state is ArtifactInventoryState.QUARANTINED else None
                yield ArtifactInventoryEntry(key, state, name, size, reason)


def inspect_artifact(domain: Domain, key: str, *, checksums: bool) -> ArtifactInspection:
    paths = domain.paths
    size = files.tree_size(paths.artifact(key))
    active = locks.is_locked(paths.build_lock(key), exclusively=True), locks.is_locked(paths.artifact_lock(key))
    try:
        with (
            files.disk_errors(paths.artifact(key)),
            open_artifact(domain, key, _PUBLICATION_WAIT_SECONDS, thorough=True, deny=False) as artifact,
            artifact.lock,
        ):
            if checksums:
                artifact.verify(artifact.map_files())
            index = artifact.index
            return ArtifactInspection(
                key, StoreStatus.HIT, size, artifact.manifest, index.publication_id, index.fingerprint, None, *active
            )
    except HostWeightError as error:
        result = store_result(error.failure)
        return ArtifactInspection(key, result.status, size, None, None, None, result.failure, *active)
