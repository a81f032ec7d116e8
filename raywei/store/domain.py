"""Opening a store's root: creating it once, and checking that it is what the caller expects."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from raywei.contracts.config import CapacityPolicy, StorageClass, StorageDomainPolicy, StorageScope
from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, bad_argument, fail, unavailable
from raywei.contracts.records import JsonRecord, canonical_bytes
from raywei.store import files, locks, mounts
from raywei.store.paths import StorePaths
from raywei.store.policy import DEFAULT_MAINTENANCE, NO_MAINTENANCE, DomainDescriptor, DomainLimits, MaintenancePolicy

Stored = TypeVar("Stored", DomainDescriptor, DomainLimits, MaintenancePolicy)


@dataclasses.dataclass(frozen=True)
class Domain:
    paths: StorePaths
    descriptor: DomainDescriptor
    limits: DomainLimits  # with the eviction that is in force
    maintenance: MaintenancePolicy
    trusted_only: bool
    # What this caller asks for:
    prefault: bool = False
    verify_residency: bool = False
    verity: bool = False

    @functools.cached_property
    def node(self) -> int | None:
        """The NUMA node, if it is a NUMA domain."""
        return None if self.paths.base == self.paths.root else int(self.descriptor.domain_id.removeprefix("numa"))

    @functools.cached_property
    def instance_id(self) -> str:
        """An id that is equal for all who share this root, by any path. A copy of the root shares only the uuid."""
        return _name_of(self.paths.root, self.descriptor.domain_uuid)

    @property
    def host_group(self) -> str:
        """Like `instance_id`, but equal for all of a root's NUMA domains."""
        return self.instance_id if self.node is None else _name_of(self.paths.base, "")

    def reread(self) -> Domain:
        """Return the domain with its current policy, which `raywei policy` may have changed."""
        now = read_domain(self.paths.root, trusted_only=self.trusted_only)
        return dataclasses.replace(self, limits=now.limits, maintenance=now.maintenance)


def _name_of(folder: str, uuid: str) -> str:
    try:
        status = os.stat(folder)
    except OSError:
        return ""
    return hashlib.sha256(ascii((mounts.boot_id(), status.st_dev, status.st_ino, uuid)).encode()).hexdigest()[:16]


def real_root(root: str | Path) -> str:
    return os.path.realpath(os.path.expanduser(root))


def storage_class_of(root: str) -> StorageClass:
    return StorageClass.TMPFS if mounts.filesystem_type(root) in mounts.IN_MEMORY else StorageClass.DISK


def open_domain(
    root: str,
    *,
    policy: StorageDomainPolicy | None = None,
    capacity: CapacityPolicy | None = None,
    trusted_only: bool = True,
    timeout: float = 600.0,
    is_default: bool = False,
) -> Domain:
    """Open a `real_root`, creating it if need be. A policy that is given must be the root's own."""
    numa = policy is not None and policy.scope is StorageScope.NUMA
    paths = StorePaths(root, os.path.dirname(root) if numa else None)
    with files.disk_errors(paths.root):
        kind = mounts.filesystem_type(paths.root)
        storage_class = StorageClass.TMPFS if kind in mounts.IN_MEMORY else StorageClass.DISK
        if mounts.is_network(kind):
            raise _not_local(paths.root, kind, is_default)
        if policy and policy.storage_class is not storage_class:
            message = f"The root {paths.root} is on {kind}, so its storage_class is {storage_class}."
            raise fail(ResolutionStage.DOMAIN, FailureCode.STORAGE_CLASS_MISMATCH, message)
        whole = os.path.exists(paths.policy) and os.path.exists(paths.descriptor)
        if not whole or not all(_check_folder(folder, trusted_only) for folder in paths.folders):
            name, scope = (policy.domain_id, policy.scope) if policy else ("node", StorageScope.NODE)
            descriptor = DomainDescriptor(1, "local_filesystem", files.new_id(), name, scope, storage_class, kind)
            _create(paths, descriptor, capacity, trusted_only, timeout)
    domain = read_domain(root, trusted_only=trusted_only)
    if policy:
        _require_same(paths.descriptor, domain.descriptor, policy, ["domain_id", "scope", "storage_class"])
        if numa:
            domain = dataclasses.replace(
                domain, prefault=policy.numa_prefault, verify_residency=policy.verify_numa_residency
            )
    if capacity:
        names = [field.name for field in dataclasses.fields(capacity)]
        if (
            domain.maintenance.eviction == "lru"
        ):  # raywei's own setting, which is no reason to refuse vLLM-Omni's "none"
            names.remove("eviction")
        _require_same(paths.policy, domain.limits, capacity, names)
    return domain


def _not_local(root: str, kind: str, is_default: bool) -> HostWeightError:
    """The error for a network root. It is bad input only if the caller chose it, and could see that it is not local."""
    problem = f"The root {root} is on a network filesystem ({kind}), whose locks and mappings cannot be trusted."
    if not is_default and kind not in mounts.SANDBOXED:
        return bad_argument(f"{problem} Choose a folder on a local disk.")
    message = f"{problem} Set RAYWEI_ROOT to a folder on a local disk or a tmpfs."
    return unavailable(message)


def read_domain(root: str, *, trusted_only: bool = True) -> Domain:
    """Open a root that exists, and change nothing."""
    paths = StorePaths(root)
    with files.disk_errors(root):
        descriptor = _read(paths.descriptor, DomainDescriptor, trusted_only)
        limits = _read(paths.policy, DomainLimits, trusted_only)
        maintenance = (
            _read(paths.maintenance, MaintenancePolicy, trusted_only)
            if os.path.lexists(paths.maintenance)
            else NO_MAINTENANCE
        )
    if maintenance.eviction == "lru":
        limits = dataclasses.replace(limits, eviction="lru")
    if descriptor.scope is StorageScope.NUMA and re.fullmatch("numa[0-9]+", descriptor.domain_id):
        paths = StorePaths(root, os.path.dirname(root))
    return Domain(paths, descriptor, limits, maintenance, trusted_only)


def change_policy(domain: Domain, changes: Mapping[str, Any]) -> Domain:
    """Store `changes`, which has fields of DomainLimits and of MaintenancePolicy."""
    paths = domain.paths
    with files.disk_errors(paths.root), _init_lock(paths, 30.0):
        stored, before = _read(paths.policy, DomainLimits, domain.trusted_only), domain.reread().maintenance
        own = {name: value for name, value in changes.items() if hasattr(before, name)}
        shared = {name: value for name, value in changes.items() if name not in own}
        if own.get("eviction") == "none":
            shared["eviction"] = "none"
        maintenance, limits = dataclasses.replace(before, **own), dataclasses.replace(stored, **shared)
        if limits != stored:
            _write(paths.policy, dataclasses.replace(limits, policy_version=stored.policy_version + 1))
        if maintenance != before:
            _write(paths.maintenance, maintenance)
    return domain.reread()


def _create(
    paths: StorePaths, descriptor: DomainDescriptor, capacity: CapacityPolicy | None, trusted_only: bool, timeout: float
) -> None:
    """Create the root's missing folders and files."""
    for path, kind in (
        (paths.descriptor, DomainDescriptor),
        (paths.policy, DomainLimits),
        (paths.maintenance, MaintenancePolicy),
    ):
        if os.path.lexists(path):  # a later format must be refused before anything is added to it
            _read(path, kind, trusted_only)  # type: ignore[type-var]
    for folder in paths.folders:
        if not _check_folder(folder, trusted_only):
            os.makedirs(folder, 0o700, exist_ok=True)
            _check_folder(folder, trusted_only)
    with _init_lock(paths, timeout):
        if not os.path.exists(paths.descriptor):
            if capacity is None:
                _write(paths.maintenance, DEFAULT_MAINTENANCE)
            _write(paths.descriptor, descriptor)
        if not os.path.exists(paths.policy):
            _write(paths.policy, DomainLimits(1, 1, **dataclasses.asdict(capacity or CapacityPolicy())))


def _init_lock(paths: StorePaths, timeout: float) -> locks.FileLock:
    return locks.acquire(f"{paths.locks}/domain-init.lock", exclusive=True, timeout=timeout)


def _write(path: str, content: JsonRecord) -> None:
    files.write_atomic(path, canonical_bytes(content.to_dict()))


def _check_folder(path: str, trusted_only: bool) -> bool:
    """Say whether a folder exists, and raise if it cannot be trusted."""
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return False
    if not stat.S_ISDIR(status.st_mode):
        raise _unusable(f"{path} is not a folder, so it cannot be part of a store.")
    if trusted_only:
        _require_trusted(path, status)
    return True


def _require_trusted(path: str, status: os.stat_result) -> None:
    if status.st_uid != os.geteuid():
        raise _unusable(f"{path} belongs to user {status.st_uid}, who could change its weights. Choose another root.")
    if status.st_mode & 0o022:
        raise _unusable(f"Other users can write to {path}, and so change its weights. Run `chmod go-w` on it.")


def _read(path: str, kind: type[Stored], trusted_only: bool) -> Stored:
    if trusted_only:
        _require_trusted(path, os.lstat(path))
    try:
        content = json.loads(files.read_bounded(path))
        if later := later_version(content):
            message = f"{path} is from a later format, version {later}, and is left as it is. Upgrade raywei"
            raise _unusable(f"{message}, or choose another root.")
        return kind.from_dict(content)
    except (ValueError, RecursionError) as fault:
        raise _unusable(f"{path} is damaged, or from a later format: {fault}.") from None


def later_version(content: object) -> int | None:
    version = content.get("schema_version") if isinstance(content, dict) else None
    return version if isinstance(version, int) and version > 1 else None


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
