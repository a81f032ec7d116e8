"""One request to the Hub for the whole cluster: a branch's commit, a commit's listing, and small files.

Only processes with the same endpoint and token share. Any failure here ends in the process asking the Hub itself.
"""

from __future__ import annotations

import base64
import contextlib
import math
import os
import time
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from raywei.cluster import calls, ray_private
from raywei.cluster.kv import KVError, RayKVStore
from raywei.cluster.turns import turn
from raywei.sources import hub_api
from raywei.sources.download_cache import WEIGHT_ENDINGS
from raywei.sources.hashing import hash_bytes
from raywei.sources.hub_api import Access
from raywei.store import files
from raywei.store.metadata_cache import MetadataCache, name_of

T = TypeVar("T")

# Shorter than a push takes, so a program that pushes and then loads gets its own commit.
BRANCH_SECONDS = 1.0

_WAIT_SECONDS = 3.0  # for the process that is asking
_GCS_SECONDS = 2.0
_MOST_BYTES, _MOST_INDEX_BYTES = 1 << 20, 16 << 20  # an index compresses to a twentieth

_used: dict[str, str] = {}  # by branch, the id of the answer that this process last had


class _OptionalKVStore(RayKVStore):
    """Gives up early, since a warm load must not wait for a head that is away."""

    def _ask(self, call: Callable[[], T]) -> T:
        return calls.ask(self, call, _GCS_SECONDS)


_kv = _OptionalKVStore()


class SharedRequests:
    def __init__(self, repo: str, access: Access, metadata: MetadataCache) -> None:
        self._repo, self._access, self._metadata = repo, access, metadata

    def commit(self, branch: str, ask: Callable[[], str]) -> str:
        """Trust the cluster's answer for a moment. A process that loads the branch again gets a later answer."""
        return self._once(("commit", branch), ask, BRANCH_SECONDS)

    def listing(self, commit: str, ask: Callable[[], hub_api.Listing]) -> hub_api.Listing:
        return self._once(("listing", commit), ask)

    def file(self, path: str, entry: tuple[str, int], cache: str, download: Callable[[], str]) -> str:
        """Put a file at `path` in the Hub's `cache` of the repo, as `download` does, and return its path."""
        (digest, size), downloaded = entry, list[str]()
        limit = _MOST_INDEX_BYTES if path.endswith(".index.json") else _MOST_BYTES
        if size > limit or path.endswith(WEIGHT_ENDINGS) or not self._is_shared():
            return download()

        def ask() -> str | None:
            downloaded.append(download())
            with contextlib.suppress(OSError, ValueError):
                if matches(data := files.read_bounded(downloaded[0], limit), digest):
                    return base64.b64encode(zlib.compress(data)).decode()
            return None

        if (packed := self._once(("file", digest), ask)) and not downloaded:
            with contextlib.suppress(OSError, ValueError, zlib.error):
                if matches(data := zlib.decompress(base64.b64decode(packed)), digest):
                    write_as_the_client_does(path, f"{cache}/blobs/{digest.partition(':')[2]}", data)
                    return path
        return downloaded[0] if downloaded else download()

    def _is_shared(self) -> bool:
        is_forced = self._access.force_download or hub_api.offline_reason(self._access)
        return self._metadata.reaches_cluster and not is_forced and ray_private.connected_node() is not None

    def _once(self, topic: tuple[str, str], ask: Callable[[], T], seconds: float = math.inf) -> T:
        if not self._is_shared():
            return ask()
        name = "hub." + name_of((*hub_api.identity(self._access.token), self._repo, *topic))
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(KVError):
                found = last = _read(name)
                is_recent = abs(time.time() - last["time"]) < seconds and last["id"] != _used.get(name)
                if last["value"] is None or not is_recent:
                    stack.enter_context(turn(_kv, f"{name}.{last['id']}", _WAIT_SECONDS))
                    found = _read(name)
                if found["value"] is not None and (is_recent or found["id"] != last["id"]):
                    if seconds < math.inf:
                        _used[name] = found["id"]
                    return found["value"]  # type: ignore[no-any-return]
            value, answer_id, asked_at = None, files.new_id(), time.time()  # a slow answer is old when it comes
            try:
                return (value := ask())
            finally:  # after a failure too, so that later callers meet in a new turn
                if seconds < math.inf:
                    _used[name] = answer_id
                with contextlib.suppress(KVError):
                    _kv.put(f"fact/{name}", {"id": answer_id, "time": asked_at, "value": value})


def _read(name: str) -> dict[str, Any]:
    return _kv.read([f"fact/{name}"])[0] or {"id": "", "time": 0.0, "value": None}


def matches(data: bytes, digest: str) -> bool:
    return hash_bytes(data, digest.partition(":")[0]) == digest


def write_as_the_client_does(path: str, blob: str, data: bytes) -> None:
    for folder in map(os.path.dirname, (blob, path)):
        os.makedirs(folder, exist_ok=True)
    if not os.path.exists(blob):
        files.write_atomic(blob, data, mode=0o644)
    os.symlink(os.path.relpath(blob, os.path.dirname(path)), path)
