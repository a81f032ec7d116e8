"""A domain's limits, checked before bytes are written."""

import os

from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, fail
from raywei.contracts.progress import readable_size
from raywei.store import files
from raywei.store.domain import Domain


def free_bytes(path: str) -> int:
    status = os.statvfs(path)
    return status.f_bavail * status.f_frsize


def reserve(domain: Domain, fd: int, size: int, artifact_size: int) -> None:
    """Grow a staged file to `size`, which takes its artifact to `artifact_size`, if the limits allow.

    The file is grown first and the store measured after, so concurrent builds count each other.
    """
    limits, root = domain.limits, domain.paths.root
    if limits.max_artifact_bytes is not None and artifact_size > limits.max_artifact_bytes:
        raise _refuse(
            FailureCode.ARTIFACT_TOO_LARGE,
            f"The artifact needs at least {readable_size(artifact_size)}, and max_artifact_bytes of {root} is "
            f"{readable_size(limits.max_artifact_bytes)}.",
        )
    _require_free(domain, size)
    os.ftruncate(fd, size)
    if limits.min_free_bytes:
        os.posix_fallocate(fd, 0, size)
        _require_free(domain, 0)
    if limits.max_store_bytes is not None and (total := files.tree_size(root)) > limits.max_store_bytes:
        raise _refuse(
            FailureCode.STORE_LIMIT_EXCEEDED,
            f"The artifact would take {root} to at least {readable_size(total)}, and its max_store_bytes is "
            f"{readable_size(limits.max_store_bytes)}.",
        )


def _require_free(domain: Domain, size: int) -> None:
    free, floor = free_bytes(domain.paths.root), domain.limits.min_free_bytes
    if free - size < floor:
        kept = f", of which min_free_bytes keeps {readable_size(floor)}" if floor else ""
        raise _refuse(
            FailureCode.INSUFFICIENT_CAPACITY,
            f"{domain.paths.root} has {readable_size(free)} free{kept}: too little for {readable_size(size)} more.",
        )


def _refuse(code: FailureCode, message: str) -> HostWeightError:
    return fail(ResolutionStage.CAPACITY, code, message, retryable=True)
