"""Moving artifacts into place and out of it. Callers hold the build lock of each key."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator, Sequence

from raywei.common.progress import ProgressTask
from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, fail, resource_limit
from raywei.store import files, locks, pieces, pins, scrub, unpersisted, usage, validation, verity
from raywei.store.artifact import is_invalid, open_artifact, read_denial
from raywei.store.domain import Domain
from raywei.store.persistence import SealedDraft

# Long enough for a lookup to pass. A lease may last for weeks, so it is not waited for.
_LEASE_WAIT_SECONDS = 2.0
_LOOKUP_SECONDS = 0.1
_MOVABLE = 0o700 | stat.S_ISVTX  # renaming a folder needs its write bit; the sticky bit says "invalid"


@contextlib.contextmanager
def build_locks(domain: Domain, keys: Sequence[str], timeout: float) -> Iterator[None]:
    paths = domain.paths
    with contextlib.ExitStack() as stack:
        for key in sorted(keys):  # always in key order, so that two bundles cannot deadlock
            lock = stack.enter_context(locks.acquire(paths.build_lock(key), exclusive=True, timeout=timeout))
            stack.enter_context(lock.showing_progress())
        for name in files.list_folder(paths.tmp):
            if name.partition(".")[0] in keys:
                files.remove_tree(f"{paths.tmp}/{name}")
        yield


def is_published(domain: Domain, key: str, timeout: float) -> bool:
    try:
        with open_artifact(domain, key, timeout):
            return True
    except HostWeightError as error:
        if is_invalid(error.failure) or error.failure.code is FailureCode.LOCAL_MISS:
            return False
        raise


def clear_invalid(domain: Domain, key: str, timeout: float) -> bool:
    """Quarantine an invalid artifact, so that `key` can be published. False if a valid one is there."""
    if is_published(domain, key, timeout):
        return False
    folder = domain.paths.artifact(key)
    if os.path.lexists(folder):
        with _exclude_leases(domain, key, _LEASE_WAIT_SECONDS):
            _quarantine(domain, folder, key, read_denial(domain, key)[0])
    return True


def publish(domain: Domain, staged: Sequence[SealedDraft], wanted: str, timeout: float) -> bool:
    """Publish sealed artifacts, and say whether `wanted` was new. If an equal one exists, that stays."""
    new = []
    for artifact in staged:
        key = artifact.key
        try:
            if clear_invalid(domain, key, timeout):
                new.append(artifact)
            else:
                _require_twin(domain, artifact, timeout)
        except HostWeightError as error:
            # Another rank's invalid artifact that is still leased must not cost this rank its own.
            if key == wanted or error.failure.code is not FailureCode.ACTIVE_LEASE:
                raise
    for artifact in new:
        _install(domain, artifact)
    return any(artifact.key == wanted for artifact in new)


def remove(domain: Domain, key: str, *, unless_pinned: bool = False) -> bool:
    """Delete an artifact that nobody leases, with its locks. False if it stays because of its pin.

    The caller's build lock guards nothing afterwards, and must be released next.
    """
    paths = domain.paths
    doomed = f"{paths.tmp}/{key}.{files.new_id()}"
    with _exclude_leases(domain, key, 0):
        if unless_pinned and pins.is_held(paths, key):
            return False
        if os.path.lexists(paths.artifact(key)):
            _move(domain, key, paths.artifact(key), doomed)
        for path in (paths.denial(key), *paths.sidecars(key)):
            files.remove_file(path)
        locks.remove(paths.artifact_lock(key))
    files.remove_tree(doomed)
    locks.remove(paths.build_lock(key))
    return True


def put_under_verity(domain: Domain, key: str, timeout: float) -> None:
    """Enable fs-verity on an artifact that was published without it, unless it is leased."""
    with contextlib.suppress(HostWeightError):  # the lookup that follows meets the same
        with open_artifact(domain, key, timeout) as artifact, artifact.lock:
            if verity.check(domain, key, artifact.index.publication_id):
                return
        with build_locks(domain, [key], timeout):
            if not is_published(domain, key, timeout):  # it was evicted or denied meanwhile
                return
            with _exclude_leases(domain, key, 0) as lock, lock.showing_progress():
                digests = verity.enable(domain.paths.artifact(key))
            with open_artifact(domain, key, timeout, thorough=True) as artifact, artifact.lock:
                scrub.check_files(domain, key, ProgressTask("Verifying", artifact.size).advance)
                verity.record(domain, key, artifact.index.publication_id, digests)


def _install(domain: Domain, artifact: SealedDraft) -> None:
    paths, key = domain.paths, artifact.key
    folder = paths.artifact(key)
    if domain.verity:
        with files.disk_errors(folder, publishing=True):
            verity.record(domain, key, artifact.marker.publication_id, verity.enable(artifact.folder))
    with files.disk_errors(folder, publishing=True), _lock_absent(domain, key):
        # From the manifest in hand, so that not even the first lease has to parse it.
        found = validation.scan(artifact.folder, trusted_only=False)
        index = validation.build_index(artifact.folder, found, artifact.manifest, artifact.marker)
        files.write_sidecar(paths.index(key), index)
        pieces.remember(paths, key, found.fingerprint, artifact.seal.production, artifact.seal.digests)
        if os.path.lexists(paths.denial(key)):
            os.unlink(paths.denial(key))
            files.sync_folder(paths.deny)
        _move(domain, key, artifact.folder, folder)
        os.chmod(folder, 0o555)
        files.sync_folder(folder)


def _lock_absent(domain: Domain, key: str) -> locks.FileLock:
    """Lock an absent artifact. Leases that came before its folder, or outlived it after `rm`, need not end."""
    path = domain.paths.artifact_lock(key)
    try:
        return locks.acquire(
            path, exclusive=True, timeout=0 if unpersisted.exists(domain.paths, key) else _LOOKUP_SECONDS
        )
    except HostWeightError:
        return locks.acquire(path, exclusive=False, timeout=_LEASE_WAIT_SECONDS)


def require_unpersisted_twin(domain: Domain, draft: SealedDraft) -> None:
    """Compare a draft with one that is sealed in plasma, and has no SHA-256s yet."""
    if record := unpersisted.read(domain.paths, draft.key):
        ours, theirs = draft.manifest, record.seal.parsed(draft.key)[0]
        is_alike = [file.size for file in ours.files] == [file.size for file in theirs.files]
        if ours.format_metadata != theirs.format_metadata or (is_alike and draft.seal.digests != record.seal.digests):
            raise _collision(draft.key, "The first stays.")


def _require_twin(domain: Domain, artifact: SealedDraft, timeout: float) -> None:
    key, ours = artifact.key, artifact.manifest
    with open_artifact(domain, key, timeout) as published:
        theirs = published.manifest
    if (ours.artifact_content_sha256, ours.format_metadata) != (theirs.artifact_content_sha256, theirs.format_metadata):
        _quarantine(domain, artifact.folder, key, FailureCode.IDENTITY_COLLISION)
        raise _collision(key, f"The first stays; the second is in {domain.paths.quarantine}.")


def _collision(key: str, outcome: str) -> HostWeightError:
    cause = f"Two productions of {key[:12]} gave different content, so its identity misses something that changes"
    return fail(ResolutionStage.PRODUCTION, FailureCode.IDENTITY_COLLISION, f"{cause} the bytes. {outcome}")


def _quarantine(domain: Domain, folder: str, key: str, reason: str) -> None:
    reason = reason if reason.isascii() and reason.isidentifier() else "unknown"  # it was read from a file
    try:
        _move(domain, key, folder, f"{domain.paths.quarantine}/{key}.{reason[:64]}.{files.new_id()}")
    except OSError as fault:
        if resource_limit(fault):
            raise
        message = f"Cannot move the invalid {folder} to {domain.paths.quarantine}: {fault.strerror}."
        raise fail(ResolutionStage.LIFECYCLE, FailureCode.QUARANTINE_FAILED, message) from fault


def _move(domain: Domain, key: str, source: str, target: str) -> None:
    if stat.S_ISDIR(os.lstat(source).st_mode):
        os.chmod(source, _MOVABLE)
    is_counted = domain.paths.artifact(key) in (source, target)
    with usage.moving(domain.paths, key, source) if is_counted else contextlib.nullcontext():
        os.rename(source, target)
    files.sync_folder(os.path.dirname(target))
    files.sync_folder(os.path.dirname(source))


def _exclude_leases(domain: Domain, key: str, timeout: float) -> locks.FileLock:
    try:
        return locks.acquire(domain.paths.artifact_lock(key), exclusive=True, timeout=timeout)
    except HostWeightError:
        holder = locks.holder(domain.paths.artifact_lock(key))
        message = f"The artifact {key[:12]} cannot be replaced or removed while it is leased by {holder}."
        raise fail(ResolutionStage.LIFECYCLE, FailureCode.ACTIVE_LEASE, message, retryable=True) from None
