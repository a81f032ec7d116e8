"""A checkpoint on the Hub. Its key comes from metadata; only a producer downloads weights."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from io import FileIO
from typing import Any

from raywei.contracts.failures import bad_source
from raywei.contracts.progress import Task
from raywei.sources import hub_api
from raywei.sources.folder import Folder, open_file, read_json_file
from raywei.sources.hashing import THREADS, hash_file, require_unchanged, signature
from raywei.sources.hub_api import Access, Listing, UnreachableError
from raywei.sources.local import LocalFolder
from raywei.sources.memo import Memo
from raywei.sources.workers import for_each

_DOWNLOADS = 8
_COMMIT = re.compile(r"[0-9a-f]{40}")


class HubFolder:
    is_local = False

    def __init__(self, repo: str, commit: str, subfolder: str, listing: Listing, access: Access, memo: Memo) -> None:
        self.label = posixpath.join(repo, subfolder).rstrip("/")
        self._repo, self.commit, self._access, self._memo = repo, commit, access, memo
        self._prefix = f"{subfolder}/" if subfolder else ""
        self._snapshot = os.path.normpath(f"{_cache_folder(repo, access)}/snapshots/{commit}/{subfolder}")
        self._files = {
            path.removeprefix(self._prefix): entry for path, entry in listing.items() if path.startswith(self._prefix)
        }
        if not self._files:
            raise bad_source(f"{self.label} does not exist, or holds no files, at commit {commit[:12]}.")

    def close(self) -> None:
        """Its files stay in the Hub's cache, which is the user's."""

    def listing(self) -> tuple[list[str], list[str]]:
        nested = {name.partition("/")[0] for name in self._files if "/" in name}
        return [name for name in self._files if "/" not in name], sorted(nested)

    def has(self, name: str) -> bool:
        return name in self._files

    def read_json(self, name: str) -> Any:
        topic = ("hub-json", self._repo, self.commit, self._prefix + name)
        remembered, path = self._memo.get(*topic), os.path.join(self._snapshot, name)
        if remembered is None:
            path = self._fetch(name, lambda _: None)
        elif ".index." in name or not os.path.isfile(path):
            return remembered
        with open_file(path) as file:
            # People edit a cached config.json. That is theirs to use, and not ours to remember.
            pristine = self._digest_of(name, file, lambda _: None) == self._files[name][0]
        content = read_json_file(path, strict=".index." in name)
        if pristine and remembered is None:
            self._memo.put(*topic, value=content)
        return content

    def fetch(self, names: Sequence[str]) -> str:
        wanted = [name for name in self._files if name in names or name.partition("/")[0] in names]
        self._download(wanted, sum(self._files[name][1] for name in wanted))
        return self._snapshot

    def knows_digests(self, names: Sequence[str]) -> bool:
        return True

    def digests(self, names: Sequence[str]) -> list[str]:
        return [self._files[name][0] for name in names]

    @contextlib.contextmanager
    def open(self, names: Sequence[str]) -> Iterator[list[FileIO]]:
        size = sum(self._files[name][1] for name in names)
        with contextlib.ExitStack() as stack:
            opened = [stack.enter_context(open_file(path)) for path in self._download(names, size)]
            before = [signature(os.fstat(file.fileno())) for file in opened]
            files, task = dict(zip(names, opened, strict=True)), Task("Checking against the Hub", size)
            digests = for_each(names, lambda name, advance: self._digest_of(name, files[name], advance), THREADS, task)
            yield opened
            for name, file, digest, signed in zip(names, opened, digests, before, strict=True):
                require_unchanged(file, signed)
                if digest != self._files[name][0]:
                    raise bad_source(
                        f"{self.label}/{name} does not match the Hub's checksum. Delete {os.path.realpath(file.name)}, "
                        "and it will be downloaded again."
                    )

    def _download(self, names: Sequence[str], size: int) -> list[str]:
        task = Task("Downloading", size)
        found = for_each(names, self._fetch, _DOWNLOADS, task)
        if task.done:
            task.advance(size - task.done)  # the files that were cached already
        return found

    def _fetch(self, name: str, advance: Callable[[int], None]) -> str:
        return hub_api.download(self._repo, self.commit, self._prefix + name, self._access, advance)

    def _digest_of(self, name: str, file: FileIO, advance: Callable[[int], None]) -> str:
        return hash_file(file, self._files[name][0].partition(":")[0], advance)


def open_hub_folder(repo: str, revision: str, subfolder: str, access: Access, memo: Memo) -> Folder:
    """Pin a revision to one commit, from the Hub if it answers and from what is cached if not."""
    commit, outage = (revision, None) if _COMMIT.fullmatch(revision) else _resolve(repo, revision, access, memo)
    listing: Listing | None = memo.get("hub-files", repo, commit)
    if listing is None and outage is None and not access.local_files_only:
        try:
            listing = hub_api.list_files(repo, commit, access.token)
            memo.put("hub-files", repo, commit, value=listing)
        except UnreachableError as fault:
            outage = str(fault)
    if listing is None:
        snapshot = f"{_cache_folder(repo, access)}/snapshots/{commit}"
        if not os.path.isdir(snapshot):
            raise _not_cached(repo, revision, outage)
        listing = _snapshot_listing(snapshot)
        if listing is None:
            return LocalFolder(os.path.join(snapshot, subfolder), memo, commit)
    return HubFolder(repo, commit, subfolder, listing, access, memo)


def _resolve(repo: str, revision: str, access: Access, memo: Memo) -> tuple[str, str | None]:
    """A branch's or tag's commit, and why the Hub was not the one to say."""
    topic = ("hub-revision", repo, revision)
    remembered: str | None = memo.get(*topic)
    commit, outage = None, "local_files_only is set" if access.local_files_only else "HF_HUB_OFFLINE is set"
    if not (access.local_files_only or hub_api.is_offline()):
        try:
            commit = hub_api.resolve_commit(repo, revision, access)
        except UnreachableError as fault:
            outage = str(fault)
    reached = commit is not None
    if not reached:
        with contextlib.suppress(OSError, ValueError), open(f"{_cache_folder(repo, access)}/refs/{revision}") as ref:
            commit = ref.read().strip()
    if commit is None or not _COMMIT.fullmatch(commit):
        commit = remembered  # the Hub's cache may have been deleted since the model was prewarmed
    if commit is None:
        raise _not_cached(repo, revision, outage)
    if commit != remembered:
        memo.put(*topic, value=commit)
    return commit, None if reached else outage


def _snapshot_listing(snapshot: str) -> Listing | None:
    """A cached snapshot's files, which link to blobs that are named by digest. None if they are copies."""
    listing = {}
    for parent, _, names in os.walk(snapshot):
        for name in names:
            path = os.path.join(parent, name)
            digest = hub_api.digest_of(os.path.basename(os.readlink(path))) if os.path.islink(path) else None
            if digest is None:
                return None
            listing[os.path.relpath(path, snapshot)] = digest, os.path.getsize(path) if os.path.exists(path) else 0
    return listing


def _cache_folder(repo: str, access: Access) -> str:
    from huggingface_hub import constants

    return f"{os.path.expanduser(access.cache_dir or constants.HF_HUB_CACHE)}/models--{repo.replace('/', '--')}"


def _not_cached(repo: str, revision: str, outage: str | None) -> Exception:
    return bad_source(
        f"{repo} is not a local path, {revision!r} of it is not cached, and the Hub cannot be asked: {outage}."
    )
