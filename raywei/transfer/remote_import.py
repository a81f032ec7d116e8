"""Importing from outside the cluster. One process does it, and the other nodes get its copy as from any peer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from raywei.consensus.journal import decode_failure, encode_failure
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
from raywei.store import files
from raywei.store.domain import Domain
from raywei.store.install import Installation
from raywei.store.metadata_cache import MetadataCache
from raywei.store.staging import StagingFolder
from raywei.transfer.jobs import install_once


class ArtifactSource(Protocol):
    """A place outside the cluster that artifacts come from. Its own faults are failures of the `remote` stage."""

    name: str
    label: dict[str, Any] | None

    def probe(self, identity: WeightArtifactIdentity) -> RemoteArtifactDescriptor | None: ...

    def receive(self, descriptor: RemoteArtifactDescriptor, domain: Domain, folder: str) -> StagingFolder:
        """Stage a verified copy in `folder`, or leave nothing there."""


def import_from(
    sources: Sequence[ArtifactSource],
    domain: Domain,
    identity: WeightArtifactIdentity,
    timeout: float,
    idle_seconds: float,
) -> None:
    """Make sure that `domain` has the artifact, or raise the most telling reason why no source gave it."""
    failures: list[HostWeightFailure] = []
    for source in sources:
        try:
            # Before the election, or all who want an absent artifact would have to ask in turn.
            if (descriptor := source.probe(identity)) is None:
                raise remote_error(FailureCode.REMOTE_MISS, f"{source.name} has no {identity.key[:12]}.")
            write = _Download(source, descriptor, domain).write
            install_once(domain, identity.key, [identity.key], write, "fetch", timeout, idle_seconds)
            return
        except HostWeightError as error:
            if error.failure.code is FailureCode.PRODUCTION_TIMEOUT:  # the elected importer has stalled
                failures.append(remote_error(FailureCode.REMOTE_TIMEOUT, str(error)).failure)
            elif error.failure.stage is ResolutionStage.REMOTE:
                failures.append(error.failure)
            else:
                raise  # this domain's own fault, which no other source would mend
    raise error_for(min(failures, key=lambda failure: failure.code is FailureCode.REMOTE_MISS))


class _Download:
    """A source's failure is shared with those who were waiting, so that they do not each wait out its outage."""

    def __init__(self, source: ArtifactSource, descriptor: RemoteArtifactDescriptor, domain: Domain) -> None:
        self._source, self._descriptor, self._topic = source, descriptor, f"import-failed.{descriptor.identity.key}"
        self._metadata = MetadataCache(domain.paths.sources)
        self._earlier_failures = self._metadata.shared(self._topic)

    def write(self, installation: Installation) -> None:
        source, folder = self._source, installation.folder(installation.wanted)
        for shared in self._metadata.shared(self._topic):
            if shared not in self._earlier_failures and shared["source"] == source.name:
                raise error_for(decode_failure(shared["failure"]))
        try:
            installation.staged.append(source.receive(self._descriptor, installation.domain, folder))
        except HostWeightError as error:
            if error.failure.stage is ResolutionStage.REMOTE:
                failure = {"id": files.new_id(), "source": source.name, "failure": encode_failure(error.failure)}
                self._metadata.share(self._topic, failure)
            raise
        installation.label = source.label
