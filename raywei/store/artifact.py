"""A published artifact, opened under its shared lock."""

from __future__ import annotations

import contextlib
import json
import os
import stat
from collections.abc import Iterator
from functools import cached_property

from raywei.contracts.failures import FailureCode, HostWeightError, HostWeightFailure, ResolutionStage, fail
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.manifest import PublicationMarker, WeightManifest
from raywei.contracts.records import canonical_bytes
from raywei.memory.mapping import Backing, Region, map_private
from raywei.memory.views import TensorTable, view_tensors
from raywei.store import files, locks, validation
from raywei.store.domain import Domain
from raywei.store.lease import HostWeightLease, LeasedArtifact
from raywei.store.paths import MANIFEST, StorePaths
from raywei.store.validation import ArtifactIndex


def is_invalid(failure: HostWeightFailure) -> bool:
    """Whether the artifact is at fault, so that building it again would help."""
    return failure.stage is ResolutionStage.VALIDATION or failure.code is FailureCode.ARTIFACT_DENIED


class Artifact:
    """An artifact whose manifest and metadata are valid. It stays in place while `lock` is held."""

    def __init__(self, domain: Domain, key: str, lock: locks.FileLock, *, thorough: bool) -> None:
        self.key, self.lock = key, lock
        self.folder = domain.paths.artifact(key)
        self._stamp = self._folder_stamp()
        self.scan = validation.scan(self.folder, trusted_only=domain.trusted_only)
        index = None if thorough else self._remembered_index(domain)
        if index is None:
            index = validation.build_index(self.folder, self.scan, *self._stored)
            files.write_sidecar(domain.paths.index(key), index)
        self.index: ArtifactIndex = index

    @property
    def manifest(self) -> WeightManifest:
        return self._stored[0]

    @property
    def size(self) -> int:
        return sum(self.scan.payloads.values())

    def map_files(self, reason: str | None = None) -> Backing:
        return Backing("file", [self.map_file(name) for name in self.scan.payloads], reason)

    def map_file(self, name: str) -> Region:
        with open(f"{self.folder}/{name}", "rb", buffering=0) as file:
            if self._folder_stamp() != self._stamp:  # after `rm`, the lock does not keep a new copy out
                message = f"{self.folder} was replaced during the load."
                raise fail(ResolutionStage.LOOKUP, FailureCode.LOCAL_MISS, message, retryable=True)
            size = os.fstat(file.fileno()).st_size
            if size != self.scan.payloads.get(name, size):  # a load may wait for plasma between its scan and this
                raise validation.invalid(
                    f"{file.name} changed its size during the load.", FailureCode.CHECKSUM_MISMATCH
                )
            return map_private(file.fileno(), 0, size, file.name)

    def view(self, identity: WeightArtifactIdentity, backing: Backing) -> HostWeightLease:
        """Return a lease of its tensors. They hold the artifact in place only if `backing` keeps the lock."""
        leased = LeasedArtifact(identity, self.map_file(MANIFEST), [*self.scan.payloads])
        return HostWeightLease(view_tensors(self.index.table, backing.regions), backing, leased)

    def verify(self, backing: Backing) -> None:
        validation.verify_checksums(self.folder, self.manifest, self.index.table, backing.regions)

    def _folder_stamp(self) -> tuple[int, int]:
        status = os.lstat(self.folder)
        return status.st_ino, status.st_ctime_ns

    @cached_property
    def _stored(self) -> tuple[WeightManifest, PublicationMarker]:
        return validation.read_manifest(self.folder)

    def _remembered_index(self, domain: Domain) -> ArtifactIndex | None:
        sidecar = files.read_sidecar(domain.paths.index(self.key))
        if sidecar is None or sidecar[0] != self.scan.fingerprint:
            return None
        fingerprint, publication_id, content_sha256, table = sidecar
        return ArtifactIndex(fingerprint, publication_id, content_sha256, TensorTable(*table))


@contextlib.contextmanager
def open_artifact(
    domain: Domain, key: str, timeout: float, *, thorough: bool = False, deny: bool = True
) -> Iterator[Artifact]:
    """Open an artifact or fail with `local_miss`. One found invalid, here or in the block, is denied.

    The lock lasts while something refers to it, so a block that makes a lease passes it on.
    `thorough` distrusts the index that an earlier validation left.
    """
    paths = domain.paths
    if not os.path.lexists(paths.artifact(key)):
        raise _miss(domain, key)
    lock = locks.acquire(paths.artifact_lock(key), exclusive=False, timeout=timeout)
    try:
        if not _is_in_place(paths, key):
            raise _miss(domain, key)
        if os.path.lexists(paths.denial(key)):
            message = f"{paths.artifact(key)} was found invalid and awaits a rebuild: {read_denial(domain, key)[1]}"
            raise fail(ResolutionStage.LOOKUP, FailureCode.ARTIFACT_DENIED, message)
        yield Artifact(domain, key, lock, thorough=thorough)
    except BaseException as error:
        # Still under the lock, so that the denial cannot land on a newer publication.
        if deny and isinstance(error, HostWeightError) and error.failure.stage is ResolutionStage.VALIDATION:
            _deny(domain, key, error.failure)
        lock.release()
        raise


def _is_in_place(paths: StorePaths, key: str) -> bool:
    """Whether the folder exists and is not being moved in. A publisher that shares the lock with leases can be seen."""
    try:
        is_marked = os.lstat(paths.artifact(key)).st_mode & stat.S_ISVTX
    except FileNotFoundError:
        return False
    return not (is_marked and locks.is_locked(paths.build_lock(key), exclusively=True))


def read_denial(domain: Domain, key: str) -> tuple[str, str]:
    """Why an artifact was denied: a failure code and a message."""
    try:
        denial = json.loads(files.read_bounded(domain.paths.denial(key)))
        return str(denial["reason"]), str(denial["message"])
    except (OSError, ValueError, KeyError, TypeError):
        return "unknown", "no reason was recorded."


def _deny(domain: Domain, key: str, failure: HostWeightFailure) -> None:
    denial = {"schema_version": 1, "stage": failure.stage, "reason": failure.code, "message": failure.message}
    try:
        files.write_atomic(domain.paths.denial(key), canonical_bytes(denial))
    except OSError:
        folder = domain.paths.artifact(key)
        with contextlib.suppress(OSError):  # a full disk still has room for a mode bit
            if not os.path.islink(folder):
                os.chmod(folder, 0o555 | stat.S_ISVTX)


def _miss(domain: Domain, key: str) -> HostWeightError:
    message = f"{domain.paths.root} has no artifact {key[:12]}."
    return fail(ResolutionStage.LOOKUP, FailureCode.LOCAL_MISS, message, retryable=True)
