"""The coordinator's copies in plasma, kept within a byte budget."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from typing import Any, NamedTuple

from raywei import metrics
from raywei.carriers import budget, plasma
from raywei.carriers.budget import Resident
from raywei.carriers.plasma import Copy, PlasmaError
from raywei.cluster.kv import PROTOCOL
from raywei.common.progress import readable_size
from raywei.contracts.failures import HostWeightError
from raywei.store import files, numa_domains, validation
from raywei.store.liveness import present
from raywei.store.paths import StorePaths

# A put into a full store stalls and then writes to disk, which is not worth repeating for each rank.
_RETRY_SECONDS = 30.0
_STARTUP_SECONDS = 60.0


class Staged(NamedTuple):
    copy: Copy
    buffer: Any
    ref: object = None  # an adopted copy has none


class Staging(NamedTuple):
    size: int
    task: asyncio.Task[None]
    started: float


class Stager:
    """Each copy has a note under `raywei/plasma/`, by which ranks find it. A note's time is its last use.

    Whoever finds a copy corrupt removes its note, and so withdraws it without waiting for this process.
    """

    def __init__(self, paths: StorePaths, node: str, store_bytes: int, numa_node: int | None = None) -> None:
        self._paths, self._node, self._store_bytes, self._numa_node = paths, node, store_bytes, numa_node
        self._staged: dict[str, Staged] = {}
        self._staging: dict[str, Staging] = {}
        self._refused: dict[str, tuple[float, str]] = {}
        self._probed = False

    @property
    def is_empty(self) -> bool:
        return not (self._staged or self._staging)

    @property
    def size(self) -> int:
        return sum(staged.copy.size for staged in self._staged.values())

    def adopt(self) -> None:
        """Take over the copies of a dead predecessor that ranks still map, and forget the others."""
        for name in files.list_folder(self._paths.plasma):
            if name.startswith(f"v{PROTOCOL}.{self._node}."):
                note = files.read_note(self._note(name))
                if note and (held := plasma.hold(copy := Copy.from_note(note))) is not None:
                    self._staged[name] = Staged(copy, held)
                else:
                    self.drop(name)

    async def stage(self, key: str, fingerprint: str, share: float, wait: float) -> Copy | str | None:
        """The copy, or why there will be none, or None if it is not ready after `wait` seconds."""
        name = plasma.copy_name(self._node, key, fingerprint)
        try:
            self._request(key, fingerprint, share)
        except (PlasmaError, HostWeightError, OSError) as fault:
            return str(fault)
        if name in self._staging:
            await asyncio.wait([self._staging[name].task], timeout=wait)
        if name not in self._staged:
            return self._refusal(name)
        with contextlib.suppress(OSError):
            os.utime(self._note(name))
        return self._staged[name].copy

    def staging_seconds(self, name: str) -> float:
        """How long a copy has been under way, or 0."""
        return time.monotonic() - self._staging[name].started if name in self._staging else 0.0

    def drop(self, name: str) -> None:
        """Let a copy go. Ranks that map it keep its bytes until they are done."""
        with contextlib.suppress(OSError):
            os.unlink(self._note(name))
        self._staged.pop(name, None)

    def discard(self, name: str, ref: list[str]) -> None:
        """Unless it has been replaced since."""
        if name in self._staged and self._staged[name].copy.ref == ref:
            self.drop(name)

    def drop_copies_of(self, key: str) -> None:
        for name in [name for name in self._staged if plasma.key_of(name) == key]:
            self.drop(name)

    def view(self, key: str, fingerprint: str) -> list[memoryview] | None:
        """Each of an artifact's files from its start, if it is staged."""
        staged = self._staged.get(plasma.copy_name(self._node, key, fingerprint))
        return staged and [memoryview(staged.buffer).cast("B")[start:] for start in staged.copy.starts]

    def sweep(self, idle_seconds: float) -> None:
        """Drop the unleased copies that are idle, or whose files were removed, denied or changed. Stage the pinned."""
        self._forget_dead_nodes()
        residents = self._residents() if self._staged else []
        expired = budget.idle(residents, idle_seconds, time.time())
        for resident in residents:
            if resident.busy:
                with contextlib.suppress(OSError):
                    os.utime(self._note(resident.name))
            elif resident.name in expired:
                self._evict(resident.name)
            elif not self._is_current(resident.name):
                self.drop(resident.name)
        for key in files.list_folder(self._paths.pins):
            share = files.read_note(self._paths.pin(key))
            if share is not None and not os.path.exists(self._paths.denial(key)):
                with contextlib.suppress(PlasmaError, HostWeightError, OSError):
                    self._request(key, self._scan(key).fingerprint, share)

    def _forget_dead_nodes(self) -> None:
        """Their notes stay in a root that outlives them."""
        nodes = {self._node} | {coordinator.facts.get("node") for coordinator in present(self._paths.coordinators)}
        for name in files.list_folder(self._paths.plasma):
            if nodes.isdisjoint(name.split(".")) and time.time() - self._last_used(name) > _STARTUP_SECONDS:
                self.drop(name)

    def _evict(self, name: str) -> None:
        metrics.count_eviction("plasma", self._staged[name].copy.size)
        self.drop(name)

    def _request(self, key: str, fingerprint: str, share: float) -> None:
        name = plasma.copy_name(self._node, key, fingerprint)
        if name in self._staged and files.read_note(self._note(name)) is None:
            self.drop(name)
        if name not in self._staged and name not in self._staging and not self._refusal(name):
            sharers = 1 if self._numa_node is None else numa_domains.count(self._paths.base)
            self._begin(name, key, fingerprint, int(share * self._store_bytes / sharers))

    def _begin(self, name: str, key: str, fingerprint: str, limit: int) -> None:
        sizes = self._scan(key).payloads
        size, residents = sum(sizes.values()), self._residents()
        victims = budget.make_room(residents, size, limit)
        if victims is None:
            leased = sum(resident.size for resident in residents if resident.busy)
            raise PlasmaError(
                f"it is {readable_size(size)}, and raywei's share of the {readable_size(self._store_bytes)} object "
                f"store is {readable_size(limit)}, with {readable_size(leased)} leased or pinned. Raise Ray's "
                "--object-store-memory or RAYWEI_PLASMA_SHARE"
            )
        for victim in victims:
            self._evict(victim)
        task = asyncio.create_task(self._put(name, key, fingerprint, list(sizes)))
        self._staging[name] = Staging(size, task, time.monotonic())

    async def _put(self, name: str, key: str, fingerprint: str, file_names: list[str]) -> None:
        try:
            if not self._probed:  # find an unusable store with one byte, not with a whole model
                await asyncio.to_thread(plasma.probe)
                self._probed = True
            paths = [f"{self._paths.artifact(key)}/{file_name}" for file_name in file_names]
            staged = Staged(*await asyncio.to_thread(plasma.put_files, paths, self._numa_node))
            if self._scan(key).fingerprint != fingerprint:
                raise PlasmaError("its files changed while they were being staged")
            files.write_note(self._note(name), staged.copy)
            if not plasma.is_noted(self._note(name), staged.copy):  # no scrub would find it
                raise PlasmaError(f"its note cannot be written in {self._paths.plasma}, whose disk may be full")
            self._staged[name] = staged
        except Exception as fault:
            self._refused[name] = time.monotonic(), str(fault) or repr(fault)
        finally:
            del self._staging[name]

    def _refusal(self, name: str) -> str | None:
        now = time.monotonic()
        self._refused = {name: entry for name, entry in self._refused.items() if now - entry[0] < _RETRY_SECONDS}
        return self._refused[name][1] if name in self._refused else None

    def _residents(self) -> list[Resident]:
        leased = {lease.facts.get("copy") for lease in present(self._paths.leases)}
        pins = files.list_folder(self._paths.pins)
        leased |= {name for name in self._staged if plasma.key_of(name) in pins and self._is_current(name)}
        staged = [
            Resident(name, s.copy.size, self._last_used(name), name in leased) for name, s in self._staged.items()
        ]
        return staged + [Resident(name, one.size, 0, busy=True) for name, one in self._staging.items()]

    def _is_current(self, name: str) -> bool:
        key = plasma.key_of(name)
        try:
            unchanged = name == plasma.copy_name(self._node, key, self._scan(key).fingerprint)
        except (HostWeightError, OSError):
            return False
        return unchanged and not os.path.exists(self._paths.denial(key))

    def _scan(self, key: str) -> validation.Scan:
        return validation.scan(self._paths.artifact(key), trusted_only=False)  # trust is each rank's own policy

    def _last_used(self, name: str) -> float:
        try:
            return os.stat(self._note(name)).st_mtime
        except OSError:
            return 0.0

    def _note(self, name: str) -> str:
        return f"{self._paths.plasma}/{name}"
