"""The detached actor of one domain on one node.

It conducts the domain's elections, accounts for its leases, keeps artifacts in plasma, persists them and
sends them to peers. It runs no user code and never imports torch. All that it knows can be rebuilt from the store and
from Ray's key-value store, and every call may be repeated, so its death ends no term and no lease.
"""

import asyncio
import contextlib
import logging
import math
import os
import time
from collections.abc import Iterator
from pickle import PickleBuffer
from typing import Any

import ray

from raywei import metrics
from raywei.carriers.budget import Staging
from raywei.carriers.plasma import PlasmaCopy
from raywei.carriers.plasma_cache import PlasmaCache
from raywei.cluster import autoscaler
from raywei.cluster.coordinator_client import DESCRIBED, silence_key
from raywei.cluster.kv import ray_kv
from raywei.cluster.nodes import alive_among
from raywei.consensus.election_service import Candidate, ElectionService, Term
from raywei.consensus.environment import ProcessId
from raywei.consensus.failure_detector import FailureDetector
from raywei.consensus.kv_stores import SWEEP_SECONDS, sweep
from raywei.contracts.failures import HostWeightError, unavailable
from raywei.coordinator import keeper
from raywei.coordinator.elections import CoordinatorEnvironment, open_elections
from raywei.coordinator.ledger import LeaseLedger
from raywei.coordinator.persister import Persister
from raywei.coordinator.scrubber import start_scrubbing
from raywei.settings import DefaultSeconds, Settings
from raywei.store import capacity, eviction, files, leftovers, locks, unpersisted
from raywei.store.domain import Domain, read_domain
from raywei.store.liveness import LivenessFile
from raywei.store.paths import StorePaths
from raywei.store.pieces import Seal
from raywei.transfer import directory
from raywei.transfer.old_versions import sync_names
from raywei.transfer.sender import Description, Sender

log = logging.getLogger("raywei")

_MAINTENANCE_SECONDS = 1.0
_POLICY_SECONDS = 5.0
_NAMES_SECONDS = 60.0


class Coordinator:
    """`CoordinatorClient` creates it, for the domain `instance_id` at `root`."""

    def __init__(self, root: str, instance_id: str, idle_seconds: float) -> None:
        context = ray.get_runtime_context()
        self._node, self._name, self._instance_id = context.get_node_id(), str(context.get_actor_name()), instance_id
        self._paths, self._idle_seconds = StorePaths(root), idle_seconds
        self._settings = Settings().model_copy(update={"idle_seconds": idle_seconds})  # for other nodes' coordinators
        self._is_autoscaled: bool | None = None  # until the GCS has answered
        self._last_asked = self._last_swept = time.monotonic()
        self._policy_due = self._names_due = 0.0
        self._advertised: dict[str, bool] | None = None
        self._liveness_file: LivenessFile | None = None
        domain = self._open_domain()
        self._paths = domain.paths if domain else self._paths
        self._elections = ElectionService(CoordinatorEnvironment(FailureDetector(domain, idle_seconds)))
        self._ledger = LeaseLedger(self._paths)
        store_bytes = int(alive_among([self._node])[self._node].resources.get("object_store_memory", 0))
        numa_node = domain.node if domain else None
        self._plasma = PlasmaCache(self._paths, numa_node, self._node, store_bytes, self._ledger.plasma_copies)
        self._plasma.adopt()
        self._persister = Persister(self._paths, self._node, self._plasma, self._open_domain, idle_seconds)
        self._sender = Sender(self._paths, self._node, self._plasma.copy_of, self._persister.bytes_done)
        self._create_liveness_file()
        self._maintenance = asyncio.create_task(self._maintain())

    async def ping(self) -> None:
        pass

    async def status(self) -> dict[str, Any]:
        """For `raywei status`. It does not keep an idle coordinator alive."""
        return {"leases": self._ledger.leases(), "elections": await open_elections(self._elections, self._paths)}

    # Elections. `ElectionService` describes each call.

    async def acquire(self, candidate: Candidate, after: int | None) -> Term:
        self._last_asked = time.monotonic()
        return await self._elections.acquire(candidate, after)

    async def commit(self, term: Term) -> Term:
        return await self._elections.commit(term)

    async def release(self, term: Term, failure: dict[str, Any] | None) -> Term:
        return await self._elections.release(term, failure)

    async def depose(self, term: Term, waiter: ProcessId) -> Term:
        return await self._elections.depose(term, waiter)

    async def wait(self, term: Term, waiter: ProcessId, is_candidate: bool) -> Term:
        return await self._elections.wait(term, waiter, is_candidate)

    async def is_alive(self, session_id: str) -> bool:
        """For the failure detectors of other domains."""
        return locks.is_locked(f"{self._paths.sessions}/{os.path.basename(session_id)}", exclusively=True)

    # Plasma. `PlasmaCache` describes each call.

    async def load_into_plasma(self, key: str, fingerprint: str, share: float, wait: float) -> PlasmaCopy | Staging:
        self._last_asked = time.monotonic()
        return await self._plasma.load_into_plasma(key, fingerprint, share, wait)

    async def discard(self, name: str, copy_id: str) -> None:
        self._plasma.discard(name, copy_id)

    async def reserve(self, name: str, session_id: str, size: int, share: float) -> None:
        self._last_asked = time.monotonic()
        with files.disk_errors(self._paths.root):
            await self._plasma.reserve(name, os.path.basename(session_id), size, share)

    async def unreserve(self, name: str) -> None:
        self._plasma.unreserve(name)

    async def persist(self, key: str, reservation: str) -> bool:
        """Take over a draft that its writer has sealed in plasma, and say whether that worked."""
        self._plasma.unreserve(reservation)
        with files.disk_errors(self._paths.root):
            return self._persister.take(os.path.basename(key))

    # Transfers to peers. `Sender` describes each call.

    async def describe(self, key: str, production: str, known_files: int, writer: str) -> Description:
        self._last_asked, key = time.monotonic(), os.path.basename(key)
        try:
            return await self._sender.describe(key, production, known_files, writer)
        except HostWeightError:
            if key not in directory.servable_keys(self._paths):
                await asyncio.to_thread(directory.withdraw, self._instance_id, self._node, [key])
                self._advertised = {**(self._advertised or {}), key: False}
            raise

    async def join(self, key: str, production: str, piece_count: int, receiver: ProcessId) -> list[ProcessId]:
        return self._sender.join(key, production, piece_count, receiver)

    async def count(self, key: str, production: str) -> int:
        return await self._sender.count(os.path.basename(key), production)

    async def piece(self, key: str, production: str, name: str, index: int) -> tuple[str, PickleBuffer] | None:
        self._last_asked = time.monotonic()
        return await self._sender.piece(os.path.basename(key), production, name, index)

    async def checksums(self, key: str, production: str) -> tuple[Seal | None, object]:
        return await self._sender.checksums(os.path.basename(key), production)

    async def suspect(self, key: str) -> None:
        """A peer received bad bytes. They came from the copy in plasma, the files or the network."""
        self._plasma.drop_copies_of(key := os.path.basename(key))
        self._persister.suspect(key)
        if not unpersisted.exists(self._paths, key):
            self._sender.recheck(key)

    async def sync_names(self) -> None:
        """A published name has moved, and this domain has a part of its version."""
        if domain := self._open_domain():
            await asyncio.to_thread(sync_names, domain)

    async def sent(self) -> dict[str, int]:
        """The bytes of each artifact that peers have asked this coordinator for."""
        return dict(self._sender.sent)

    async def _maintain(self) -> None:
        """Runs until the actor is idle or its root is gone. Any other error is logged, and tried again."""
        started, is_done = -math.inf, False
        while not is_done:
            was_silent, started = time.monotonic() - started > 2 * _POLICY_SECONDS, time.monotonic()
            with self._logging_errors():
                is_done = (domain := self._open_domain()) is None
                await self._maintain_once(domain, was_silent)
            with self._logging_errors():
                if self._is_autoscaled is None:
                    await asyncio.to_thread(self._announce_start)
            # A store with thousands of artifacts and leases must not cost its node a core.
            await asyncio.sleep(min(_POLICY_SECONDS, max(_MAINTENANCE_SECONDS, 20 * (time.monotonic() - started))))
            with self._logging_errors():
                is_done = is_done or await self._may_end()
        # An actor would keep the autoscaler from removing this node. The next caller makes a new one.
        ray.kill(ray.get_runtime_context().current_actor)

    async def _maintain_once(self, domain: Domain | None, was_silent: bool) -> None:
        if domain:
            self._persister.take_all()
        if was_silent:  # it is new, or was stopped
            await asyncio.to_thread(ray_kv.delete, silence_key(self._name))
        if domain:
            self._plasma.sweep(self._idle_seconds)
        self._sender.sweep()
        await asyncio.to_thread(self._advertise_and_sweep, domain)
        if domain and time.monotonic() >= self._policy_due:
            self._policy_due = time.monotonic() + _POLICY_SECONDS
            await asyncio.to_thread(self._enforce_policy, domain, self._plasma.size)
        if time.monotonic() >= self._names_due:
            self._names_due = time.monotonic() + _NAMES_SECONDS
            await self.sync_names()

    @contextlib.contextmanager
    def _logging_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as fault:
            log.warning("Cannot maintain %s, and will try again: %s", self._paths.root, fault)

    def _create_liveness_file(self) -> None:
        if self._liveness_file is None:
            with contextlib.suppress(OSError):  # the disk may be full for now
                facts = {"node": self._node, "name": self._name}
                self._liveness_file = LivenessFile(self._paths.coordinators, self._node, facts, inheritable=False)

    def _open_domain(self) -> Domain | None:
        """None if the root is gone, or is another one now. It only reads, so as not to undo a removal."""
        try:
            domain = read_domain(self._paths.root, trusted_only=False)
        except HostWeightError as error:
            if isinstance(error.__cause__, FileNotFoundError | NotADirectoryError):
                return None
            raise
        if not domain.instance_id:
            raise unavailable(f"Cannot stat {self._paths.root}.")
        return domain if domain.instance_id == self._instance_id else None

    def _advertise_and_sweep(self, domain: Domain | None) -> None:
        # Denied keys too: a publisher advertises its own, which may be denied before it is ever seen here.
        stored = [*unpersisted.keys(self._paths), *files.list_folder(self._paths.artifacts)] if domain else []
        servable = directory.servable_keys(self._paths)  # listed last, so that no new key looks denied
        now = {key: key in servable for key in stored}
        servable &= now.keys()
        if now != self._advertised:
            changed = {key for key, _ in now.items() ^ (self._advertised or {}).items()}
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
        paths, leases = self._paths, self._ledger.leases()
        eviction.record_leases(paths, {str(lease.get("key")) for lease in leases})
        capacity.keep_within_limits(domain)
        start_scrubbing(domain, self._settings, in_coordinator=True)
        if leases and domain.maintenance.scrub_bytes_per_second:
            self._last_asked = time.monotonic()  # ranks on the file carrier never ask, and still want the scrub
        sizes = {"file_bytes": files.tree_size(paths.artifacts), "plasma_bytes": plasma_bytes}
        stored = len(directory.stored_keys(paths))
        metrics.show_domain(domain.descriptor.domain_id, **sizes, artifacts=stored, leases=len(leases))

    def _announce_start(self) -> None:
        keeper.mark(self._instance_id, self._node)
        ray_kv.delete(DESCRIBED + self._node)
        self._is_autoscaled = autoscaler.is_autoscaled(self._node)
        if self._is_autoscaled and isinstance(self._idle_seconds, DefaultSeconds):
            self._idle_seconds = autoscaler.IDLE_SECONDS

    async def _may_end(self) -> bool:
        """Whether this actor is idle and its node may go. A node that is never removed keeps its `keeper` mark."""
        if not (self._is_autoscaled and self._is_idle()):
            return self._is_autoscaled is not None and self._is_idle()
        self._is_autoscaled = None  # so that it is marked again if it stays, whatever fails below
        await asyncio.to_thread(keeper.unmark, self._instance_id, self._node)
        await asyncio.to_thread(ray_kv.delete, DESCRIBED + self._node)
        await self.sync_names()
        if await asyncio.to_thread(keeper.must_stay, self._paths, self._node):
            self._last_asked = time.monotonic()
        return self._is_idle()  # a call may have come meanwhile

    def _is_idle(self) -> bool:
        unused = self._plasma.is_empty and not files.list_folder(self._paths.sessions)
        return unused and time.monotonic() - self._last_asked >= self._idle_seconds
