"""Opening a store's root: creating it once, and checking that it is what the caller expects."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import os
import stat
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import NonNegativeInt, PositiveInt

from raywei.contracts.config import CapacityPolicy, StorageClass, StorageDomainPolicy, StorageScope
from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, bad_argument, fail
from raywei.contracts.records import JsonRecord, Name, Version1, canonical_bytes, record
from raywei.store import files, locks, mounts
from raywei.store.paths import StorePaths


@record()
class DomainDescriptor(JsonRecord):
    """domain.json"""

    schema_version: Version1
    backend: Literal["local_filesystem"]
    domain_uuid: Name
    domain_id: Name
    scope: StorageScope
    storage_class: StorageClass
    filesystem_type: Name


@record()
class DomainLimits(JsonRecord):
    """domain-policy.json"""

    schema_version: Version1
    policy_version: PositiveInt
    max_artifact_bytes: PositiveInt | None
    max_store_bytes: PositiveInt | None
    min_free_bytes: NonNegativeInt
    eviction: Name


Stored = TypeVar("Stored", DomainDescriptor, DomainLimits)


@dataclasses.dataclass(frozen=True)
class Domain:
    paths: StorePaths
    descriptor: DomainDescriptor
    limits: DomainLimits
    trusted_only: bool

    @functools.cached_property
    def place(self) -> str:
        """Equal for all who share this very root, by any path. The uuid alone is not: a copy has it too."""
        try:
            status = os.stat(self.paths.root)
        except OSError:
            return ""
        facts = (mounts.boot_id(), status.st_dev, status.st_ino, self.descriptor.domain_uuid)
        return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


def real_root(root: str | Path) -> str:
    return os.path.realpath(os.path.expanduser(root))


def open_domain(
    root: str,
    *,
    policy: StorageDomainPolicy | None = None,
    capacity: CapacityPolicy | None = None,
    trusted_only: bool = True,
    timeout: float = 600.0,
) -> Domain:
    """Open a `real_root`, creating it if need be. A policy that is given must be the root's own."""
    paths = StorePaths(root)
    with files.disk_errors(paths.root):
        kind = mounts.filesystem_type(paths.root)
        storage_class = StorageClass.TMPFS if kind in mounts.IN_MEMORY else StorageClass.DISK
        if mounts.is_network(kind):
            raise bad_argument(
                f"The root {paths.root} is on a network filesystem ({kind}), whose locks and mappings cannot be "
                "trusted. Choose a folder on a local disk."
            )
        if policy and policy.storage_class is not storage_class:
            message = f"The root {paths.root} is on {kind}, so its storage_class is {storage_class}."
            raise fail(ResolutionStage.DOMAIN, FailureCode.STORAGE_CLASS_MISMATCH, message)
        for folder in paths.folders:
            _ensure_folder(folder, trusted_only)

        def first_descriptor() -> DomainDescriptor:
            name, scope = (policy.domain_id, policy.scope) if policy else ("node", StorageScope.NODE)
            return DomainDescriptor(1, "local_filesystem", files.new_id(), name, scope, storage_class, kind)

        def wanted_limits() -> DomainLimits:
            return DomainLimits(1, 1, **dataclasses.asdict(capacity or CapacityPolicy()))

        if not (os.path.exists(paths.descriptor) and os.path.exists(paths.policy)):
            with locks.acquire(f"{paths.locks}/domain-init.lock", exclusive=True, timeout=timeout):
                for path, first in ((paths.descriptor, first_descriptor()), (paths.policy, wanted_limits())):
                    if not os.path.exists(path):
                        files.write_whole(path, canonical_bytes(first.to_dict()))
    domain = read_domain(root, trusted_only=trusted_only)
    if policy:
        _require_same(paths.descriptor, domain.descriptor, policy, ["domain_id", "scope", "storage_class"])
    if capacity:
        _require_same(paths.policy, domain.limits, capacity, [field.name for field in dataclasses.fields(capacity)])
    return domain


def read_domain(root: str, *, trusted_only: bool = True) -> Domain:
    """Open a root that exists, and change nothing."""
    paths = StorePaths(root)
    with files.disk_errors(root):
        descriptor = _read(paths.descriptor, DomainDescriptor, trusted_only)
        return Domain(paths, descriptor, _read(paths.policy, DomainLimits, trusted_only), trusted_only)


def _ensure_folder(path: str, trusted_only: bool) -> None:
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        os.makedirs(path, 0o700, exist_ok=True)
        status = os.lstat(path)
    if not stat.S_ISDIR(status.st_mode):
        raise _unusable(f"{path} is not a folder, so it cannot be part of a store.")
    if trusted_only:
        _require_trusted(path, status)


def _require_trusted(path: str, status: os.stat_result) -> None:
    if status.st_uid != os.geteuid():
        raise _unusable(f"{path} belongs to user {status.st_uid}, who could change its weights. Choose another root.")
    if status.st_mode & 0o022:
        raise _unusable(f"Other users can write to {path}, and so change its weights. Run `chmod go-w` on it.")


def _read(path: str, kind: type[Stored], trusted_only: bool) -> Stored:
    if trusted_only:
        _require_trusted(path, os.lstat(path))
    try:
        return kind.from_dict(json.loads(files.read_bounded(path)))
    except (ValueError, RecursionError) as fault:
        raise _unusable(f"{path} is damaged, or from a later format: {fault}.") from None


def _require_same(path: str, stored: object, wanted: object, names: list[str]) -> None:
    if differences := [
        f"{name} is {getattr(stored, name)}, not {getattr(wanted, name)}"
        for name in names
        if getattr(stored, name) != getattr(wanted, name)
    ]:
        message = f"{path} was made with other settings: {'; '.join(differences)}."
        raise fail(ResolutionStage.CONFIGURATION, FailureCode.DOMAIN_POLICY_MISMATCH, message)


def _unusable(message: str) -> HostWeightError:
    return fail(ResolutionStage.DOMAIN, FailureCode.DOMAIN_UNAVAILABLE, message)
