"""Importing from outside providers: one process in the cluster does it, and the others get its copy."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Sequence
from typing import Any, Protocol

from raywei.cluster.kv import KVError, ray_kv
from raywei.consensus.election import Election, obtain
from raywei.consensus.environment import drive
from raywei.consensus.session import Session
from raywei.contracts.failures import (
    FailureCode,
    HostWeightError,
    HostWeightFailure,
    ResolutionStage,
    error_for,
    remote_error,
)
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.protocols import RemoteArtifactDescriptor
from raywei.runtime.cluster_store import ClusterStore
from raywei.store import files, publication
from raywei.store.domain import Domain
from raywei.store.eviction import sweep_abandoned
from raywei.store.filesystem import FilesystemStore
from raywei.store.staging import StagingFolder
from raywei.transfer import directory, numa_copy
from raywei.transfer.jobs import PeerLookup

log = logging.getLogger("raywei")


class ArtifactSource(Protocol):
    """A provider as an import uses it. Its own faults are failures of the `remote` stage."""

    name: str
    label: dict[str, Any] | None

    def probe(self, identity: WeightArtifactIdentity) -> RemoteArtifactDescriptor | None: ...

    def receive(self, descriptor: RemoteArtifactDescriptor, domain: Domain, folder: str) -> StagingFolder:
        """Stage a verified copy in `folder`, or leave nothing there."""


def import_from(
    sources: Sequence[ArtifactSource], store: FilesystemStore, identity: WeightArtifactIdentity, timeout: float
) -> None:
    """Make sure that this domain has the artifact, or raise the most telling reason why no supplier gave it."""
    failures: list[HostWeightFailure] = []
    for source in sources:
        try:
            # Outside the election, or all who want an absent artifact would have to ask in turn.
            if (descriptor := source.probe(identity)) is None:
                raise remote_error(FailureCode.REMOTE_MISS, f"{source.name} has no {identity.key[:12]}.")
            _Transfer(source, descriptor, store, timeout).run()
            return
        except HostWeightError as error:
            if error.failure.stage is not ResolutionStage.REMOTE:
                raise  # this domain's own fault, which no other supplier would mend
            failures.append(error.failure)
    raise error_for(min(failures, key=lambda failure: failure.code is FailureCode.REMOTE_MISS))


class _Transfer:
    """A failure is noted, so that those who were waiting for it do not each meet it again."""

    def __init__(
        self, source: ArtifactSource, descriptor: RemoteArtifactDescriptor, store: FilesystemStore, timeout: float
    ) -> None:
        self._source, self._descriptor, self._store = source, descriptor, store
        self.domain, self.key, self.timeout = store.domain, descriptor.identity.key, timeout
        self._staged: StagingFolder | None = None
        self._elected_by_ray = False
        self._topic = f"failed.{self.key}"
        self._earlier_failure: Any = None

    def run(self) -> None:
        store = self._store
        try:
            if isinstance(store, ClusterStore) and store.has_peers:
                try:
                    return self._run_elected(store)
                except KVError as fault:
                    log.info("Electing an importer by file lock, because %s.", fault)
                    self.discard()
            self._elected_by_ray = False
            self._earlier_failure = self._last_failure()
            self._run_under_locks()
        finally:
            self.discard()

    def _run_under_locks(self) -> None:
        domain, key, timeout = self.domain, self.key, self.timeout
        with numa_copy.sole_producer(domain, [key], timeout):
            if not numa_copy.copy_from_sibling(domain, key, timeout):
                with publication.build_locks(domain, [key], timeout):
                    if publication.clear_invalid(domain, key, timeout):
                        self.stage(domain.paths.tmp, files.new_id())
                        self.publish()

    def _run_elected(self, store: ClusterStore) -> None:
        self._elected_by_ray = True
        self._earlier_failure = self._last_failure()
        store.start_coordinator()
        with store.session({"key": self.key, "work": "importing"}, self.timeout) as session:
            job = _Fetching(session, self, store.settings.idle_seconds)
            try:
                drive(obtain(Election(session, [self.key], self.timeout, "fetch"), job))
            except HostWeightError as error:
                if error.failure.code is not FailureCode.PRODUCTION_TIMEOUT:
                    raise
                raise remote_error(FailureCode.REMOTE_TIMEOUT, str(error)) from None

    def require_hope(self) -> None:
        if (failure := self._last_failure()) not in (None, self._earlier_failure) and failure[1] == self._source.name:
            raise remote_error(FailureCode(failure[2]), failure[3])

    def stage(self, parent: str, owner: str) -> None:
        self.require_hope()
        sweep_abandoned(self.domain)
        files.make_folder(parent)
        try:
            self._staged = self._source.receive(self._descriptor, self.domain, f"{parent}/{self.key}.{owner}")
        except HostWeightError as error:
            if error.failure.stage is ResolutionStage.REMOTE:
                self._note([owner, self._source.name, error.failure.code, error.failure.message])
            raise

    def publish(self) -> None:
        if self._staged is not None:
            publication.publish(self.domain, [self._staged], self.key, self.timeout)
            if self._source.label is not None:
                files.write_sidecar(self.domain.paths.label(self.key), self._source.label)

    def discard(self) -> None:
        if self._staged is not None:
            self._staged.discard()
            self._staged = None

    def _note(self, failure: list[str]) -> None:
        if self._elected_by_ray:
            with contextlib.suppress(KVError):
                ray_kv.put(f"fact/{self._topic}", failure)
        else:
            files.write_sidecar(f"{self.domain.paths.sources}/{self._topic}", failure)

    def _last_failure(self) -> Any:
        if self._elected_by_ray:
            return ray_kv.read([f"fact/{self._topic}"])[0]
        return files.read_sidecar(f"{self.domain.paths.sources}/{self._topic}")


class _Fetching(PeerLookup):
    def __init__(self, session: Session, transfer: _Transfer, idle_seconds: float) -> None:
        super().__init__(transfer.domain, session.me.node or None, transfer.key, transfer.timeout, idle_seconds)
        self._session_id, self._transfer = session.me.session_id, transfer

    async def find(self) -> bool:
        if not (found := await super().find()):
            self._transfer.require_hope()
        return found

    async def produce(self) -> None:
        with self._build_lock():
            wanted = publication.clear_invalid(self._domain, self._key, self._transfer.timeout)
        if wanted:
            self._transfer.stage(self._domain.paths.staging, self._session_id)

    async def publish(self) -> None:
        with self._build_lock():
            self._transfer.publish()
        if self._node is not None:
            with contextlib.suppress(KVError):  # the coordinator advertises it too, a moment later
                directory.advertise(self._domain, self._node, [self._key])

    async def discard(self) -> None:
        self._transfer.discard()

    def _build_lock(self) -> contextlib.AbstractContextManager[None]:
        return publication.build_locks(self._domain, [self._key], self._transfer.timeout)
