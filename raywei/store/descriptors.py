"""Keeping leases from using up the file descriptors that the application needs."""

from __future__ import annotations

import os
import resource
import weakref

from raywei.contracts.failures import unavailable
from raywei.store.locks import FileLock

_shared_locks: weakref.WeakValueDictionary[tuple[int, ...], FileLock] = weakref.WeakValueDictionary()


def require_spare() -> None:
    """Fail if another lease would cut into the last eighth of the limit, of which 16 to 256 descriptors are kept."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = limit - (spare := min(max(limit // 8, 16), 256))
    # The lowest free number is always taken first, so they need counting only once those near the mark are in use.
    if any(map(_is_open, range(max(0, most - 8), most))) and (count := len(os.listdir("/proc/self/fd"))) > most:
        message = (
            f"This process has {count} files open, of the {limit} that it may, and raywei leaves the last "
            f"{spare} to the application. Close some leases, or raise the limit with `ulimit -n`."
        )
        raise unavailable(message)


def _is_open(fd: int) -> bool:
    try:
        os.get_inheritable(fd)
    except OSError:
        return False
    return True


def one_per_file(lock: FileLock) -> FileLock:
    """Return the lock that this process's other leases hold on the same file, or else `lock`. Never release it."""
    status = os.fstat(lock.fd)
    return _shared_locks.setdefault((os.getpid(), status.st_dev, status.st_ino), lock)
