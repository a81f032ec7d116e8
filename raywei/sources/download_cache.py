"""Downloaded copies of a bucket's files. Weights go as soon as no process uses them, and small files by LRU.

They lie outside the store, which may be in memory, or be the very thing that has failed.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import tempfile
import weakref
from typing import Any

from raywei.contracts.failures import (
    FailureCode,
    HostWeightError,
    ResolutionStage,
    fail,
    resource_limit,
    resource_limits,
    unavailable,
)
from raywei.settings import user_cache_folder
from raywei.sources.folder import signature
from raywei.store import files, locks, mounts

WEIGHT_ENDINGS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack", ".tensors")

_SMALL_BYTES = 64 << 20
_KEPT_BYTES = 1 << 30
_LEAST_BYTES = 1 << 20  # what a folder counts for, which bounds their number


def is_bulky(name: str, size: int) -> bool:
    return name.endswith((*WEIGHT_ENDINGS, ".partial")) or size > _SMALL_BYTES


def is_copy(folder: str) -> bool:
    return re.search(r"/raywei-downloads[^/]*/[0-9a-f]{32}/files$", folder) is not None


class DownloadCache:
    """One source's local folder, which this process holds until `release`, or until this object is dropped."""

    def __init__(self, name: str, timeout: float) -> None:
        self._base, self._name, self._timeout = _base(), name, timeout
        self._home = f"{self._base}/{name}"
        self.folder = f"{self._home}/files"
        self._hold: weakref.finalize[..., Any] | None = None
        self.hold()

    def hold(self) -> None:
        if self._hold is not None and self._hold.alive:
            return
        try:
            with _gate(self._base, self._timeout):
                os.makedirs(self.folder, exist_ok=True)
                lock = locks.acquire(f"{self._home}/held", exclusive=False, timeout=self._timeout)
                os.utime(self._home)
        except OSError as fault:
            raise self.unwritable(fault) from None
        self._hold = weakref.finalize(self, _let_go, lock, self._base)

    def release(self) -> None:
        if self._hold is not None:
            self._hold()

    def turn(self) -> locks.FileLock:
        """Take the lock under which one process of a node downloads, and clear what a dead one left."""
        _sweep(self._base)
        lock = locks.acquire(f"{self._home}/turn", exclusive=True, timeout=self._timeout)
        files.remove_file(self.draft)
        return lock

    @property
    def draft(self) -> str:
        return f"{self._home}/draft.partial"

    def digest(self, name: str, version: str) -> str | None:
        """Return the copy's digest, if it is that version and unchanged. It is not synced, so a reboot voids it."""
        if (sidecar := files.read_sidecar(f"{self._home}/{version}")) is None:
            with contextlib.suppress(OSError), resource_limits():  # which `read_note` would take for no note
                os.close(os.open(self._home, os.O_RDONLY))
        with contextlib.suppress(OSError):
            if sidecar and sidecar[:2] == [mounts.boot_id(), signature(os.stat(f"{self.folder}/{name}"))]:
                return str(sidecar[2])
        return None

    def install(self, name: str, version: str, digest: str) -> None:
        os.makedirs(os.path.dirname(path := f"{self.folder}/{name}"), exist_ok=True)
        os.replace(self.draft, path)
        files.write_sidecar(
            f"{self._home}/{version}", [mounts.boot_id(), signature(os.stat(path)), digest], durable=True
        )

    def unwritable(self, fault: OSError) -> HostWeightError:
        cause = f"Cannot download into {self._base}: {fault.strerror or fault}."
        return resource_limit(fault) or _no_room(f"{cause} Set XDG_CACHE_HOME to a disk with room.", fault.errno)


def remove_unless_held(*names: str) -> None:
    """Remove the folders of sources that are gone for good."""
    with contextlib.suppress(OSError, HostWeightError), _gate(base := _base(), 1.0):
        for home in (f"{base}/{name}" for name in names):
            if not locks.is_locked(f"{home}/held"):
                files.remove_tree(home)


def _no_room(message: str, number: int | None = None) -> HostWeightError:
    """The error for a fault of this machine, and not of the checkpoint."""
    if number in (errno.ENOSPC, errno.EDQUOT):
        return fail(ResolutionStage.CAPACITY, FailureCode.ENOSPC, message, retryable=True)
    return unavailable(message)


def _base() -> str:
    base = f"{user_cache_folder()}/raywei-downloads"
    with contextlib.suppress(OSError), resource_limits():
        os.makedirs(base, 0o700, exist_ok=True)
        if os.access(base, os.W_OK) and not mounts.is_network(mounts.filesystem_type(base)):
            return base
    local = "/var/tmp" if os.access("/var/tmp", os.W_OK) else tempfile.gettempdir()
    base = f"{local}/raywei-downloads-{os.geteuid()}"
    with contextlib.suppress(OSError):
        files.make_folder(base)
        if not os.path.islink(base) and (status := os.stat(base)).st_uid == os.geteuid() and not status.st_mode & 0o22:
            return base
    raise _no_room(f"Cannot download into {base}, which is not this user's own. Set XDG_CACHE_HOME to a local disk.")


def _gate(base: str, timeout: float) -> locks.FileLock:
    """Take the lock that keeps a sweep from removing a folder that is just being opened."""
    return locks.acquire(f"{base}/.gate", exclusive=True, timeout=timeout)


def _let_go(lock: locks.FileLock, base: str) -> None:
    lock.release()
    _sweep(base)


def _sweep(base: str) -> None:
    # Only a short wait: a collection may run this inside the gate's own holder. The next sweep then does the work.
    with contextlib.suppress(OSError, HostWeightError), _gate(base, 1.0) as gate:
        homes, kept = [f"{base}/{name}" for name in os.listdir(base) if not name.startswith(".")], 0
        for home in sorted(homes, key=os.path.getmtime, reverse=True):
            if not locks.is_locked(f"{home}/held"):
                kept += max(_LEAST_BYTES, _drop_weights(home, gate))
                if kept > _KEPT_BYTES:
                    files.remove_tree(home)


def _drop_weights(home: str, gate: locks.FileLock) -> int:
    """Delete a folder's weights, and return the size of what is left."""
    left = 0
    for parent, _, names in os.walk(home):
        for name in names:
            if is_bulky(name, size := os.lstat(f"{parent}/{name}").st_size):
                os.unlink(f"{parent}/{name}")
                gate.touch()
            else:
                left += size
    return left
