"""The detached actor of one domain on one node: a thin shell around elections and staging.

It runs no user code, never imports torch, and keeps nothing that it cannot rebuild from the store.
Every call may be repeated.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import time
from typing import Any

import ray

from raywei.cluster.election import Candidate, Election
from raywei.cluster.plasma import Copy
from raywei.cluster.stager import Stager
from raywei.cluster.status import describe_domain
from raywei.store import files
from raywei.store.paths import StorePaths
from raywei.store.presence import Presence, present
from raywei.store.production import sweep_abandoned

log = logging.getLogger("raywei")

_SWEEP_SECONDS = 1.0


class Coordinator:
    def __init__(self, root: str, idle_seconds: float) -> None:
        context = ray.get_runtime_context()
        node = context.get_node_id()
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        resources = next(entry["Resources"] for entry in nodes if entry["NodeID"] == node)
        self._paths, self._idle_seconds = StorePaths(root), idle_seconds
        self._elections: dict[str, Election] = {}
        self._last_asked = time.monotonic()
        with contextlib.suppress(OSError):  # only `status` reads it, and the disk may be full
            facts = {"node": node, "name": context.get_actor_name()}
            self._presence = Presence(self._paths.coordinators, node, facts, inheritable=False)
        self._stager = Stager(self._paths, node, int(resources.get("object_store_memory", 0)))
        self._stager.adopt()
        self._housekeeping = asyncio.create_task(self._keep_house())

    async def elect(self, election: str, ticket: str, patience: float) -> str:
        """The ticket of the one candidate that may produce. Candidates keep asking while they wait."""
        self._last_asked = now = time.monotonic()
        producing = {name.partition(".")[2] for name in files.list_folder(self._paths.staging)}
        alive = {t.name: Candidate(t.beat, t.name in producing) for t in present(self._paths.tickets, election)}
        return self._elections.setdefault(election, Election()).ask(ticket, alive, patience, now)

    async def stage(self, key: str, fingerprint: str, share: float, wait: float) -> Copy | str | None:
        """See `Stager.stage`. The caller holds the artifact's shared lock."""
        self._last_asked = time.monotonic()
        return await self._stager.stage(key, fingerprint, share, wait)

    async def discard(self, copy_name: str) -> None:
        """Drop a copy whose bytes a rank found wrong."""
        self._stager.drop(os.path.basename(copy_name))

    async def status(self) -> dict[str, Any]:
        return await asyncio.to_thread(describe_domain, self._paths.root)

    async def _keep_house(self) -> None:
        while os.path.exists(self._paths.descriptor) and not self._is_idle():
            await asyncio.sleep(_SWEEP_SECONDS)
            try:
                self._stager.sweep(self._idle_seconds)
                await asyncio.to_thread(sweep_abandoned, self._paths)
                open_elections = {ticket.name.partition(".")[0] for ticket in present(self._paths.tickets)}
                self._elections = {name: e for name, e in self._elections.items() if name in open_elections}
            except OSError as fault:
                log.warning("Cannot sweep %s, and will try again: %s", self._paths.root, fault)
        # An actor would keep the autoscaler from removing this node. The next caller makes a new one.
        ray.kill(ray.get_runtime_context().current_actor)

    def _is_idle(self) -> bool:
        unused = self._stager.is_empty and not self._elections
        return unused and time.monotonic() - self._last_asked >= self._idle_seconds
