"""Resolving a Hub revision to one commit and its files: by asking the Hub, or else from what this node has."""

from __future__ import annotations

import contextlib
import functools
import logging
import os

from raywei.contracts.failures import HostWeightError, bad_source
from raywei.sources import hub_api
from raywei.sources.download_cache import WEIGHT_ENDINGS
from raywei.sources.hub_api import Access, Listing
from raywei.sources.hub_sharing import SharedRequests
from raywei.sources.selection import has_whole_set
from raywei.store import files
from raywei.store.metadata_cache import MetadataCache

log = logging.getLogger("raywei")


class Revision:
    def __init__(self, repo: str, name: str, access: Access, metadata: MetadataCache) -> None:
        self._repo, self._name, self._access, self._metadata = repo, name, access, metadata
        self._topic, self._shared = ("hub-revision", repo, name), SharedRequests(repo, access, metadata)
        is_plain = not {"", ".."} & set(name.split("/"))
        self._ref = f"{cache_folder(repo, access)}/refs/{name}" if is_plain else None

    def resolve(self) -> tuple[str, Listing | None]:
        """Return the commit and its listing. A cached snapshot of plain copies has no digests, and so no listing."""
        cached = self._cached_commits()
        if offline := hub_api.offline_reason(self._access):
            if found := self._first_known(cached, needs_weights=True) or self._first_known(cached, needs_weights=False):
                return self._remembered(*found)
            raise bad_source(
                f"{self._repo} is not a local path, {self._name!r} of it is not cached, "
                f"and the Hub cannot be asked: {offline}."
            )
        try:
            commit = self._name
            if not hub_api.is_commit(commit):
                is_warm = self._first_known(cached, needs_weights=True) is not None
                ask = functools.partial(hub_api.resolve_commit, self._repo, commit, self._access.token, is_warm=is_warm)
                commit = self._shared.commit(commit, ask)
            cached = [commit]  # an earlier one is now known to be out of date
            listing = self._listing(commit)
        except HostWeightError as error:
            if (found := self._first_known(cached, needs_weights=True)) is None:
                raise
            log.warning(
                "raywei goes on with commit %s of %s, which it has cached: %s", found[0][:12], self._repo, error
            )
            return self._remembered(*found)
        self._write_ref(commit)
        return self._remembered(commit, listing)

    def last_known(self) -> str | None:
        """Return the commit that this node would load if the Hub did not answer."""
        found = self._first_known(self._cached_commits(), needs_weights=True)
        return found[0] if found else None

    def is_at(self, commit: str) -> bool:
        """Whether the Hub's client, when it is offline, would find this commit under the name."""
        return commit in (self._name, self._read_ref())

    def set(self, commit: str) -> None:
        """Take another node's word for what the name stands for."""
        self._write_ref(commit)
        self._remembered(commit, None)

    def _cached_commits(self) -> list[str]:
        """Return the commits in the Hub's cache and then in raywei's, since the former may have been deleted."""
        found = [self._name] if hub_api.is_commit(self._name) else [self._read_ref(), self._metadata.get(*self._topic)]
        return [commit for commit in found if commit and hub_api.is_commit(commit)]

    def _listing(self, commit: str) -> Listing:
        listing: Listing | None = self._metadata.get("hub-files", self._repo, commit)
        if listing is None:
            is_warm = self._first_known([commit], needs_weights=True) is not None
            ask = functools.partial(hub_api.list_files, self._repo, commit, self._access.token, is_warm=is_warm)
            listing = self._shared.listing(commit, ask)
            self._metadata.put("hub-files", self._repo, commit, value=listing)
        return listing

    def _first_known(self, commits: list[str], *, needs_weights: bool) -> tuple[str, Listing | None] | None:
        """Return the first commit whose files are known. A partial snapshot must not pass for a broken model."""
        for commit in commits:
            if (listing := self._metadata.get("hub-files", self._repo, commit)) is not None:
                return commit, listing
            snapshot = f"{cache_folder(self._repo, self._access)}/snapshots/{commit}"
            paths = [os.path.join(parent, name) for parent, _, names in os.walk(snapshot) for name in names]
            if has_whole_set(path for path in paths if path.endswith(WEIGHT_ENDINGS)) if needs_weights else paths:
                return commit, _listing_of_links(snapshot, paths)
        return None

    def _remembered(self, commit: str, listing: Listing | None) -> tuple[str, Listing | None]:
        """Remember the commit for the next outage. Only one whose files are known replaces the last."""
        if commit != self._name and commit != self._metadata.get(*self._topic):
            self._metadata.put(*self._topic, value=commit)
        return commit, listing

    def _read_ref(self) -> str | None:
        with contextlib.suppress(OSError, ValueError):
            return files.read_bounded(self._ref).decode().strip() if self._ref else None
        return None

    def _write_ref(self, commit: str) -> None:
        """Write the ref as the Hub's client does, so that other libraries find the branch when they are offline."""
        if self._ref and not self.is_at(commit):
            draft = f"{os.path.dirname(self._ref)}/.{files.new_id()}"
            with contextlib.suppress(OSError):
                os.makedirs(os.path.dirname(self._ref), exist_ok=True)
                try:
                    with open(draft, "w") as file:
                        file.write(commit)
                    os.replace(draft, self._ref)
                finally:
                    files.remove_file(draft)


def cache_folder(repo: str, access: Access) -> str:
    from huggingface_hub import constants

    return f"{os.path.expanduser(access.cache_dir or constants.HF_HUB_CACHE)}/models--{repo.replace('/', '--')}"


def _listing_of_links(snapshot: str, paths: list[str]) -> Listing | None:
    """Read digests from the names of the blobs that a snapshot links to. None if its files are copies."""
    listing = {}
    for path in paths:
        digest = hub_api.digest_of(os.path.basename(os.readlink(path))) if os.path.islink(path) else None
        if digest is None:
            return None
        listing[os.path.relpath(path, snapshot)] = digest, os.path.getsize(path) if os.path.exists(path) else 0
    return listing
