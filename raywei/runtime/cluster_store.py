"""The store of a runtime. With a Ray connection, it elects across nodes, imports from peers and maps plasma."""

from __future__ import annotations

import contextlib
import logging
from typing import Self

from raywei.carriers.attach import attach
from raywei.cluster import ray_private
from raywei.cluster.coordinator_client import CoordinatorClient, CoordinatorError
from raywei.cluster.kv import KVError, ray_kv
from raywei.common.deadline import Deadline
from raywei.consensus.election import await_others
from raywei.consensus.environment import drive
from raywei.consensus.session import join_election
from raywei.contracts.config import RuntimeMode, StorageClass, ValidationLevel
from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, error_for, fail
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.protocols import BuildRequest, CoordinationScope, WeightProducer
from raywei.contracts.reports import StoreResult, StoreStatus
from raywei.coordinator.scrubber import start_scrubbing
from raywei.memory.mapping import Backing
from raywei.runtime.connection import joined
from raywei.settings import Settings
from raywei.store import files
from raywei.store.artifact import Artifact
from raywei.store.domain import Domain
from raywei.store.filesystem import FilesystemStore, timeout_of
from raywei.store.liveness import live_records
from raywei.store.production import Production, unsupported
from raywei.store.results import ABSENT, store_result
from raywei.transfer.jobs import PeerLookup, install_once
from raywei.transfer.numa_copy import copy_from_sibling

log = logging.getLogger("raywei")

_HEAD_START_SECONDS = 5.0


class ClusterStore(FilesystemStore):
    """With no Ray, or no answer from it, it elects by file lock and maps files, which is just as safe."""

    def __init__(self, domain: Domain, settings: Settings) -> None:
        super().__init__(domain)
        self._carrier, self.settings = settings.carrier, settings
        self._plasma_required = settings.carrier == "plasma" and settings.mode is RuntimeMode.REQUIRED
        self._last_client: CoordinatorClient | None = None
        self.yields_election = False  # another node has the source on its disk, and would need no second download

    def start_scrub(self) -> Self:
        """Start the scrub if the root's policy has one. The coordinator runs it, or with no Ray this process does."""
        if self.domain.maintenance.scrub_bytes_per_second and not live_records(self.domain.paths.coordinators):
            if self.has_peers:
                self.start_coordinator()
            else:
                start_scrubbing(self.domain, self.settings, in_coordinator=False)
        return self

    @property
    def has_peers(self) -> bool:
        return ray_private.connected_node() is not None

    def lookup(
        self, identity: WeightArtifactIdentity, *, validation: ValidationLevel, deadline: float | None = None
    ) -> StoreResult:
        """Lease an artifact that this node has. A NUMA domain copies it from another domain of its root if need be."""
        timeout = timeout_of(deadline)
        with joined(self.settings):
            found = self.find(identity, validation, timeout, StoreStatus.HIT)
            try:
                with files.disk_errors(self.domain.paths.root):
                    if found.status in ABSENT and copy_from_sibling(self.domain, identity.key, timeout):
                        return self.find(identity, validation, timeout, StoreStatus.JOINED)
            except HostWeightError as error:
                return store_result(error.failure)
        return found

    def get_or_build(
        self, request: BuildRequest, producer: WeightProducer, *, validation: ValidationLevel, deadline: float
    ) -> StoreResult:
        """Lease an artifact. If no node has it, one of all the callers in the cluster produces it."""
        identity, timeout = request.identity, timeout_of(deadline)

        def produce() -> bool:
            if producer.spec.coordination_scope is CoordinationScope.GROUP_COHORT:
                raise unsupported(producer, "is a GROUP_COHORT producer, and needs cohort=")
            made, idle_seconds = Production(self.domain, identity, producer, timeout), self.settings.idle_seconds
            self._yield_election(identity.key)
            return install_once(self.domain, identity.key, made.keys, made.write, "produce", timeout, idle_seconds)

        with joined(self.settings):
            found = self.find(identity, validation, timeout, StoreStatus.HIT)
            return self.lease_after(identity, validation, timeout, produce) if found.status in ABSENT else found

    def fetch(
        self, identity: WeightArtifactIdentity, *, validation: ValidationLevel, deadline: float, wait: bool
    ) -> StoreResult:
        """Lease an artifact that this domain lacks, from a peer. `wait` also waits for a production under way."""
        timeout = timeout_of(deadline)
        return self.lease_after(
            identity, validation, timeout, lambda: self.import_key(identity.key, timeout, wait=wait)
        )

    def import_key(self, key: str, timeout: float, *, wait: bool) -> None:
        """Make sure that this domain has `key`, or raise why no peer gave it."""
        limits = timeout, self.settings.idle_seconds
        peers = PeerLookup(self.domain, key, *limits)
        try:
            if wait and self.has_peers:
                with join_election(self.domain, [key], "produce", {"key": key}, *limits) as (_, election):
                    found = drive(await_others(election, peers))
            else:
                found = drive(peers.find())
        except KVError as fault:
            message = f"Cannot ask other nodes for {key[:12]}: {fault}."
            raise fail(ResolutionStage.REMOTE, FailureCode.REMOTE_UNAVAILABLE, message, retryable=True) from fault
        if not found:
            raise error_for(peers.failure)

    def start_coordinator(self) -> None:
        """Start it without waiting. It advertises this domain, and tells other nodes if a process here dies."""
        if client := self._client():
            client.submit("ping")

    def await_coordinator(self) -> None:
        """Start it and wait, for a process that is about to exit and would cancel the start."""
        if client := self._client():
            with contextlib.suppress(CoordinatorError):
                client.call("ping", timeout=self.settings.timeout_seconds)

    def _client(self) -> CoordinatorClient | None:
        node = ray_private.connected_node()
        if node is None:
            return None
        if self._last_client is None or not self._last_client.is_connected:
            root, instance_id = self.domain.paths.root, self.domain.instance_id
            self._last_client = CoordinatorClient(node, root, instance_id, self.settings.idle_seconds)
        return self._last_client

    def _yield_election(self, key: str) -> None:
        if self.yields_election and self.has_peers:
            self.yields_election, deadline = False, Deadline(_HEAD_START_SECONDS)
            with contextlib.suppress(KVError):
                while ray_kv.read([f"making/{key}"]) == [None] and not deadline.expired:
                    deadline.pause(lambda: "the node that has the source")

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
