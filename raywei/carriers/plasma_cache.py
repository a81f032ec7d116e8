"""The coordinator's cache of artifacts in plasma, kept within a byte budget."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from raywei import metrics
from raywei.carriers import budget, plasma
from raywei.carriers.budget import CacheEntry
from raywei.carriers.plasma import PlasmaError, PlasmaObject
from raywei.cluster.kv import PROTOCOL
from raywei.common.progress import readable_size
from raywei.contracts.failures import HostWeightError
from raywei.store import files, numa_domains, validation
from raywei.store.liveness import live_records
from raywei.store.paths import StorePaths

# A put into a full store stalls and then writes to disk, which is not worth repeating for each rank.
_RETRY_SECONDS = 30.0
_STARTUP_SECONDS = 60.0


class _Cached(NamedTuple):
    copy: PlasmaObject
    buffer: Any
    ref: object = None  # an adopted copy has none


class _PendingPut(NamedTuple):
    size: int
    task: asyncio.Task[None]
    started: float


class PlasmaCache:
    """Ranks find an object through its sidecar in `raywei/plasma/`, whose modification time is its last use.

    Whoever finds a copy corrupt removes its sidecar, and so withdraws it without waiting for this process.
    """

    def __init__(
        self,
        paths: StorePaths,
        numa_node: int | None,
        node: str,
        store_bytes: int,
        leased_objects: Callable[[], set[str]],
    ) -> None:
        self._paths, self._numa_node, self._node, self._store_bytes = paths, numa_node, node, store_bytes
        self._leased_objects = leased_objects
        self._cached: dict[str, _Cached] = {}
        self._pending: dict[str, _PendingPut] = {}
        self._refused: dict[str, tuple[float, str]] = {}
        self._probed = False

    @property
    def is_empty(self) -> bool:
        return not (self._cached or self._pending)

    @property
    def size(self) -> int:
        return sum(cached.copy.size for cached in self._cached.values())

    def adopt(self) -> None:
        """Take over the objects of a dead coordinator that ranks still map, and forget the others."""
        for name in files.list_folder(self._paths.plasma):
            if name.startswith(f"v{PROTOCOL}.{self._node}."):
                sidecar = files.read_sidecar(self._sidecar(name))
                if sidecar and (held := plasma.hold(copy := PlasmaObject.from_sidecar(sidecar))) is not None:
                    self._cached[name] = _Cached(copy, held)
                else:
                    self.drop(name)

    async def load_into_plasma(self, key: str, fingerprint: str, share: float, wait: float) -> PlasmaObject | None:
        """Return the artifact's object, or None if it is not ready after `wait` seconds. Raises PlasmaError."""
        name = plasma.object_name(self._node, key, fingerprint)
        with files.disk_errors(self._paths.root):
            self._request(key, fingerprint, share)
        if name in self._pending:
            await asyncio.wait([self._pending[name].task], timeout=wait)
        if name not in self._cached:
            if reason := self._refusal(name):
                raise PlasmaError(reason)
            return None
        with contextlib.suppress(OSError):
            os.utime(self._sidecar(name))
        return self._cached[name].copy

    def loading_seconds(self, name: str) -> float:
        """Return for how long an object has been loading, or 0 if it is not."""
        return time.monotonic() - self._pending[name].started if name in self._pending else 0.0

    def drop(self, name: str) -> None:
        """Release an object. Ranks that map it keep its bytes until they are done."""
        with contextlib.suppress(OSError):
            os.unlink(self._sidecar(name))
        self._cached.pop(name, None)

    def discard(self, name: str, ref: list[str]) -> None:
        """Drop an object in which a rank found wrong bytes, unless it has been replaced since."""
        if name in self._cached and self._cached[name].copy.ref == ref:
            self.drop(name)

    def drop_copies_of(self, key: str) -> None:
        for name in [name for name in self._cached if plasma.key_of(name) == key]:
            self.drop(name)

    def view(self, key: str, fingerprint: str) -> list[memoryview] | None:
        """Return a view from the start of each of the artifact's files, or None if it is not in plasma."""
        cached = self._cached.get(plasma.object_name(self._node, key, fingerprint))
        return cached and [memoryview(cached.buffer).cast("B")[start:] for start in cached.copy.starts]

    def sweep(self, idle_seconds: float) -> None:
        """Drop unleased objects that are idle or whose files have changed or gone, and load the pinned artifacts."""
        self._forget_dead_nodes()
        entries = self._entries() if self._cached else []
        expired = budget.idle(entries, idle_seconds, time.time())
        for entry in entries:
            if entry.busy:
                with contextlib.suppress(OSError):
                    os.utime(self._sidecar(entry.name))
            elif entry.name in expired:
                self._evict(entry.name)
            elif not self._is_current(entry.name):
                self.drop(entry.name)
        for key in files.list_folder(self._paths.pins):
            share = files.read_sidecar(self._paths.pin(key))
            if share is not None and not os.path.exists(self._paths.denial(key)):
                with contextlib.suppress(HostWeightError, OSError):
                    self._request(key, self._scan(key).fingerprint, share)

    def _forget_dead_nodes(self) -> None:
        """Remove the sidecars of Ray nodes that are gone. A root outlives its nodes."""
        nodes = {self._node} | {coordinator.facts.get("node") for coordinator in live_records(self._paths.coordinators)}
        for name in files.list_folder(self._paths.plasma):
            if nodes.isdisjoint(name.split(".")) and time.time() - self._last_used(name) > _STARTUP_SECONDS:
                self.drop(name)

    def _evict(self, name: str) -> None:
        metrics.count_eviction("plasma", self._cached[name].copy.size)
        self.drop(name)

    def _request(self, key: str, fingerprint: str, share: float) -> None:
        name = plasma.object_name(self._node, key, fingerprint)
        if name in self._cached and files.read_sidecar(self._sidecar(name)) is None:
            self.drop(name)
        if name not in self._cached and name not in self._pending and not self._refusal(name):
            sharers = 1 if self._numa_node is None else numa_domains.count(self._paths.base)
            self._begin(name, key, fingerprint, int(share * self._store_bytes / sharers))

    def _begin(self, name: str, key: str, fingerprint: str, limit: int) -> None:
        sizes = self._scan(key).payloads
        size, entries = sum(sizes.values()), self._entries()
        victims = budget.make_room(entries, size, limit)
        if victims is None:
            leased = sum(entry.size for entry in entries if entry.busy)
            raise PlasmaError(
                f"it is {readable_size(size)}, and raywei's share of the {readable_size(self._store_bytes)} object "
                f"store is {readable_size(limit)}, with {readable_size(leased)} leased or pinned. Raise Ray's "
                "--object-store-memory or RAYWEI_PLASMA_SHARE"
            )
        for victim in victims:
            self._evict(victim)
        task = asyncio.create_task(self._put(name, key, fingerprint, list(sizes)))
        self._pending[name] = _PendingPut(size, task, time.monotonic())

    async def _put(self, name: str, key: str, fingerprint: str, file_names: list[str]) -> None:
        try:
            if not self._probed:  # find an unusable store with one byte, not with a whole model
                await asyncio.to_thread(plasma.probe)
                self._probed = True
            paths = [f"{self._paths.artifact(key)}/{file_name}" for file_name in file_names]
            cached = _Cached(*await asyncio.to_thread(plasma.put_files, paths, self._numa_node))
            if self._scan(key).fingerprint != fingerprint:
                raise PlasmaError("its files changed while they were being staged")
            files.write_sidecar(self._sidecar(name), cached.copy)
            if not plasma.is_listed(self._sidecar(name), cached.copy):  # no scrub would find it
                raise PlasmaError(f"its sidecar cannot be written in {self._paths.plasma}, whose disk may be full")
            self._cached[name] = cached
        except Exception as fault:
            self._refused[name] = time.monotonic(), str(fault) or repr(fault)
        finally:
            del self._pending[name]

    def _refusal(self, name: str) -> str | None:
        now = time.monotonic()
        self._refused = {name: entry for name, entry in self._refused.items() if now - entry[0] < _RETRY_SECONDS}
        return self._refused[name][1] if name in self._refused else None

    def _entries(self) -> list[CacheEntry]:
        leased = self._leased_objects()
        pins = files.list_folder(self._paths.pins)
        leased |= {name for name in self._cached if plasma.key_of(name) in pins and self._is_current(name)}
        cached = [
            CacheEntry(name, s.copy.size, self._last_used(name), name in leased) for name, s in self._cached.items()
        ]
        return cached + [CacheEntry(name, one.size, 0, busy=True) for name, one in self._pending.items()]

    def _is_current(self, name: str) -> bool:
        key = plasma.key_of(name)
        try:
            unchanged = name == plasma.object_name(self._node, key, self._scan(key).fingerprint)
        except (HostWeightError, OSError):
            return False
        return unchanged and not os.path.exists(self._paths.denial(key))

    def _scan(self, key: str) -> validation.Scan:
        return validation.scan(self._paths.artifact(key), trusted_only=False)  # trust is each rank's own policy

    def _last_used(self, name: str) -> float:
        try:
            return os.stat(self._sidecar(name)).st_mtime
        except OSError:
            return 0.0

    def _sidecar(self, name: str) -> str:
        return f"{self._paths.plasma}/{name}"
