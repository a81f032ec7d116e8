"""Checking a root: its filesystem, its permissions, and the stores in it."""

from __future__ import annotations

import os
import shlex
import stat
from collections.abc import Iterator

from raywei.admin.doctor.findings import DoctorFinding
from raywei.common.progress import readable_size
from raywei.contracts.failures import HostWeightError
from raywei.store import files, mounts
from raywei.store.domain import Domain, read_domain
from raywei.store.paths import StorePaths
from raywei.store.roots import stores_in

_LOW_FREE_FRACTION = 0.05
_ANOTHER_ROOT = "Set RAYWEI_ROOT to a folder on a local disk"


def check_root(root: str) -> tuple[list[Domain], list[DoctorFinding]]:
    """Return the root's readable domains, and the findings."""
    domains, findings = [], []
    try:
        findings += [_filesystem(root), *_permissions(root)]
        for store in stores_in(root):
            try:
                domains.append(domain := read_domain(store, trusted_only=False))
                findings += _store(domain)
            except HostWeightError as error:
                findings.append(DoctorFinding("store", "error", str(error), "Upgrade raywei, or choose another root."))
    except OSError as fault:
        message = f"Cannot read {fault.filename or root}: {fault.strerror}."
        findings.append(
            DoctorFinding("permissions", "error", message, "Run as the root's owner, or choose another root.")
        )
    return domains, findings


def _nearest_existing(path: str) -> str:
    return path if os.path.exists(path) else _nearest_existing(os.path.dirname(path))


def _filesystem(root: str) -> DoctorFinding:
    kind, status = mounts.filesystem_type(root), os.statvfs(_nearest_existing(root))
    free, total = status.f_bavail * status.f_frsize, status.f_blocks * status.f_frsize
    facts = f"{root} is on {kind}, with {readable_size(free)} free of {readable_size(total)}"
    if mounts.is_network(kind):
        message = f"{root} is on a network filesystem ({kind}), whose locks and mappings cannot be trusted."
        return DoctorFinding("filesystem", "error", message, f"{_ANOTHER_ROOT}. A shared folder can be RAYWEI_REMOTE.")
    if status.f_flag & os.ST_RDONLY:
        return DoctorFinding(
            "filesystem", "error", f"{root} is mounted read-only.", "Mount it read-write: a lease writes."
        )
    if free < _LOW_FREE_FRACTION * total:
        mend = "Free some of the disk, or remove artifacts with `raywei evict`."
        return DoctorFinding("filesystem", "warning", f"{facts}.", mend)
    if kind == "overlay":
        message = f"{facts}. That is a container's own layer, so the cache is lost with the container."
        return DoctorFinding(
            "filesystem", "warning", message, f"{_ANOTHER_ROOT}, such as a hostPath or a local volume."
        )
    return DoctorFinding("filesystem", "ok", f"{facts}.")


def _permissions(root: str) -> list[DoctorFinding]:
    user, existing = os.geteuid(), _nearest_existing(root)
    if not os.path.isdir(existing):
        return [DoctorFinding("permissions", "error", f"{existing} is not a folder.", f"{_ANOTHER_ROOT}.")]
    if existing != root:
        if os.access(existing, os.W_OK | os.X_OK):
            return [DoctorFinding("permissions", "ok", f"{root} does not exist yet, and user {user} can create it.")]
        mend = f"Run `install -d -m 700 -o {user} {shlex.quote(root)}` as root, or choose another root."
        return [DoctorFinding("permissions", "error", f"User {user} cannot create {root}.", mend)]

    stores, quoted = [*map(StorePaths, stores_in(root))], shlex.quote(root)
    own = {root, *(path for paths in stores for path in (*paths.folders, paths.descriptor, paths.policy))}
    sealed = {path for paths in stores for path in _artifact_paths(paths)}
    statuses = {path: os.lstat(path) for path in sorted(own | sealed) if os.path.lexists(path)}
    folders = [path for path, status in statuses.items() if path in own and stat.S_ISDIR(status.st_mode)]
    findings = []

    def report(paths: list[str], fault: str, mend: str) -> None:
        if paths:
            others = f" So it is with {len(paths) - 1} more." if len(paths) > 1 else ""
            findings.append(DoctorFinding("permissions", "error", f"{paths[0]} {fault}.{others}", mend))

    report(
        [path for path, status in statuses.items() if status.st_uid != user],
        f"is not user {user}'s, so its weights are not trusted",
        f"Run as its owner, or `chown -R {user} {quoted}`.",
    )
    report(
        [path for path, status in statuses.items() if status.st_mode & 0o022],
        "can be written by other users, so its weights are not trusted",
        f"Run `chmod -R go-w {quoted}`. On Kubernetes, a pod's fsGroup undoes that at each mount.",
    )
    report(
        [path for path, status in statuses.items() if path in sealed and status.st_mode & 0o222 == 0o200],
        "is not read-only, so it counts as invalid",
        f"Run `chmod -R a-w {' '.join(f'{shlex.quote(paths.artifacts)}/*' for paths in stores)}`.",
    )
    report(
        [path for path in folders if statuses[path].st_mode & 0o700 != 0o700],
        "cannot be written by its owner",
        "Run `chmod u+rwx` on it.",
    )
    return findings or [DoctorFinding("permissions", "ok", f"{root} is user {user}'s, and no other can write to it.")]


def _artifact_paths(paths: StorePaths) -> Iterator[str]:
    for key in files.list_folder(paths.artifacts):
        folder = paths.artifact(key)
        # A sticky one is being moved, or is known to be invalid.
        if len(key) == 64 and os.path.isdir(folder) and not os.stat(folder).st_mode & stat.S_ISVTX:
            yield from (folder, *(f"{folder}/{name}" for name in files.list_folder(folder)))


def _store(domain: Domain) -> Iterator[DoctorFinding]:
    paths, limits, status = domain.paths, domain.limits, os.statvfs(domain.paths.root)
    stored, sound = files.list_folder(paths.artifacts), True
    if denied := [key for key in stored if os.path.lexists(paths.denial(key))]:
        message = f"{paths.root} has invalid artifacts, which await a rebuild: {', '.join(k[:12] for k in denied[:5])}."
        yield DoctorFinding("store", "warning", message, "End the processes that lease them, and prewarm them again.")
        sound = False
    used, free = files.tree_size(paths.root), status.f_bavail * status.f_frsize
    nearly_full = limits.max_store_bytes and used > (1 - _LOW_FREE_FRACTION) * limits.max_store_bytes
    if limits.eviction == "none" and (nearly_full or free < limits.min_free_bytes):
        message = f"{paths.root} has reached its limits and evicts nothing, so new artifacts are refused."
        yield DoctorFinding("store", "warning", message, "Raise them or turn eviction on, with `raywei policy`.")
        sound = False
    if sound:
        yield DoctorFinding("store", "ok", f"{paths.root} holds {readable_size(used)}, and no invalid artifact.")
