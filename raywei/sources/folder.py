"""`Folder`, the interface that every kind of source implements, and helpers for local files."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import json
import os
import stat
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from io import FileIO
from typing import Any, NamedTuple, Protocol

from raywei.contracts.failures import FailureCode, HostWeightError, bad_source, error_for, remote_error, resource_limit
from raywei.contracts.records import CanonicalJson
from raywei.store.files import read_bounded
from raywei.store.header import StoredTensor, unique_keys

_LFS_POINTER = b"version https://git-lfs"
_DAMAGED = CanonicalJson.from_value({"damaged": True})
# What a disk or a file server answers when it is in trouble, whatever the file holds.
_OUTAGES = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.ECONNABORTED, errno.EAGAIN)

Signature = list[int]


class SourceFile(NamedTuple):
    """One version of a file. It holds no descriptor, since a checkpoint may have more files than a process may open."""

    path: str
    signature: Signature

    def open(self) -> FileIO:
        file = open_file(self.path)
        if signature(os.fstat(file.fileno())) != self.signature:
            file.close()
            raise changed(self.path)
        return file


# Waits until a file is on this machine and has been checked. Only the thread that opened the folder may call it.
Arrival = Callable[[], SourceFile]


class Folder(Protocol):
    """Names are relative to the folder. A fault of a file is a `bad_source` that names it. An outage is retryable."""

    @property
    def label(self) -> str: ...

    @property
    def commit(self) -> str | None:
        """The commit of a Hub model, and otherwise None."""

    @property
    def is_local(self) -> bool:
        """Whether reading it costs no download."""

    def close(self) -> None:
        """Let go of what was downloaded, which is fetched again if it is needed after all."""

    def listing(self) -> tuple[list[str], list[str]]:
        """The files and the subfolders directly inside."""

    def has(self, name: str) -> bool: ...

    def read_json(self, name: str) -> Any: ...

    def fetch(self, names: Sequence[str]) -> str:
        """Return a local folder that has those of the named files and subfolders that exist."""

    def knows_digests(self, names: Sequence[str]) -> bool:
        """Whether `digests` will answer without reading the files."""

    def digests(self, names: Sequence[str]) -> list[str]:
        """Return each file's digest, as `sources/hashing.py` would. They decide the key, so equal files must agree."""

    def open(self, names: Sequence[str]) -> AbstractContextManager[list[Arrival]]:
        """Bring the files to this machine, in order. Leaving the block raises unless all match `digests`."""

    def early_headers(self, names: Sequence[str]) -> list[list[StoredTensor]] | None:
        """Return each file's tensors, if that is possible and useful before the files arrive. They are unchecked."""


class RemoteFolder(Folder):
    """A `Folder` at a URI. Libraries cannot read those, so they are given a copy in the download cache."""

    label: str = ""
    commit: str | None = None
    is_local = False

    @abstractmethod
    def fetch_small(self) -> str:
        """Fetch all but the weights, which is what a library reads before it loads."""

    @abstractmethod
    def files_under(self, name: str) -> list[str]:
        """List the files under a name: itself if it is a file, and none if it does not exist."""

    @abstractmethod
    def size(self, names: Sequence[str]) -> int: ...

    @abstractmethod
    def lacking(self, names: Sequence[str]) -> list[str]:
        """Return those of the small files that this node could not get if the source did not answer."""

    def early_headers(self, names: Sequence[str]) -> None:
        return None


@contextlib.contextmanager
def unchanged(arrivals: list[Arrival]) -> Iterator[list[Arrival]]:
    """Leaving the block waits for all the files, and raises if any has been written to or replaced."""
    yield arrivals
    for file in [arrival() for arrival in arrivals]:
        file.open().close()  # since NFS answers a mere `stat` from its cache


def arrived(file: SourceFile) -> Arrival:
    return lambda: file


def signature(status: os.stat_result) -> Signature:
    """What changes when a file is written to. Unlike mtime, ctime cannot be set back."""
    return [status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def current_version(path: str) -> SourceFile:
    with open_file(path) as file:
        return SourceFile(path, signature(os.fstat(file.fileno())))


def changed(path: str) -> HostWeightError:
    return bad_source(f"{path} changed while it was being read. Try again once nothing is writing to it.")


def stat_file(path: str) -> os.stat_result:
    try:
        status = os.stat(path)
    except OSError as fault:
        raise unreadable(path, fault) from None
    if not stat.S_ISREG(status.st_mode):
        raise bad_source(f"{path} is not a plain file.")
    return status


def open_file(path: str) -> FileIO:
    stat_file(path)  # opening a pipe would hang
    try:
        file = FileIO(path)
        is_pointer = os.pread(file.fileno(), len(_LFS_POINTER), 0) == _LFS_POINTER
    except OSError as fault:
        raise unreadable(path, fault) from None
    if is_pointer:
        file.close()
        raise bad_source(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {os.path.dirname(path)}."
        )
    return file


def read_json_file(path: str, *, strict: bool) -> Any:
    """Read a JSON file, or raise `bad_source`. `strict` refuses a repeated key."""
    open_file(path).close()
    try:
        return json.loads(read_bounded(path), object_pairs_hook=unique_keys if strict else None)
    except OSError as fault:
        raise unreadable(path, fault) from None
    except (ValueError, RecursionError) as fault:
        raise bad_source(f"{path} cannot be read as JSON: {fault}.") from None


def unreadable(path: str, fault: OSError) -> HostWeightError:
    if limit := resource_limit(fault):
        return limit
    if fault.errno in _OUTAGES:
        return remote_error(FailureCode.REMOTE_UNAVAILABLE, f"{path} cannot be read for now: {fault.strerror}.")
    if isinstance(fault, FileNotFoundError) and os.path.islink(path):
        return bad_source(f"{path} is a dangling link to {os.readlink(path)}. Restore that file, or download it again.")
    return bad_source(f"{path} cannot be read: {fault.strerror or fault}.")


def as_damage(error: HostWeightError) -> HostWeightError:
    """Mark the error of a file that failed its checksum and is still there, where an ordinary load would read it."""
    return error_for(dataclasses.replace(error.failure, details=_DAMAGED))


def is_damage(error: HostWeightError) -> bool:
    return error.failure.details == _DAMAGED
