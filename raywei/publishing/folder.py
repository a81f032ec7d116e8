"""A published version, as the folder that `save_pretrained` would have written."""

from __future__ import annotations

import contextlib
import json
import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from raywei.common.progress import ProgressTask
from raywei.contracts.failures import bad_argument, bad_source
from raywei.publishing.assembly import Assembler
from raywei.publishing.parts import HEADERS, TABLE, Entry, lease_part, table_of
from raywei.publishing.registry import Registry
from raywei.runtime.connection import joined
from raywei.settings import read_settings
from raywei.sources.download_cache import DownloadCache
from raywei.sources.folder import Arrival, RemoteFolder, arrived, current_version, unchanged
from raywei.sources.uris import Uri, VersionUri, version_uri
from raywei.store import files
from raywei.store.metadata_cache import MetadataCache, name_of
from raywei.transfer.names import part_identity


class VersionFolder(RemoteFolder):
    """Opening it imports the small files. The shards are imported only when a weight file is asked for."""

    def __init__(self, uri: Uri, subfolder: str, revision: str | None, metadata: MetadataCache) -> None:
        named = version_uri(uri)
        assert named is not None
        self._settings, self._timeout = metadata.settings or read_settings(), metadata.timeout
        self._inner = posixpath.join(named.path, subfolder, "")
        with joined(self._settings):
            registry = Registry(self._settings)
            self._version = registry.find(named.name, _number(named, revision))
            self._uri = str(VersionUri(named.name, self._version.number))
            with lease_part(registry, part_identity(self._version.id, 0), self._uri) as lease:
                self._small = {name: one.numpy().tobytes() for name, one in lease.tensors.items() if name != TABLE}
                self._headers = json.loads(self._small.pop(HEADERS))
                self._weights: dict[str, list[Any]] = table_of(lease)
        self.label, self.commit = f"{self._uri}/{self._inner}".rstrip("/"), str(self._version.number)
        self.version_id = self._version.id
        self._paths = sorted(
            path.removeprefix(self._inner) for path in (*self._small, *self._weights) if path.startswith(self._inner)
        )
        if not self._paths:
            raise bad_source(f"{self.label} does not exist.")
        self._copies: DownloadCache | None = None
        self._has_weights = False

    def close(self) -> None:
        if self._copies is not None:
            self._copies.release()
        self._copies, self._has_weights = None, False

    def listing(self) -> tuple[list[str], list[str]]:
        folders = {path.partition("/")[0] for path in self._paths if "/" in path}
        return [path for path in self._paths if "/" not in path], sorted(folders)

    def has(self, name: str) -> bool:
        return bool(self.files_under(name))

    def files_under(self, name: str) -> list[str]:
        return [path for path in self._paths if not name or f"{path}/".startswith(f"{name}/")]

    def read_json(self, name: str) -> Any:
        if (data := self._small.get(self._inner + name)) is None:
            raise bad_source(f"{self.label}/{name} does not exist.")
        try:
            return json.loads(data)
        except (ValueError, RecursionError) as fault:
            raise bad_source(f"{self.label}/{name} cannot be read as JSON: {fault}.") from None

    def fetch_small(self) -> str:
        return self.fetch([])

    def fetch(self, names: Sequence[str]) -> str:
        """The small files always come along."""
        wanted = [self._inner + path for name in names for path in self.files_under(name)]
        weights = [path for path in dict.fromkeys(wanted) if path in self._weights]
        # Weights get a folder of their own. An engine holds that of the small files for life, and they would stay too.
        if self._copies is None or (weights and not self._has_weights):
            self.close()
            self._has_weights = bool(weights)
            self._copies = DownloadCache(self._version.id[:: -1 if weights else 1], self._timeout)
        copies = self._copies
        if self._lacking(copies, [*self._small, *weights]):
            try:
                with copies.turn() as turn, turn.showing_progress():
                    self._write(copies, self._lacking(copies, [*self._small, *weights]))
            except OSError as fault:
                raise copies.unwritable(fault) from None
        return f"{copies.folder}/{self._inner}".rstrip("/")

    def size(self, names: Sequence[str]) -> int:
        paths = [self._inner + name for name in names]
        entries = (Entry(*one) for path in paths for one in self._weights.get(path, ()))
        return sum(len(self._small.get(path, b"")) for path in paths) + sum(one.stored.nbytes for one in entries)

    def lacking(self, names: Sequence[str]) -> list[str]:
        """Opening the version has brought them."""
        return []

    def knows_digests(self, names: Sequence[str]) -> bool:
        return True

    def digests(self, names: Sequence[str]) -> list[str]:
        """A version never changes, so its id stands for its bytes."""
        return [self._digest(self._inner + name) for name in names]

    @contextlib.contextmanager
    def open(self, names: Sequence[str]) -> Iterator[list[Arrival]]:
        folder = self.fetch(names)
        with unchanged([arrived(current_version(f"{folder}/{name}")) for name in names]) as arrivals:
            yield arrivals

    def _digest(self, path: str) -> str:
        return f"version:{name_of((self._version.id, path))}"

    def _lacking(self, copies: DownloadCache, paths: Sequence[str]) -> list[str]:
        return [path for path in paths if copies.digest(path, name_of((path,))) is None]

    def _write(self, copies: DownloadCache, paths: Sequence[str]) -> None:
        planned = {path: [Entry(*one) for one in self._weights[path]] for path in paths if path in self._weights}
        with contextlib.ExitStack() as stack:
            stack.callback(files.remove_file, copies.draft)
            leases = []
            if planned:
                stack.enter_context(joined(self._settings))
                registry, version = Registry(self._settings), self._version
                parts = (part_identity(version.id, part) for part in range(1, version.parts))
                leases = [stack.enter_context(lease_part(registry, part, self._uri)) for part in parts]
            assembler = Assembler(self._uri, leases)
            task = ProgressTask("Assembling", sum(one.stored.nbytes for file in planned.values() for one in file))
            for path in paths:
                if path in planned:
                    metadata = self._headers.get(planned[path][0].stem, {})
                    assembler.write(copies.draft, planned[path], metadata, task.advance)
                else:
                    Path(copies.draft).write_bytes(self._small[path])
                copies.install(path, name_of((path,)), self._digest(path))


def _number(named: VersionUri, revision: str | None) -> int | None:
    if revision in (None, "", "main"):
        return named.number
    if (number := VersionUri.number_of(str(revision))) is None or named.number not in (None, number):
        raise bad_argument(f"revision={revision!r} names no version of {named}.")
    return number
