"""Running a producer and publishing what it wrote, once it is this process's turn."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence

from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, fail
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.progress import Task, listening
from raywei.contracts.protocols import CoordinationScope, ProductionMetadata, WeightProducer
from raywei.store import files, locks, publication
from raywei.store.domain import Domain
from raywei.store.paths import StorePaths
from raywei.store.presence import present
from raywei.store.staging import StagedBundle

log = logging.getLogger("raywei")


class Production:
    """One process's attempt to make `wanted` exist. Each way to run it says whether it published `wanted`."""

    def __init__(
        self, domain: Domain, wanted: WeightArtifactIdentity, producer: WeightProducer, timeout: float
    ) -> None:
        self._domain, self._producer = domain, producer
        self._outputs = _outputs(wanted, producer)
        self.wanted = wanted.key
        self.keys = sorted(output.key for output in self._outputs)
        self.timeout = timeout

    def run_under_locks(self) -> bool:
        """The build locks are the election."""
        with self._build_locks():
            if not publication.make_way(self._domain, self.wanted, self.timeout):
                return False
            with self._produce(self._domain.paths.tmp, files.new_id()) as bundle:
                return self._publish(bundle)

    def run_elected(self, ticket: str) -> bool:
        """Produce with no lock held, so that a successor can take over if this process is paused."""
        with self._build_locks():
            if not publication.make_way(self._domain, self.wanted, self.timeout):
                return False
        files.make_folder(self._domain.paths.staging)
        with self._produce(self._domain.paths.staging, ticket) as bundle, self._build_locks():
            return self._publish(bundle)

    @contextlib.contextmanager
    def _build_locks(self) -> Iterator[None]:
        paths = self._domain.paths
        with contextlib.ExitStack() as stack:
            for key in self.keys:  # always in key order, so that two bundles cannot deadlock
                lock = stack.enter_context(locks.acquire(paths.build_lock(key), exclusive=True, timeout=self.timeout))
                stack.enter_context(listening(lock.beat))
            for name in files.list_folder(paths.tmp):
                if name.partition(".")[0] in self.keys:
                    files.remove_tree(f"{paths.tmp}/{name}")
            yield

    @contextlib.contextmanager
    def _produce(self, parent: str, owner: str) -> Iterator[StagedBundle]:
        sweep_abandoned(self._domain.paths)
        with StagedBundle(self._domain, self._outputs, parent, owner) as bundle:
            Task("Starting").advance()
            try:
                metadata = self._producer.produce(bundle)
                if not isinstance(metadata, ProductionMetadata):
                    raise TypeError(f"produce() returned {metadata!r:.80}, not a ProductionMetadata")
                for artifact in bundle.artifacts.values():
                    artifact.seal(metadata)
            except HostWeightError:
                raise
            except Exception as fault:
                log.debug("The producer raised", exc_info=True)
                message = f"The producer {self._producer.spec.producer_id} failed: {type(fault).__name__}: {fault}"
                raise fail(ResolutionStage.PRODUCTION, FailureCode.PRODUCER_FAILED, message) from fault
            yield bundle

    def _publish(self, bundle: StagedBundle) -> bool:
        return publication.publish(self._domain, list(bundle.artifacts.values()), self.wanted, self.timeout)


def sweep_abandoned(paths: StorePaths) -> None:
    """Remove what dead processes left under `raywei/`: staging folders, tickets and lease records."""
    staged = files.list_folder(paths.staging)  # listed first: a ticket is always older than its folders
    tickets = {ticket.name for ticket in present(paths.tickets)}
    for name in staged:
        if name.partition(".")[2] not in tickets:
            files.remove_tree(f"{paths.staging}/{name}")
    present(paths.leases)


def _outputs(wanted: WeightArtifactIdentity, producer: WeightProducer) -> Sequence[WeightArtifactIdentity]:
    spec = producer.spec
    if spec.coordination_scope is CoordinationScope.GROUP_COHORT:
        problem = "is a GROUP_COHORT producer, which this version of raywei cannot run"
    elif wanted.key not in {output.key for output in spec.outputs}:
        problem = f"does not list {wanted.key[:12]} among its outputs"
    else:
        return spec.outputs if spec.coordination_scope is CoordinationScope.ARTIFACT_BUNDLE else (wanted,)
    raise fail(ResolutionStage.PRODUCTION, FailureCode.PRODUCER_UNSUPPORTED, f"{spec.producer_id} {problem}.")
