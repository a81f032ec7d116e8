"""A checkpoint in a bucket. A file is hashed when it is first downloaded, and known by its version after that."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import posixpath
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from raywei.common import hashing
from raywei.common.progress import ProgressTask
from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, bad_source, remote_error
from raywei.sources.bucket import Bucket, ObjectInfo, OpenObject
from raywei.sources.download_cache import DownloadCache, is_bulky
from raywei.sources.folder import Arrival, RemoteFolder, arrived, changed, current_version, read_json_file, unchanged
from raywei.sources.hashing import SHA256
from raywei.sources.uris import Uri
from raywei.store import files
from raywei.store.header import read_header
from raywei.store.metadata_cache import MetadataCache, name_of

log = logging.getLogger("raywei")

T = TypeVar("T")

_OUTAGES = (FailureCode.REMOTE_UNAVAILABLE, FailureCode.REMOTE_TIMEOUT)
_ELSEWHERE = "downloaded by another node at"


class BucketFolder(RemoteFolder):
    def __init__(self, uri: Uri, subfolder: str, metadata: MetadataCache) -> None:
        self._bucket, self._inner, self._metadata = Bucket(uri, metadata.timeout), subfolder, metadata
        self.label = self._bucket.where(subfolder)
        self._listings: dict[str, dict[str, ObjectInfo]] = {}
        self._versions: dict[str, str] = {}  # fixed when first seen, so that all of a load is of one version
        self._digests: dict[str, str] = {}
        self._outage: str | None = None
        if not (top := self._list("")):
            raise bad_source(f"{self.label} does not exist, or holds no files.")
        names = sorted(name for name, entry in top.items() if not entry.is_folder)
        self._downloads = DownloadCache(name_of((self.label, names))[:32], metadata.timeout)

    def close(self) -> None:
        self._downloads.release()

    def listing(self) -> tuple[list[str], list[str]]:
        top = self._list("")
        return [name for name in top if not top[name].is_folder], [name for name in top if top[name].is_folder]

    def has(self, name: str) -> bool:
        return self._entry(name) is not None

    def read_json(self, name: str) -> Any:
        self._download([name])
        with self._naming_the_source():
            return read_json_file(self._copy(name), strict=".index." in name)

    def fetch(self, names: Sequence[str]) -> str:
        self._download([file for name in names for file in self.files_under(name)])
        return self._downloads.folder

    def fetch_small(self) -> str:
        top = self._list("")
        return self.fetch([name for name in self.listing()[0] if not is_bulky(name, top[name].size)])

    def files_under(self, name: str) -> list[str]:
        if name and (entry := self._entry(name)) is None:
            return []
        if name and entry and not entry.is_folder:
            return [name]
        inner = self._list(name)
        for stale in set(files.list_folder(f"{self._downloads.folder}/{name}")) - inner.keys():
            files.remove_tree(f"{self._downloads.folder}/{name}/{stale}")  # which a library would still read
        return [file for part in inner if part[0] != "." for file in self.files_under(posixpath.join(name, part))]

    def size(self, names: Sequence[str]) -> int:
        return sum(entry.size for name in names if (entry := self._entry(name)))

    def lacking(self, names: Sequence[str]) -> list[str]:
        self._fix_versions(names)
        return self._lacking(names)

    def knows_digests(self, names: Sequence[str]) -> bool:
        self._fix_versions(names)
        for name in names:
            if name not in self._digests and (digest := self._metadata.digest(self._versions[name])):
                self._digests[name] = digest
        return self._digests.keys() >= set(names)

    def digests(self, names: Sequence[str]) -> list[str]:
        self._fix_versions(names)
        versions = [self._versions[name] for name in names]
        if not self.knows_digests(names):
            digests, read_at = self._metadata.compute_once(*versions, compute=functools.partial(self._learn, names))
            if read_at and self._lacking(names):  # before the digests, which let this node's other ranks skip this
                self._metadata.put(_ELSEWHERE, *versions, value=read_at)
            self._metadata.keep(dict(zip(versions, digests, strict=True)))
            self._digests |= zip(names, digests, strict=True)
        # Let the node that has the download win the election. Its cohort may take a whole time-out to get there.
        age = time.time() - (self._metadata.get(_ELSEWHERE, *versions) or 0)
        if age < self._metadata.timeout and self._lacking(names):
            self._metadata.yield_election()
        return [self._digests[name] for name in names]

    @contextlib.contextmanager
    def open(self, names: Sequence[str]) -> Iterator[list[Arrival]]:
        self._download(names)
        with self._naming_the_source(), unchanged([arrived(current_version(self._copy(n))) for n in names]) as copies:
            if lacking := self._lacking(names):
                raise changed(self._where(lacking[0]))
            yield copies

    def _learn(self, names: Sequence[str]) -> tuple[list[str], float]:
        """Recall or compute the digests. Also returns the time, if any file had to be downloaded for that."""
        recalled = self._metadata.recall([self._versions[name] for name in names if name not in self._digests])
        self._digests |= {name: recalled[self._versions[name]] for name in names if self._versions[name] in recalled}
        if unknown := [name for name in names if name not in self._digests]:
            self._download(unknown)
            self._metadata.spread({self._versions[name]: self._digests[name] for name in unknown})
        return [self._digests[name] for name in names], time.time() if unknown else 0.0

    def _download(self, names: Sequence[str]) -> None:
        self._downloads.hold()
        self._fix_versions(names)
        fetched = self._download_lacking(names)
        if damaged := [name for name in names if self._is_damaged(name, is_new=name in fetched)]:
            log.warning("raywei's copy of %s is damaged, so it downloads it once more.", self._where(damaged[0]))
            for name in damaged:
                files.remove_file(self._copy(name))
            self._download_lacking(damaged)
        for name in names:
            digest = self._downloads.digest(name, self._versions[name])
            if digest is None:
                raise changed(self._where(name))
            if self._digests.setdefault(name, digest) != digest:
                files.remove_file(self._copy(name))
                raise bad_source(
                    f"{self._where(name)} does not have the checksum that it had when it was first read. "
                    "If this lasts, upload it again."
                )

    def _download_lacking(self, names: Sequence[str]) -> set[str]:
        """Download the files that this node lacks, and return those that this process downloaded."""
        if not self._lacking(names):
            return set()
        try:
            with self._downloads.turn() as turn, turn.showing_progress(), _refusals_as_bad_source():
                self._download_in_turn(lacking := self._lacking(names))
        except OSError as fault:
            raise self._downloads.unwritable(fault) from None
        return set(lacking)

    def _is_damaged(self, name: str, *, is_new: bool) -> bool:
        """Check a copy against its known digest. A first download has none, so it must at least parse."""
        if name in self._digests:
            return self._downloads.digest(name, self._versions[name]) != self._digests[name]
        try:
            if is_new and name.endswith(".json"):
                json.loads(files.read_bounded(self._copy(name)))
            elif is_new and name.endswith(".safetensors"):
                with open(self._copy(name), "rb") as file:
                    read_header(file.fileno())
        except (OSError, ValueError, RecursionError):
            return True
        return False

    def _download_in_turn(self, names: Sequence[str]) -> None:
        if names and self._outage:
            message = f"{self._where(names[0])} cannot be downloaded: {self._outage}"
            raise remote_error(FailureCode.REMOTE_UNAVAILABLE, message)
        objects = self._open_fixed(names)
        task = ProgressTask("Downloading", sum(source.size for source in objects))
        try:
            with contextlib.closing(self._bucket.read(objects)) as pieces:
                for name, source in zip(names, objects, strict=True):
                    sha256 = hashing.digest(_saved(pieces, self._downloads.draft, source.size), task.advance)
                    self._open_fixed([name])  # again, since ranges from before and after a write do not go together
                    self._downloads.install(name, self._versions[name], f"{SHA256}:{sha256}")
        finally:
            files.remove_file(self._downloads.draft)

    def _lacking(self, names: Sequence[str]) -> list[str]:
        return [name for name in dict.fromkeys(names) if self._downloads.digest(name, self._versions[name]) is None]

    def _open_fixed(self, names: Sequence[str]) -> Sequence[OpenObject]:
        objects = self._bucket.open([self._path(name) for name in names])
        for name, source in zip(names, objects, strict=True):
            if self._version_of(source) != self._versions[name]:
                raise changed(self._where(name))
        return objects

    def _fix_versions(self, names: Sequence[str]) -> None:
        if new := sorted(set(names) - self._versions.keys()):
            paths = [self._path(name) for name in new]
            versions = self._asked(("versions", new), lambda: [*map(self._version_of, self._bucket.open(paths))])
            self._versions |= zip(new, versions, strict=True)

    def _version_of(self, source: OpenObject) -> str:
        return name_of(("object", self._bucket.where(source.name), source.size, source.version))

    def _entry(self, name: str) -> ObjectInfo | None:
        if {"", ".."} & set(name.split("/")):  # which would lead outside the folder of copies too
            return None
        parent, leaf = posixpath.split(name)
        return self._list(parent).get(leaf)

    def _list(self, name: str) -> dict[str, ObjectInfo]:
        if name not in self._listings:
            path = self._path(name)
            found: dict[str, Any] = self._asked(
                ("listing", name), lambda: {n: [*e] for n, e in self._bucket.list(path).items()}
            )
            self._listings[name] = {inner: ObjectInfo(*entry) for inner, entry in sorted(found.items())}
        return self._listings[name]

    def _asked(self, question: object, ask: Callable[[], T]) -> T:
        """Ask the bucket. While it is down, use its last answer, as the Hub's cache does offline."""
        outage = self._outage
        if outage is None:
            try:
                with _refusals_as_bad_source():
                    answer = ask()
            except HostWeightError as error:
                if error.failure.code not in _OUTAGES:
                    raise
                outage = str(error)
        topic = ("mirror", self._bucket.endpoint, self.label, question)
        remembered: T | None = self._metadata.get(*topic)
        if outage is None:
            if answer != remembered:
                self._metadata.put(*topic, value=answer)
            return answer
        if remembered is None:
            raise remote_error(FailureCode.REMOTE_UNAVAILABLE, outage)
        if self._outage is None:
            log.warning("raywei goes on with what it last saw of %s: %s", self.label, outage)
            self._outage = outage
        return remembered

    @contextlib.contextmanager
    def _naming_the_source(self) -> Iterator[None]:
        """Make errors about a downloaded copy name the original in the bucket."""
        try:
            yield
        except HostWeightError as error:
            if error.failure.code is FailureCode.CANONICAL_SOURCE_FAILED and self._downloads.folder in str(error):
                raise bad_source(str(error).replace(self._downloads.folder, self.label)) from None
            raise

    def _copy(self, name: str) -> str:
        return f"{self._downloads.folder}/{name}"

    def _path(self, name: str) -> str:
        return posixpath.join(self._inner, name).rstrip("/")

    def _where(self, name: str) -> str:
        return f"{self.label}/{name}"


@contextlib.contextmanager
def _refusals_as_bad_source() -> Iterator[None]:
    """Report a missing object or wrong keys as bad input. An outage stays retryable."""
    try:
        yield
    except HostWeightError as error:
        if error.failure.stage is ResolutionStage.REMOTE and error.failure.code not in _OUTAGES:
            raise bad_source(str(error)) from None
        raise


def _saved(pieces: Iterator[memoryview], path: str, size: int) -> Iterator[memoryview]:
    """Yield the next `size` bytes of `pieces`, and write them to `path` on the way."""
    with open(path, "wb") as file:
        while file.tell() < size:
            file.write(piece := next(pieces))
            yield piece
