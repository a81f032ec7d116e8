"""The detached actor of one domain on one node: it stages, sends, advertises, and tells who is alive.

It runs no user code, never imports torch, and keeps nothing that it cannot rebuild from the store.
Every call may be repeated.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import os
import time
from typing import Any

import ray

from raywei import metrics
from raywei.carriers.plasma import PlasmaObject
from raywei.carriers.plasma_cache import PlasmaCache
from raywei.cluster.coordinator_client import silence_key
from raywei.cluster.kv import ray_kv
from raywei.cluster.nodes import alive_nodes
from raywei.consensus.kv_stores import SWEEP_SECONDS, sweep
from raywei.contracts.failures import HostWeightError
from raywei.coordinator.scrubber import start_scrubbing
from raywei.settings import Settings
from raywei.store import capacity, eviction, files, leftovers, locks
from raywei.store.domain import Domain, read_domain
from raywei.store.liveness import LivenessFile, live_records
from raywei.store.paths import StorePaths
from raywei.transfer import directory
from raywei.transfer.sender import ArtifactDescription, Sender

log = logging.getLogger("raywei")

_HOUSEKEEPING_SECONDS = 1.0
_MAINTENANCE_SECONDS = 5.0


class Coordinator:
    def __init__(self, root: str, instance_id: str, idle_seconds: float) -> None:
        context = ray.get_runtime_context()
        self._node, self._instance_id = context.get_node_id(), instance_id
        self._paths, self._idle_seconds = StorePaths(root), idle_seconds
        self._last_asked = self._last_swept = time.monotonic()
        self._maintenance_due = 0.0
        self._advertised: dict[str, bool] | None = None
        self._rechecks: dict[str, asyncio.Task[None]] = {}
        self._facts = {"node": self._node, "name": context.get_actor_name()}
        self._liveness_file: LivenessFile | None = None
        self._create_liveness_file()
        store_bytes = int(alive_nodes()[self._node].resources.get("object_store_memory", 0))
        domain = self._open_domain()
        self._paths = domain.paths if domain else self._paths
        self._plasma_cache = PlasmaCache(self._paths, self._node, store_bytes, domain.node if domain else None)
        self._plasma_cache.adopt()
        self._sender = Sender(self._paths)
        self._housekeeping = asyncio.create_task(self._run_maintenance())

    async def is_present(self, session_id: str) -> bool:
        return locks.is_locked(f"{self._paths.sessions}/{os.path.basename(session_id)}", exclusively=True)

    async def load_into_plasma(
        self, key: str, fingerprint: str, share: float, wait: float
    ) -> PlasmaObject | str | None:
        """See `Stager.stage`. The caller holds the artifact's shared lock."""
        self._last_asked = time.monotonic()
        return await self._plasma_cache.load_into_plasma(key, fingerprint, share, wait)

    async def loading_seconds(self, copy_name: str) -> float:
        return self._plasma_cache.loading_seconds(copy_name)

    async def discard(self, copy_name: str, ref: list[str]) -> None:
        """Drop a copy whose bytes a rank found wrong."""
        self._plasma_cache.discard(copy_name, ref)

    async def describe(self, key: str) -> ArtifactDescription | str:
        self._last_asked = time.monotonic()
        described = await asyncio.to_thread(self._sender.describe, os.path.basename(key))
        if isinstance(described, str) and key not in directory.servable_keys(self._paths):
            await asyncio.to_thread(directory.withdraw, self._instance_id, self._node, [key])
            self._advertised = {**(self._advertised or {}), key: False}
        return described

    async def piece(self, key: str, fingerprint: str, name: str, offset: int, length: int) -> list[Any] | str:
        self._last_asked, key = time.monotonic(), os.path.basename(key)
        staged = self._plasma_cache.view(key, fingerprint)
        self._sender.sent[key] += length
        metrics.count_transfer("sent", "peer", length)
        return await asyncio.to_thread(self._sender.piece, key, fingerprint, name, offset, length, staged)

    async def suspect(self, key: str) -> None:
        """A peer received bad bytes. They came from the copy in plasma, the files or the network."""
        self._plasma_cache.drop_copies_of(key := os.path.basename(key))
        if key not in self._rechecks or self._rechecks[key].done():
            self._rechecks[key] = asyncio.create_task(asyncio.to_thread(self._sender.recheck, key))

    async def sent(self) -> dict[str, int]:
        """The bytes of each artifact that peers have asked this coordinator for."""
        return dict(self._sender.sent)

    async def _run_maintenance(self) -> None:
        started = -math.inf
        while True:
            was_silent = time.monotonic() - started > 2 * _MAINTENANCE_SECONDS
            domain, started = self._open_domain(), time.monotonic()
            try:
                if was_silent:  # it is new, or was stopped
                    await asyncio.to_thread(ray_kv.delete, silence_key(str(self._facts["name"])))
                if domain:
                    self._plasma_cache.sweep(self._idle_seconds)
                await asyncio.to_thread(self._tidy, domain)
                if domain and started >= self._maintenance_due:
                    self._maintenance_due = started + _MAINTENANCE_SECONDS
                    await asyncio.to_thread(self._enforce_policy, domain, self._plasma_cache.size)
            except Exception as fault:
                log.warning("Cannot tidy %s, and will try again: %s", self._paths.root, fault)
            # A store with thousands of artifacts and leases must not cost its node a core.
            await asyncio.sleep(
                min(_MAINTENANCE_SECONDS, max(_HOUSEKEEPING_SECONDS, 20 * (time.monotonic() - started)))
            )
            if self._is_idle() or domain is None:
                break
        # An actor would keep the autoscaler from removing this node. The next caller makes a new one.
        ray.kill(ray.get_runtime_context().current_actor)

    def _create_liveness_file(self) -> None:
        if self._liveness_file is None:
            with contextlib.suppress(OSError):  # the disk may be full for now
                self._liveness_file = LivenessFile(self._paths.coordinators, self._node, self._facts, inheritable=False)

    def _open_domain(self) -> Domain | None:
        """None once the root is gone, or is another one. It only reads, so as not to undo a removal."""
        try:
            domain = read_domain(self._paths.root, trusted_only=False)
        except HostWeightError:
            return None
        return domain if domain.instance_id == self._instance_id else None

    def _tidy(self, domain: Domain | None) -> None:
        # Denied keys too: a publisher advertises its own, which may be denied before it is ever seen here.
        stored = files.list_folder(self._paths.artifacts) if domain else []
        servable = directory.servable_keys(self._paths)  # listed last, so that no new key looks denied
        now = {key: key in servable for key in stored}
        servable &= now.keys()
        if now != self._advertised:
            before = self._advertised or {}
            changed = {key for key, _ in now.items() ^ before.items()}
            directory.withdraw(self._instance_id, self._node, changed - servable)
            if domain:
                directory.advertise(domain, self._node, changed & servable)
            self._advertised = now
        if domain:
            self._create_liveness_file()
            eviction.sweep_abandoned(domain)
            leftovers.remove_partials(self._paths)
        if time.monotonic() - self._last_swept >= SWEEP_SECONDS:
            self._last_swept = time.monotonic()
            if sweep(ray_kv):
                directory.forget_dead_nodes()

    def _enforce_policy(self, domain: Domain, plasma_bytes: int) -> None:
        paths = self._paths
        leased = [str(lease.facts.get("key")) for lease in live_records(paths.leases)]
        eviction.record_leases(paths, set(leased))
        capacity.keep_within_limits(domain)
        start_scrubbing(domain, Settings(idle_seconds=self._idle_seconds), in_coordinator=True)
        if leased and domain.maintenance.scrub_bytes_per_second:
            self._last_asked = time.monotonic()  # ranks on the file carrier never ask, and still want the scrub
        sizes = {"file_bytes": files.tree_size(paths.artifacts), "plasma_bytes": plasma_bytes}
        stored = len(directory.stored_keys(paths))
        metrics.show_domain(domain.descriptor.domain_id, **sizes, artifacts=stored, leases=len(leased))

    def _is_idle(self) -> bool:
        unused = self._plasma_cache.is_empty and not files.list_folder(self._paths.sessions)
        return unused and time.monotonic() - self._last_asked >= self._idle_seconds
