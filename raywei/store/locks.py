"""flock, which ends with its holder, and works across pid namespaces."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
import weakref
from typing import Self

from raywei.contracts.failures import FailureCode, ResolutionStage, fail
from raywei.contracts.progress import Task
from raywei.store.patience import Patience

_BEAT_SECONDS = 0.05


class FileLock:
    """Owns a descriptor, and any flock on it.

    Forked children keep an inheritable lock, as they keep the bytes that it guards. They drop any
    other, or a producer's data-loader workers would hold its build lock after it had gone.
    """

    def __init__(self, fd: int, *, inheritable: bool) -> None:
        self.fd = fd
        self._last_beat = 0.0
        if not inheritable:
            _dropped_in_children.add(self)

    def try_lock(self, *, exclusive: bool) -> bool:
        try:
            fcntl.flock(self.fd, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def beat(self, _: Task | None = None) -> None:
        """Show progress to waiters, who watch the file's time. It fits `progress.listening`."""
        now = time.monotonic()
        if now - self._last_beat >= _BEAT_SECONDS and self.fd >= 0:
            self._last_beat = now
            with contextlib.suppress(OSError):
                os.utime(self.fd)

    def release(self) -> None:
        # Never LOCK_UN: that would also end the hold of every fork.
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __del__(self) -> None:
        self.release()


_dropped_in_children: weakref.WeakSet[FileLock] = weakref.WeakSet()


def _drop_in_child() -> None:
    for lock in list(_dropped_in_children):
        lock.release()


os.register_at_fork(after_in_child=_drop_in_child)


def acquire(path: str, *, exclusive: bool, timeout: float) -> FileLock:
    """Take a lock, or fail once its holder has shown no progress for `timeout` seconds."""
    lock = FileLock(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), inheritable=not exclusive)
    patience = Patience(timeout)
    try:
        while not lock.try_lock(exclusive=exclusive):
            patience.observe(os.fstat(lock.fd).st_mtime_ns)
            if patience.expired:
                message = f"Gave up after {timeout:.3g} s without progress from {holder(path)}."
                raise fail(ResolutionStage.PRODUCTION, FailureCode.ACTIVE_BUILD_TIMEOUT, message, retryable=True)
            patience.pause(lambda: holder(path))
    except BaseException:
        lock.release()
        raise
    return lock


def is_locked(path: str, *, exclusively: bool = False) -> bool:
    try:
        probe = FileLock(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), inheritable=False)
    except FileNotFoundError:
        return False
    with probe:
        return not probe.try_lock(exclusive=not exclusively)


def holder(path: str) -> str:
    """Who holds a lock, as far as the kernel tells."""
    pids: set[str] = set()
    with contextlib.suppress(OSError), open("/proc/locks") as table:
        inode = f":{os.stat(path).st_ino}"
        pids = {row[4] for row in map(str.split, table) if row[1] == "FLOCK" and row[5].endswith(inode)}
    return f"process {', '.join(sorted(pids))}, which holds {path}" if pids else f"the holder of {path}"
