"""A store that uses this process's Ray connection when there is one: to elect, to import, and to carry by plasma."""

from __future__ import annotations

import contextlib
import logging
from typing import Any, Self

from raywei.carriers.attach import attach
from raywei.cluster import ray_private
from raywei.cluster.coordinator_client import CoordinatorClient, CoordinatorError
from raywei.cluster.kv import KVError, ray_kv
from raywei.consensus.election import Election, await_others, obtain
from raywei.consensus.environment import drive
from raywei.consensus.session import Session
from raywei.contracts.config import RuntimeMode, StorageClass, ValidationLevel
from raywei.contracts.failures import FailureCode, ResolutionStage, error_for, fail
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.reports import StoreResult
from raywei.coordinator.scrubber import start_scrubbing
from raywei.memory.mapping import Backing
from raywei.settings import Settings
from raywei.store.artifact import Artifact
from raywei.store.domain import Domain
from raywei.store.filesystem import FilesystemStore, timeout_of
from raywei.store.liveness import live_records
from raywei.store.production import Production
from raywei.store.refusals import Refusals
from raywei.transfer.jobs import PeerLookup, ProduceJob

log = logging.getLogger("raywei")


class _ClusterRefusals(Refusals):
    """Also on the board, for the waiters on other nodes."""

    def _put(self, name: str, refusal: dict[str, Any]) -> None:
        super()._put(name, refusal)
        with contextlib.suppress(KVError):
            ray_kv.put(f"fact/{name}", refusal)

    def _get(self, name: str) -> list[Any]:
        with contextlib.suppress(KVError):
            return [*super()._get(name), *ray_kv.read([f"fact/{name}"])]
        return super()._get(name)


class ClusterStore(FilesystemStore):
    """With no Ray, or no answer from it, this is a FilesystemStore, and just as safe."""

    def __init__(self, domain: Domain, settings: Settings) -> None:
        super().__init__(domain)
        self._carrier, self.settings = settings.carrier, settings
        self._plasma_required = settings.carrier == "plasma" and settings.mode is RuntimeMode.REQUIRED
        self._last_client: CoordinatorClient | None = None

    def start_scrub(self) -> Self:
        """If the root's policy has one. The coordinator runs it, or with no Ray this process."""
        if self.domain.maintenance.scrub_bytes_per_second and not live_records(self.domain.paths.coordinators):
            if self.has_peers:
                self.start_coordinator()
            else:
                start_scrubbing(self.domain, self.settings, in_coordinator=False)
        return self

    @property
    def has_peers(self) -> bool:
        return ray_private.connected_node() is not None

    @property
    def refusals(self) -> Refusals:
        return _ClusterRefusals(self.domain) if self.has_peers else Refusals(self.domain)

    def fetch(
        self, identity: WeightArtifactIdentity, *, validation: ValidationLevel, deadline: float, wait: bool
    ) -> StoreResult:
        """Lease an artifact that this domain lacks, from a peer. `wait` also waits for a production under way."""
        timeout = timeout_of(deadline)

        def bring() -> bool:
            self.import_key(identity.key, timeout, wait=wait)
            return False

        return self.supply(identity, validation, timeout, bring)

    def import_key(self, key: str, timeout: float, *, wait: bool) -> None:
        """Make sure that this domain has `key`, or raise why no peer gave it."""
        search = PeerLookup(self.domain, ray_private.connected_node(), key, timeout, self.settings.idle_seconds)
        try:
            if wait and self.has_peers:
                with self.session({"key": key}, timeout) as session:
                    found = drive(await_others(Election(session, [key], timeout), search))
            else:
                found = drive(search.find())
        except KVError as fault:
            message = f"Cannot ask other nodes for {key[:12]}: {fault}."
            raise fail(ResolutionStage.REMOTE, FailureCode.REMOTE_UNAVAILABLE, message, retryable=True) from fault
        if not found:
            raise error_for(search.failure)

    def session(self, facts: dict[str, str], timeout: float) -> Session:
        return Session(ray_kv, self.domain, facts, timeout, self.settings.idle_seconds)

    def start_coordinator(self) -> None:
        """Without waiting. It then advertises this domain, and is ready to tell others if this process dies."""
        if client := self._client():
            client.submit("is_present", "nobody")

    def await_coordinator(self) -> None:
        """For a process that is about to end, which would take its start with it."""
        if client := self._client():
            with contextlib.suppress(CoordinatorError):
                client.call("is_present", "nobody", timeout=self.settings.timeout_seconds)

    def _client(self) -> CoordinatorClient | None:
        node = ray_private.connected_node()
        if node is None:
            return None
        if self._last_client is None or self._last_client.node != node:
            domain = self.domain
            self._last_client = CoordinatorClient(
                node, domain.paths.root, domain.instance_id, self.settings.idle_seconds
            )
        return self._last_client

    def _produce(self, production: Production) -> bool:
        if self.has_peers:
            self.start_coordinator()
            with self.session({"key": production.wanted, "work": "producing"}, production.timeout) as session:
                making = ProduceJob(session, self.domain, production, self.settings.idle_seconds)
                try:
                    drive(obtain(Election(session, production.keys, production.timeout), making))
                    return making.built
                except KVError as fault:
                    if making.ran:  # it may have been passed over, so its work cannot be published
                        message = f"Cannot finish the election for {production.wanted[:12]}: {fault}."
                        code = FailureCode.DOMAIN_UNAVAILABLE
                        raise fail(ResolutionStage.PRODUCTION, code, message, retryable=True) from fault
                    log.info("Electing a producer by file lock, because %s.", fault)
                finally:
                    production.discard()
        return super()._produce(production)

    def _attach(self, artifact: Artifact, level: ValidationLevel, timeout: float, reason: str | None = None) -> Backing:
        client, unwanted = None, True
        if self._carrier == "file":
            reason = "the file carrier was asked for"
        elif level is ValidationLevel.FS_VERITY:
            reason, unwanted = "fs_verity protects only the files", self._carrier == "auto"
        elif self._carrier == "auto" and self.domain.descriptor.storage_class is StorageClass.TMPFS:
            reason = "the store is already in memory"
        elif (client := self._client()) is None:
            reason, unwanted = "this process is not connected to Ray", self._carrier == "auto"
        else:
            try:
                checksums = level is ValidationLevel.FULL_CHECKSUM
                return attach(client, self.domain, artifact, self.settings.plasma_share, checksums, timeout)
            except Exception as fault:  # whatever went wrong in Ray, the files are still the truth
                reason, unwanted = str(fault) or repr(fault), False
        backing = super()._attach(artifact, level, timeout, reason)
        if self._plasma_required:
            message = f"Plasma cannot carry {artifact.key[:12]}: {reason}."
            raise fail(ResolutionStage.CAPACITY, FailureCode.INSUFFICIENT_CAPACITY, message, retryable=True)
        if not unwanted:
            log.warning("raywei maps %s from its files and not from plasma: %s.", artifact.key[:12], reason)
        return backing
