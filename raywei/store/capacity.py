"""A domain's limits: space is made and reserved before bytes are written."""

import contextlib
import ctypes
import errno
import os
import time
from collections.abc import Iterator

from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, fail
from raywei.contracts.progress import listening, readable_size
from raywei.store import eviction, files, locks
from raywei.store.domain import Domain
from raywei.store.eviction import Candidate

_TURN_SECONDS = 10.0
_RECENT_SECONDS = 3600.0
_BLOCK = 4096  # what a file may take beyond its size

_passed: dict[str, int] = {}  # the last beat of a holder of the turn whom this process has given up on

_fallocate = ctypes.CDLL(None, use_errno=True).fallocate64  # posix_fallocate would write where it cannot allocate
_fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


def free_bytes(path: str) -> int:
    status = os.statvfs(path)
    return status.f_bavail * status.f_frsize


def reserve(domain: Domain, fd: int, size: int, artifact_size: int) -> None:
    """Grow a staged file to `size`, which takes its artifact to `artifact_size`, if the limits allow.

    The file is grown first and the store measured after, so concurrent builds count each other.
    """
    domain = domain.reread()
    limits, root = domain.limits, domain.paths.root
    if limits.max_artifact_bytes is not None and artifact_size > limits.max_artifact_bytes:
        raise _refuse(
            FailureCode.ARTIFACT_TOO_LARGE,
            f"The artifact needs at least {readable_size(artifact_size)}, and max_artifact_bytes of {root} is "
            f"{readable_size(limits.max_artifact_bytes)}.",
        )
    with _turn(domain):
        left = _make_room(domain, size)
        try:
            _require_free(domain, size, left)
            os.ftruncate(fd, size)
            if size and _fallocate(fd, 0, 0, size) and (code := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT):
                raise OSError(code, os.strerror(code))
            _require_free(domain, 0, left)
            if limits.max_store_bytes is not None and (total := files.tree_size(root)) > limits.max_store_bytes:
                raise _refuse(
                    FailureCode.STORE_LIMIT_EXCEEDED,
                    f"The artifact would take {root} to at least {readable_size(total)}, and its max_store_bytes is "
                    f"{readable_size(limits.max_store_bytes)}.{_advice(domain, left)}",
                )
        except BaseException:
            os.ftruncate(fd, 0)  # within the turn, so that the next build does not count it
            raise


def keep_within_limits(domain: Domain) -> None:
    """After the limits were lowered, or others filled the disk."""
    domain = domain.reread()
    if domain.limits.eviction == "lru" and max(_shortfall(domain, 0)) > 0:
        with _turn(domain):
            _make_room(domain, 0)


def _make_room(domain: Domain, size: int) -> list[Candidate]:
    """Returns what is left, if anything had to go."""
    if domain.limits.eviction != "lru":
        return []
    needed, wanted = _shortfall(domain, size)
    return eviction.free_up(domain, needed, wanted, time.time() - _RECENT_SECONDS) if max(needed, wanted) > 0 else []


def _shortfall(domain: Domain, size: int) -> tuple[int, int]:
    """How much must go for `size` to be allowed, and how much should."""
    limits, disk = domain.limits, os.statvfs(domain.paths.root)
    after = disk.f_bavail * disk.f_frsize - size - _BLOCK
    needed = limits.min_free_bytes - after
    if limits.max_store_bytes is not None:
        needed = max(needed, files.tree_size(domain.paths.root) + size - limits.max_store_bytes)
    return needed, int(domain.upkeep.keep_free_fraction * disk.f_blocks * disk.f_frsize) - after


@contextlib.contextmanager
def _turn(domain: Domain) -> Iterator[None]:
    """So that of two builds with room for one, one gets it. The limits hold without, so a paused holder is passed."""
    path = f"{domain.paths.locks}/capacity.lock"
    with contextlib.ExitStack() as stack:
        known_paused = path in _passed and os.path.exists(path) and _passed[path] == os.stat(path).st_mtime_ns
        try:  # it is waited for once, and not for each file
            lock = stack.enter_context(
                locks.acquire(path, exclusive=True, timeout=0 if known_paused else _TURN_SECONDS)
            )
        except HostWeightError:
            _passed[path] = os.stat(path).st_mtime_ns
        else:
            lock.beat()
            stack.enter_context(listening(lock.beat))
        yield


def _require_free(domain: Domain, size: int, left: list[Candidate]) -> None:
    free, floor = free_bytes(domain.paths.root), domain.limits.min_free_bytes
    if free - size < floor:
        kept = f", of which min_free_bytes keeps {readable_size(floor)}" if floor else ""
        raise _refuse(
            FailureCode.INSUFFICIENT_CAPACITY,
            f"{domain.paths.root} has {readable_size(free)} free{kept}: too little for {readable_size(size)} more."
            + _advice(domain, left),
        )


def _advice(domain: Domain, left: list[Candidate]) -> str:
    if domain.limits.eviction != "lru":
        return " It does not evict: see `raywei evict` and `raywei policy`."
    held = sum(candidate.size for candidate in left if candidate.hold)
    return f" Leased and pinned artifacts, which are never evicted, take {readable_size(held)}." if held else ""


def _refuse(code: FailureCode, message: str) -> HostWeightError:
    return fail(ResolutionStage.CAPACITY, code, message, retryable=True)
