"""Reading and adding to the folders that compilers are using."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import signal
import stat
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from raywei.store import files

# Locks and half-written files, and what serves only to compile more.
_IDLE = re.compile(r"locks|__pycache__|precompiled_headers|tmp\.pid_.*|.*\.(lock|tmp)")
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_CLOEXEC


class FileInfo(NamedTuple):
    size: int
    mtime_ns: int  # by which ninja decides what to build again
    executable: bool


class Folders:
    """The compilers' folders. A file is named `label/path`, and no symbolic link inside a folder is followed."""

    def __init__(self, roots: Mapping[str, str]) -> None:
        self._roots = {label: os.path.realpath(path) for label, path in roots.items()}

    def scan(self) -> dict[str, FileInfo]:
        found = {}
        for root, label in {root: label for label, root in reversed(self._roots.items())}.items():
            for parent, folders, names in os.walk(root):
                apart = self._roots.values()
                folders[:] = [name for name in folders if not (_IDLE.fullmatch(name) or f"{parent}/{name}" in apart)]
                for name in names:
                    with contextlib.suppress(FileNotFoundError):
                        status = os.lstat(f"{parent}/{name}")
                        # Another user's file in a shared folder is not this user's to vouch for.
                        is_ours = stat.S_ISREG(status.st_mode) and status.st_uid in (0, os.geteuid())
                        if is_ours and name.isprintable() and not _IDLE.fullmatch(name):
                            found[f"{label}{parent.removeprefix(root)}/{name}"] = _entry(status)
        return found

    def is_settled(self, name: str) -> bool:
        """Whether no process has the file open for writing, as a linker that writes in place does."""
        try:
            with self._opened(name) as fd:
                fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # a writer's SIGIO would end this process
                fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except (BlockingIOError, FileNotFoundError):
            return False
        except OSError:  # the filesystem cannot tell
            pass
        return True

    def read(self, name: str, entry: FileInfo) -> Iterator[bytes]:
        with self._opened(name) as fd:
            left = entry.size
            while left and (data := os.read(fd, min(left, 4 << 20))):
                left -= len(data)
                yield data
            if left or _entry(os.fstat(fd)) != entry:
                raise OSError(f"{name} changed while it was read")

    def install(self, name: str, entry: FileInfo, data: memoryview) -> FileInfo | None:
        """Add a file atomically, and describe it if it was new. One that exists stays, since it may be in use."""
        if is_triton_group(name):
            data = self._with_own_paths(name, data)
        with self._parent(name, create=True) as (folder, leaf):
            with contextlib.suppress(FileNotFoundError):
                os.lstat(leaf, dir_fd=folder)
                return None
            draft = f".{files.new_id()}.tmp"
            mode = 0o755 if entry.executable else 0o644
            fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC, mode, dir_fd=folder)
            try:
                with open(fd, "wb", buffering=0):
                    files.write_all(fd, data, 0)
                    os.utime(fd, ns=(entry.mtime_ns,) * 2)
                os.link(draft, leaf, src_dir_fd=folder, dst_dir_fd=folder)
            except FileExistsError:
                return None
            finally:
                os.unlink(draft, dir_fd=folder)
        return entry._replace(size=data.nbytes)

    def _with_own_paths(self, name: str, data: memoryview) -> memoryview:
        """A group lists the files beside it by absolute path, and Triton compiles again if they are not there."""
        label, *between, _ = name.split("/")
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            group, folder = json.loads(bytes(data)), os.path.join(self._roots[label], *between)
            paths = {child: f"{folder}/{os.path.basename(path)}" for child, path in group["child_paths"].items()}
            return memoryview(json.dumps(group | {"child_paths": paths}).encode())
        return data

    def require_inside(self, name: str) -> None:
        label, *parts = name.split("/")
        if label not in self._roots or not parts or "\0" in name or {"", ".", ".."} & set(parts):
            raise ValueError(f"it holds {name!r}, which is not inside a compiler's folder")

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[int]:
        with self._parent(name, create=False) as (folder, leaf):
            fd = os.open(leaf, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_CLOEXEC, dir_fd=folder)
        try:
            yield fd
        finally:
            os.close(fd)

    @contextlib.contextmanager
    def _parent(self, name: str, *, create: bool) -> Iterator[tuple[int, str]]:
        self.require_inside(name)
        label, *between, leaf = name.split("/")
        if create:
            os.makedirs(self._roots[label], exist_ok=True)
        folder = os.open(self._roots[label], _FOLDER)
        try:
            for part in between:
                if create:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(part, dir_fd=folder)
                outer, folder = folder, os.open(part, _FOLDER | os.O_NOFOLLOW, dir_fd=folder)
                os.close(outer)
            yield folder, leaf
        finally:
            os.close(folder)


def is_triton_group(name: str) -> bool:
    return name.rpartition("/")[2].startswith("__grp__")


def _entry(status: os.stat_result) -> FileInfo:
    return FileInfo(status.st_size, status.st_mtime_ns, bool(status.st_mode & stat.S_IXUSR))
