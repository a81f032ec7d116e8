"""A checkpoint in a folder of this machine."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from io import FileIO
from typing import Any

from raywei.common.progress import ProgressTask, ThrottledListener, listening
from raywei.common.threads import Advance, for_each
from raywei.sources.folder import (
    Arrival,
    Signature,
    arrived,
    changed,
    current_version,
    open_file,
    read_json_file,
    signature,
    stat_file,
    unchanged,
    unreadable,
)
from raywei.sources.hashing import SHA256, THREADS, hash_file
from raywei.store import mounts
from raywei.store.metadata_cache import MetadataCache, name_of

_HEARTBEAT_SECONDS = 0.05


class LocalFolder:
    is_local = True

    def __init__(self, path: str, metadata: MetadataCache, commit: str | None = None) -> None:
        self.label, self.commit = path, commit
        self._metadata = metadata
        self._known: dict[str, tuple[Signature, str]] = {}

    def close(self) -> None:
        pass

    def listing(self) -> tuple[list[str], list[str]]:
        try:
            with os.scandir(self.label) as scan:
                entries = {
                    entry.name: not entry.is_file(follow_symlinks=False) and os.path.isdir(entry) for entry in scan
                }
        except OSError as fault:
            raise unreadable(self.label, fault) from None
        return [name for name in entries if not entries[name]], [name for name in entries if entries[name]]

    def has(self, name: str) -> bool:
        return os.path.lexists(self._path(name))

    def read_json(self, name: str) -> Any:
        return read_json_file(self._path(name), strict=".index." in name)

    def fetch(self, names: Sequence[str]) -> str:
        return self.label

    def knows_digests(self, names: Sequence[str]) -> bool:
        return all(map(self._recall, names))

    def digests(self, names: Sequence[str], first: Callable[[], None] | None = None) -> list[str]:
        """The one process that is to read the files calls `first`, which may hash them through `hash_with`.

        Other processes learn those digests only after `first` returns, so they also see all that it did with them.
        """
        if not self.knows_digests(names):
            signatures = [signature(stat_file(self._path(name))) for name in names]
            files = [self._everywhere(name, signed) for name, signed in zip(names, signatures, strict=True)]
            compute = functools.partial(self._hash_all, names, signatures, first if all(files) else None)
            if all(file and mounts.is_network(str(file[0])) for file in files):  # which outlives the cluster
                versions = [name_of(("served file", file)) for file in files]
                digests = self._metadata.compute_once(
                    *files, compute=functools.partial(self._recall_or, versions, compute)
                )
                self._metadata.keep(dict(zip(versions, digests, strict=True)))
            else:
                digests = self._metadata.compute_once(*files, compute=compute) if all(files) else compute()
            for name, signed, digest in zip(names, signatures, digests, strict=True):
                self._remember(name, signed, digest)
        return [self._known[name][1] for name in names]

    def open(self, names: Sequence[str]) -> AbstractContextManager[list[Arrival]]:
        current = {name: current_version(self._path(name)) for name in names}
        files = [
            file._replace(signature=self._known[n][0]) if n in self._known else file for n, file in current.items()
        ]
        return unchanged([*map(arrived, files)])

    def early_headers(self, names: Sequence[str]) -> None:
        return None

    def size(self, names: Sequence[str]) -> int:
        return sum(stat_file(self._path(name)).st_size for name in names)

    def hash_with(
        self, name: str, read: Callable[[FileIO, Advance], str], report: Advance, *, is_shared: bool = False
    ) -> None:
        """Remember the digest that `read` returns for a file, or raise if the file changed meanwhile.

        With `is_shared`, the node's other processes learn it at once, and one that they have is used instead.
        """
        path = self._path(name)
        with self._metadata.lock("file", path) as heartbeat, open_file(path) as file:
            if is_shared and self._recall(name):  # another rank was hashing it
                report(os.fstat(file.fileno()).st_size)
                return
            with contextlib.suppress(OSError):  # a write through a mapping is stamped only if its page was clean
                os.fdatasync(file.fileno())
            status = os.fstat(file.fileno())

            def advance(nbytes: int) -> None:
                heartbeat()
                report(nbytes)

            mounts.outwait_clock_tick(status)
            digest = read(file, advance)
            if signature(os.fstat(file.fileno())) != signature(status):
                raise changed(path)
            self._known[name] = signature(status), digest
            if is_shared:
                self._store(name)

    def _recall(self, name: str) -> bool:
        if name not in self._known:
            current = signature(stat_file(self._path(name)))
            remembered = self._metadata.get("file", self._path(name))
            if remembered and remembered[0] == current:
                self._known[name] = current, remembered[1]
        return name in self._known

    def _recall_or(self, versions: list[str], compute: Callable[[], list[str]]) -> list[str]:
        if (known := self._metadata.recall(versions)).keys() != set(versions):
            self._metadata.spread(known := dict(zip(versions, compute(), strict=True)))
        return [known[version] for version in versions]

    def _hash_all(
        self, names: Sequence[str], signatures: list[Signature], first: Callable[[], None] | None
    ) -> list[str]:
        if first is not None:
            with (  # with no Ray, this lock is the election
                self._metadata.lock("files", *map(self._path, names)) as heartbeat,
                listening(ThrottledListener(lambda _: heartbeat(), _HEARTBEAT_SECONDS)),
            ):
                if not self.knows_digests(names):
                    try:
                        first()
                    finally:
                        for name in self._known.keys() & names:
                            self._store(name)
        if unknown := [name for name in names if not self._recall(name)]:
            task = ProgressTask("Fingerprinting", self.size(unknown))
            for_each(unknown, self._hash, THREADS, task)
        for name, signed in zip(names, signatures, strict=True):
            if self._known[name][0] != signed:
                raise changed(self._path(name))
        return [self._known[name][1] for name in names]

    def _hash(self, name: str, report: Advance) -> None:
        self.hash_with(name, lambda file, advance: hash_file(file, SHA256, advance), report, is_shared=True)

    def _remember(self, name: str, signed: Signature, digest: str) -> None:
        if self._known.get(name) != (signed, digest):
            self._known[name] = signed, digest
            self._store(name)

    def _store(self, name: str) -> None:
        # The path lets a sweep of the store drop the sidecar once the file is gone.
        self._metadata.put("file", self._path(name), value=[*self._known[name], {"path": self._path(name)}])

    def _everywhere(self, name: str, signed: Signature) -> list[object] | None:
        """Identify one version of a file for every node that sees it, on one kernel or through one file server."""
        path, (device, *version) = os.path.realpath(self._path(name)), signed
        kind = mounts.filesystem_type(path)
        if not mounts.has_true_stamps(kind, version[-1]):
            return None
        return [kind, path, *version] if mounts.is_network(kind) else [mounts.boot_id(), device, path, *version]

    def _path(self, name: str) -> str:
        return os.path.join(self.label, name)
