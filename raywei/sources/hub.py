"""A checkpoint on the Hub. Its key comes from metadata; only a producer downloads weights."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import posixpath
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from raywei.common.progress import ProgressTask
from raywei.common.threads import Advance, for_each
from raywei.contracts.failures import BadInputError, HostWeightError, bad_source
from raywei.sources import hub_api
from raywei.sources.folder import (
    Folder,
    SourceFile,
    as_damage,
    is_damage,
    open_file,
    read_json_file,
    signature,
    stat_file,
    unchanged,
)
from raywei.sources.hashing import hash_file
from raywei.sources.hub_api import Access, Listing
from raywei.sources.hub_revision import Revision, cache_folder
from raywei.sources.local import LocalFolder
from raywei.store.files import disk_errors
from raywei.store.metadata_cache import MetadataCache

log = logging.getLogger("raywei")

T = TypeVar("T")

_DOWNLOADS = 8


class HubFolder:
    is_local = False

    def __init__(
        self, repo: str, commit: str, subfolder: str, listing: Listing, access: Access, metadata: MetadataCache
    ) -> None:
        self.label = posixpath.join(repo, subfolder).rstrip("/")
        self._repo, self.commit, self._access, self._metadata = repo, commit, access, metadata
        self._prefix = f"{subfolder}/" if subfolder else ""
        self._snapshot = os.path.normpath(f"{cache_folder(repo, access)}/snapshots/{commit}/{subfolder}")
        self._files = {
            path.removeprefix(self._prefix): entry for path, entry in listing.items() if path.startswith(self._prefix)
        }
        self._fetched_again: set[str] = set()
        if not self._files:
            raise bad_source(f"{self.label} does not exist, or holds no files, at commit {commit[:12]}.")

    def close(self) -> None:
        """Do nothing. The files stay in the Hub's cache, which is the user's."""

    def listing(self) -> tuple[list[str], list[str]]:
        nested = {name.partition("/")[0] for name in self._files if "/" in name}
        return [name for name in self._files if "/" not in name], sorted(nested)

    def has(self, name: str) -> bool:
        return name in self._files

    def read_json(self, name: str) -> Any:
        topic = ("hub-json", self._repo, self.commit, self._prefix + name)
        remembered, path = self._metadata.get(*topic), os.path.join(self._snapshot, name)
        if remembered is not None and (".index." in name or not os.path.isfile(path)):
            return remembered
        is_new = not os.path.isfile(path)
        if not (is_new or self._access.force_download):
            is_pristine = self._check(name, path, lambda _: None)[1]
            with contextlib.suppress(BadInputError):  # what is not even JSON was not edited, but damaged
                content = read_json_file(path, strict=".index." in name)
                # People edit a cached config.json. That is theirs to use, and not ours to remember.
                if is_pristine and remembered is None:
                    self._metadata.put(*topic, value=content)
                return content
        try:
            for_each(
                [name], functools.partial(self._fetch_checked, ProgressTask("Checking")), 1, ProgressTask("Downloading")
            )
        except HostWeightError as error:
            if is_new and is_damage(error):  # or the next load would take the damage for an edit
                with contextlib.suppress(OSError):
                    os.unlink(os.path.realpath(path))
            raise
        content = read_json_file(path, strict=".index." in name)
        self._metadata.put(*topic, value=content)
        return content

    def fetch(self, names: Sequence[str]) -> str:
        wanted = [name for name in self._files if name in names or name.partition("/")[0] in names]
        self._for_each(wanted, self._fetch)
        return self._snapshot

    def knows_digests(self, names: Sequence[str]) -> bool:
        return True

    def digests(self, names: Sequence[str]) -> list[str]:
        return [self._files[name][0] for name in names]

    @contextlib.contextmanager
    def open(self, names: Sequence[str]) -> Iterator[list[SourceFile]]:
        checking = ProgressTask("Checking against the Hub", sum(self._files[name][1] for name in names))
        with unchanged(self._for_each(names, functools.partial(self._fetch_checked, checking))) as files:
            yield files

    def _for_each(self, names: Sequence[str], fetch: Callable[[str, Advance], T]) -> list[T]:
        task = ProgressTask("Downloading", sum(self._files[name][1] for name in names))
        found = for_each(names, fetch, _DOWNLOADS, task)
        if task.done:
            task.advance(task.total - task.done)  # the files that were cached already
        return found

    def _fetch(self, name: str, advance: Advance, *, again: bool = False) -> str:
        access = self._access._replace(force_download=True) if again else self._access
        return hub_api.download(self._repo, self.commit, self._prefix + name, access, advance)

    def _fetch_checked(self, checking: ProgressTask, name: str, advance: Advance) -> SourceFile:
        """Download a file and hash it at once, while it is in the page cache and other downloads go on."""

        def hashed(nbytes: int) -> None:
            advance(0)  # which raises if the caller has gone
            checking.advance(nbytes)

        file, is_sound = self._check(name, self._fetch(name, advance), hashed)
        if is_sound:
            return file
        try:
            return self._repair(name, file, advance)
        except HostWeightError as error:
            raise as_damage(error) from None

    def _repair(self, name: str, damaged: SourceFile, advance: Advance) -> SourceFile:
        """Download a damaged file once more, unless another rank has just done so."""
        problem = f"{self.label}/{name} does not match the Hub's checksum"
        blob = os.path.realpath(damaged.path)
        if os.path.basename(blob) != self._files[name][0].partition(":")[2]:
            raise bad_source(
                f"{problem}, and {damaged.path} may be your own file. To load it, pass its folder. "
                "To get the Hub's, move it away."
            )
        if name not in self._fetched_again and not hub_api.offline_reason(self._access):
            with self._metadata.lock("hub-repair", damaged.path) as heartbeat:

                def progress(_: int) -> None:
                    heartbeat()
                    advance(0)

                if signature(stat_file(damaged.path)) == damaged.signature:
                    # Damage cannot be told from an edit through the snapshot's link, so the old bytes are kept.
                    kept = f"{blob}.mismatch-{stat_file(blob).st_mtime_ns}"
                    with disk_errors(kept), contextlib.suppress(FileExistsError):
                        os.link(blob, kept)
                    log.warning("%s, so raywei downloads it once more. The old file is now %s.", problem, kept)
                    self._fetch(name, progress, again=True)
                    self._fetched_again.add(name)
            file, is_sound = self._check(name, damaged.path, lambda _: advance(0))
            if is_sound:
                return file
        raise bad_source(f"{problem}. Delete {blob}, and it will be downloaded again.")

    def _check(self, name: str, path: str, advance: Advance) -> tuple[SourceFile, bool]:
        expected = self._files[name][0]
        with open_file(path) as file:
            before = SourceFile(path, signature(os.fstat(file.fileno())))
            return before, hash_file(file, expected.partition(":")[0], advance) == expected


def open_hub_folder(repo: str, revision: str, subfolder: str, access: Access, metadata: MetadataCache) -> Folder:
    commit, listing = Revision(repo, revision, access, metadata).resolve()
    if listing is None:
        return LocalFolder(os.path.join(cache_folder(repo, access), "snapshots", commit, subfolder), metadata, commit)
    return HubFolder(repo, commit, subfolder, listing, access, metadata)
