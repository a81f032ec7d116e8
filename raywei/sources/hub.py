"""A checkpoint on the Hub. Its key comes from metadata; only a producer downloads weights."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from raywei.common import threads
from raywei.common.progress import ProgressTask
from raywei.common.threads import Advance, for_each
from raywei.contracts.failures import BadInputError, HostWeightError, bad_source
from raywei.sources import hub_api
from raywei.sources.download_window import MOST_DOWNLOADS, DownloadWindow
from raywei.sources.folder import (
    Arrival,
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
from raywei.sources.hub_sharing import SharedRequests, matches, write_as_the_client_does
from raywei.sources.local import LocalFolder
from raywei.store import mounts
from raywei.store.files import disk_errors
from raywei.store.header import StoredTensor, parse_header, read_header
from raywei.store.metadata_cache import MetadataCache

log = logging.getLogger("raywei")

EARLY_BYTES = 32 << 20  # a smaller checkpoint lands about as soon as its headers would

_FILES_AT_ONCE = MOST_DOWNLOADS + 4  # so that downloads go on while earlier files are hashed
_HEADER_BYTES = 64 << 10  # enough for most headers; a longer one takes a second request
_STOP_SECONDS = 0.5  # in which a download that is still moving removes its partial file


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
            with self._arriving([name], is_checked=True) as (arrival,):
                arrival()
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
        with self._arriving(wanted, is_checked=False) as arrivals:
            for arrival in arrivals:
                arrival()
        return self._snapshot

    def files_under(self, name: str) -> list[str]:
        return [path for path in self._files if f"{path}/".startswith(f"{name}/")]

    def lacking(self, names: Sequence[str]) -> list[str]:
        """Return those of the files that are not in this node's Hub cache."""
        return [name for name in names if not self._is_cached(name)]

    def install(self, name: str, data: bytes) -> None:
        """Put a file that another node has downloaded into the Hub's cache, if it matches its digest."""
        digest, path = self._files[name][0], os.path.join(self._snapshot, name)
        if matches(data, digest):
            with contextlib.suppress(OSError):  # `fetch` meets it again, and reports it
                blob = f"{cache_folder(self._repo, self._access)}/blobs/{digest.partition(':')[2]}"
                write_as_the_client_does(path, blob, data)

    def mark_absent(self, names: Sequence[str]) -> None:
        """Note in the Hub's cache, as its client does after a 404, those of the files that this commit lacks."""
        if self._metadata.get("hub-files", self._repo, self.commit) is not None:  # or only the cached ones are listed
            marks = f"{cache_folder(self._repo, self._access)}/.no_exist/{self.commit}/{self._prefix}"
            for mark in (Path(marks, name) for name in names if not self.has(name)):
                with contextlib.suppress(OSError):
                    mark.parent.mkdir(parents=True, exist_ok=True)
                    mark.touch()

    def knows_digests(self, names: Sequence[str]) -> bool:
        return True

    def digests(self, names: Sequence[str]) -> list[str]:
        return [self._files[name][0] for name in names]

    @contextlib.contextmanager
    def open(self, names: Sequence[str]) -> Iterator[list[Arrival]]:
        with self._arriving(names, is_checked=True) as arrivals, unchanged(arrivals):
            yield arrivals

    def early_headers(self, names: Sequence[str]) -> list[list[StoredTensor]] | None:
        if len(names) < 2 or self.size(names) < EARLY_BYTES or not all(n.endswith(".safetensors") for n in names):
            return None
        try:
            return for_each(names, self._early_header, MOST_DOWNLOADS, ProgressTask("Reading headers"))
        except (OSError, ValueError, HostWeightError) as fault:  # if it matters, the download will meet it too
            log.info("raywei converts %s only once all of it is here: %s", self.label, fault)
            return None

    def _early_header(self, name: str, advance: Advance) -> list[StoredTensor]:
        advance(0)
        if self._is_cached(name):
            with open_file(os.path.join(self._snapshot, name)) as file:
                return read_header(file.fileno())
        if offline := hub_api.offline_reason(self._access):
            raise OSError(offline)
        start = b""

        def read(length: int, offset: int) -> bytes:
            nonlocal start
            if len(start) < offset + length:
                wanted = max(offset + length, _HEADER_BYTES)
                start = hub_api.read_start(self._repo, self.commit, self._prefix + name, self._access.token, wanted)
            return start[offset : offset + length]

        return parse_header(read, self.size([name]))

    @contextlib.contextmanager
    def _arriving(self, names: Sequence[str], *, is_checked: bool) -> Iterator[list[Arrival]]:
        """Download the files, and check each as soon as it lands, on threads that stop when the block is left."""
        downloading = ProgressTask("Downloading", self.size([name for name in names if not self._is_cached(name)]))
        checking = ProgressTask("Checking against the Hub", self.size(names))
        window, is_abandoned = DownloadWindow(), False

        def bring(number: int, name: str) -> SourceFile:
            path, size, is_counted = os.path.join(self._snapshot, name), self.size([name]), not self._is_cached(name)
            # One rank of a node does the work. The others then find the file and its digest, and ask the Hub nothing.
            with self._metadata.lock("hub-file", path) as heartbeat:

                def tick() -> None:
                    if is_abandoned:
                        raise threads.AbandonedError
                    heartbeat()

                def report(tasks: Sequence[Advance], nbytes: int) -> None:
                    tick()
                    for advance in tasks:
                        advance(nbytes)

                if self._is_cached(name):
                    report([downloading.advance], size * is_counted)
                else:
                    with window.turn(number, size, tick) as received:
                        tick()
                        path = self._fetch(name, functools.partial(report, [received, downloading.advance]))
                if not is_checked:
                    return SourceFile(path, [])
                return self._checked(name, path, functools.partial(report, [checking.advance]))

        calls = []
        try:
            works = [functools.partial(bring, number, name) for number, name in enumerate(names)]
            calls = threads.start_all("raywei-download", works, _FILES_AT_ONCE)
            yield [call.result for call in calls]
        finally:
            is_abandoned = True
            threads.abandon(calls, _STOP_SECONDS)

    def _is_cached(self, name: str) -> bool:
        return not self._access.force_download and os.path.exists(os.path.join(self._snapshot, name))

    def size(self, names: Sequence[str]) -> int:
        return sum(self._files[name][1] for name in names)

    def _fetch(self, name: str, advance: Advance, *, again: bool = False) -> str:
        access = self._access._replace(force_download=True) if again else self._access
        download = functools.partial(hub_api.download, self._repo, self.commit, self._prefix + name, access, advance)
        path, cache = os.path.join(self._snapshot, name), cache_folder(self._repo, access)
        return SharedRequests(self._repo, access, self._metadata).file(path, self._files[name], cache, download)

    def _checked(self, name: str, path: str, advance: Advance) -> SourceFile:
        file, is_sound = self._check(name, path, advance)
        if is_sound:
            return file
        try:
            return self._repair(name, file, lambda _: advance(0))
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
            if signature(stat_file(damaged.path)) == damaged.signature:
                # Damage cannot be told from an edit through the snapshot's link, so the old bytes are kept.
                kept = f"{blob}.mismatch-{stat_file(blob).st_mtime_ns}"
                with disk_errors(kept), contextlib.suppress(FileExistsError):
                    os.link(blob, kept)
                log.warning("%s, so raywei downloads it once more. The old file is now %s.", problem, kept)
                self._fetch(name, advance, again=True)
                self._fetched_again.add(name)
            file, is_sound = self._check(name, damaged.path, advance)
            if is_sound:
                return file
        raise bad_source(f"{problem}. Delete {blob}, and it will be downloaded again.")

    def _check(self, name: str, path: str, advance: Advance) -> tuple[SourceFile, bool]:
        """Hash a file, unless this node has found this version of it sound. JSON is too small to be worth noting."""
        expected, blob, notes = self._files[name][0], os.path.realpath(path), self._metadata.unrecorded()
        is_noted = not name.endswith(".json")
        with open_file(path) as file:
            status = os.fstat(file.fileno())
            before = SourceFile(path, signature(status))
            # A download is not synced, so a reboot voids the note. The path lets a sweep drop it once the file is gone.
            note = [before.signature, f"{expected} {mounts.boot_id()}", {"path": blob}]
            if is_noted and notes.get("hub-file", blob) == note:
                advance(status.st_size)
                return before, True
            if is_noted:
                mounts.outwait_clock_tick(status)
            is_sound = hash_file(file, expected.partition(":")[0], advance) == expected
        if is_sound and is_noted:
            notes.put("hub-file", blob, value=note)
        return before, is_sound


def open_hub_folder(repo: str, revision: str, subfolder: str, access: Access, metadata: MetadataCache) -> Folder:
    commit, listing = Revision(repo, revision, access, metadata).resolve()
    if listing is None:
        return LocalFolder(os.path.join(cache_folder(repo, access), "snapshots", commit, subfolder), metadata, commit)
    return HubFolder(repo, commit, subfolder, listing, access, metadata)
