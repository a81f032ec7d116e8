"""The contract's store and inspector, on one domain's files."""

from __future__ import annotations

import contextlib
import time

from raywei.contracts.config import ValidationLevel, WaitPolicy
from raywei.contracts.failures import FailureCode, HostWeightError, HostWeightFailure, ResolutionStage, fail
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.protocols import BuildRequest, WeightProducer
from raywei.contracts.reports import ArtifactInspection, DomainInspection, LeaseProvenance, StoreResult, StoreStatus
from raywei.memory.lease import HostWeightLease, LeasedArtifact
from raywei.memory.mapping import Backing
from raywei.memory.views import view_tensors
from raywei.store import files, inspection, locks, publication
from raywei.store.artifact import Artifact, open_artifact
from raywei.store.domain import Domain
from raywei.store.paths import MANIFEST
from raywei.store.presence import Presence
from raywei.store.production import Production
from raywei.store.results import store_result

_ABSENT = (StoreStatus.MISS, StoreStatus.INVALID)


class FilesystemStore:
    """Safe for any number of threads and processes, vLLM-Omni's among them, with no Ray."""

    def __init__(self, domain: Domain) -> None:
        self.domain = domain

    def lookup(
        self, identity: WeightArtifactIdentity, *, validation: ValidationLevel, deadline: float | None = None
    ) -> StoreResult:
        return self._find(identity, validation, _timeout(deadline), StoreStatus.HIT)

    def get_or_build(
        self, request: BuildRequest, producer: WeightProducer, *, validation: ValidationLevel, deadline: float
    ) -> StoreResult:
        identity, timeout = request.identity, _timeout(deadline)
        result = self._find(identity, validation, timeout, StoreStatus.HIT)
        for _ in range(2):  # what another process published may be removed, or fail its checksums
            if result.status not in _ABSENT:
                break
            try:
                with files.disk_errors(self.domain.paths.root):
                    built = self._produce(Production(self.domain, identity, producer, timeout))
            except HostWeightError as error:
                return store_result(error.failure)
            result = self._find(identity, validation, timeout, StoreStatus.BUILT if built else StoreStatus.JOINED)
        return result

    def cleanup(self, identity: WeightArtifactIdentity) -> HostWeightFailure | None:
        """Delete an artifact, unless it is leased or being built."""
        paths = self.domain.paths
        try:
            with (
                files.disk_errors(paths.root),
                locks.acquire(paths.build_lock(identity.key), exclusive=True, timeout=0),
            ):
                publication.remove(self.domain, identity.key)
        except HostWeightError as error:
            return error.failure
        return None

    def inspect_domain(self) -> DomainInspection:
        return inspection.inspect_domain(self.domain)

    def inspect_artifact(self, identity: WeightArtifactIdentity, *, validation: ValidationLevel) -> ArtifactInspection:
        return inspection.inspect_artifact(self.domain, identity.key, checksums=wants_checksums(validation))

    def _produce(self, production: Production) -> bool:
        """Wait for the artifact or make it, and say whether this process published it."""
        return production.run_under_locks()

    def _attach(self, artifact: Artifact, checksums: bool, timeout: float, reason: str | None = None) -> Backing:
        """Map the artifact, and verify what was mapped if `checksums` is set."""
        backing = artifact.map_files(reason)
        if checksums:
            artifact.verify(backing)
        return backing

    def _find(
        self, identity: WeightArtifactIdentity, validation: ValidationLevel, timeout: float, status: StoreStatus
    ) -> StoreResult:
        try:
            checksums = wants_checksums(validation)
            with (
                files.disk_errors(self.domain.paths.root),
                open_artifact(self.domain, identity.key, timeout, thorough=checksums) as artifact,
            ):
                backing = self._attach(artifact, checksums, timeout)
                return StoreResult(status, self._lease(identity, artifact, backing, validation))
        except HostWeightError as error:
            return store_result(error.failure)

    def _lease(
        self, identity: WeightArtifactIdentity, artifact: Artifact, backing: Backing, validation: ValidationLevel
    ) -> HostWeightLease:
        backing.keep(artifact.lock)
        with contextlib.suppress(OSError):  # the lock protects the bytes, so a full disk need not cost a hit
            facts = {"key": artifact.key, "carrier": backing.carrier, "copy": backing.copy}
            backing.keep(Presence(self.domain.paths.leases, artifact.key, facts, inheritable=True))
        index = artifact.index
        leased = LeasedArtifact(identity, artifact.map_file(MANIFEST), [*artifact.scan.payloads])
        lease = HostWeightLease(view_tensors(index.table, backing.regions), backing, leased)
        lease.provenance = LeaseProvenance(
            resolution_id=files.new_id(),
            identity_digest=artifact.key,
            artifact_content_sha256=index.content_sha256,
            domain_uuid=self.domain.descriptor.domain_uuid,
            publication_id=index.publication_id,
            resolution_source="local",
            artifact_origin="producer",
            producer_id=identity.producer.producer_id,
            provider_id=None,
            validation_level=str(validation),
            backing_fingerprint=index.fingerprint,
        )
        return lease


def wants_checksums(validation: ValidationLevel) -> bool:
    if validation == ValidationLevel.FS_VERITY:
        message = "This version of raywei cannot validate by fs_verity. Use full_checksum."
        raise fail(ResolutionStage.CONFIGURATION, FailureCode.UNSUPPORTED, message)
    return ValidationLevel(validation) is ValidationLevel.FULL_CHECKSUM


def _timeout(deadline: float | None) -> float:
    return WaitPolicy().coordination_timeout_seconds if deadline is None else max(0.0, deadline - time.monotonic())
