"""Running a producer and publishing what it wrote, once it is this process's turn."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence

from raywei.common.progress import ProgressTask
from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, error_for, fail, resource_limits
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.protocols import (
    ArtifactWriter,
    BundleWriter,
    CoordinationScope,
    ProductionMetadata,
    WeightProducer,
)
from raywei.store import files, publication
from raywei.store.artifact import open_artifact
from raywei.store.domain import Domain
from raywei.store.eviction import sweep_abandoned
from raywei.store.lease import HostWeightLease
from raywei.store.refusals import Refusals
from raywei.store.sinks import DeferredErrorWriter, VerifyingWriter
from raywei.store.staging import StagedBundle

log = logging.getLogger("raywei")


class Production:
    """One process's attempt to make `wanted` exist. Call `discard` at the end, whatever came of it."""

    def __init__(
        self,
        domain: Domain,
        wanted: WeightArtifactIdentity,
        producer: WeightProducer,
        timeout: float,
        refusals: Refusals | None = None,
    ) -> None:
        self._domain, self._producer, self._refusals = domain, producer, refusals or Refusals(domain)
        self._outputs = _outputs(wanted, producer)
        self._bundle: StagedBundle | None = None
        self.wanted = wanted.key
        self.keys = sorted(output.key for output in self._outputs)
        self.timeout = timeout

    def run_under_locks(self) -> bool:
        """The build locks are the election. Says whether this process published `wanted`."""
        with self._build_locks():
            if not publication.clear_invalid(self._domain, self.wanted, self.timeout):
                return False
            try:
                self._produce(self._domain.paths.tmp, files.new_id())
                return self._publish()
            finally:
                self.discard()

    def stage(self, session_id: str) -> None:
        """Produce with no lock held, so that a successor can take over if this process is paused."""
        if self._make_way():
            self._produce(self._domain.paths.staging, session_id)

    def stage_in_cohort(self, session_id: str, warm: HostWeightLease | None) -> None:
        """The same, but the producer always runs, and runs to its end, because its peers need it to."""
        comparison = None

        def open_writer() -> ArtifactWriter:
            nonlocal comparison
            if warm is not None:
                return (comparison := VerifyingWriter(warm))
            with files.disk_errors(self._domain.paths.root):
                self._make_way()
                return self._open(self._domain.paths.staging, session_id, {})

        writer = DeferredErrorWriter(self._outputs[0], open_writer)
        metadata = self._run(writer)
        if writer.failure:
            self._refusals.remember(self.keys[0], writer.failure)
            raise error_for(writer.failure)
        if comparison:
            comparison.seal(metadata)
        self._seal(metadata)

    def raise_if_refused(self) -> None:
        self._refusals.raise_if_refused(self.keys[0])

    def publish(self) -> bool:
        """Publish what was staged, and say whether `wanted` was new."""
        if self._bundle is None:
            return False
        with self._build_locks():
            return self._publish()

    def discard(self) -> None:
        if self._bundle is not None:
            self._bundle.discard()
            self._bundle = None

    def _build_locks(self) -> contextlib.AbstractContextManager[None]:
        return publication.build_locks(self._domain, self.keys, self.timeout)

    def _make_way(self) -> bool:
        with self._build_locks():
            return publication.clear_invalid(self._domain, self.wanted, self.timeout)

    def _produce(self, parent: str, owner: str) -> None:
        self.raise_if_refused()
        published = self._published_outputs()
        try:
            self._seal(self._run(self._open(parent, owner, published)))
        except HostWeightError as error:
            if not published or error.failure.code is not FailureCode.IDENTITY_COLLISION:
                raise
            # The stored bytes may be damaged. Only digests tell that from a collision, whose loser is kept as evidence.
            self.discard()
            self._seal(self._run(self._open(parent, owner, {})))

    def _published_outputs(self) -> dict[str, VerifyingWriter]:
        """They are mapped and not leased, so they may still be evicted to make room for the one that is wanted."""
        found = {}
        for identity in (output for output in self._outputs if output.key != self.wanted):
            with (
                contextlib.suppress(HostWeightError),
                open_artifact(self._domain, identity.key, self.timeout) as artifact,
                artifact.lock,
            ):
                found[identity.key] = VerifyingWriter(artifact.view(identity, artifact.map_files()))
        return found

    def _open(self, parent: str, owner: str, published: Mapping[str, VerifyingWriter]) -> StagedBundle:
        sweep_abandoned(self._domain)
        files.make_folder(parent)
        self._bundle = StagedBundle(self._domain, self._outputs, parent, owner, published)
        return self._bundle

    def _run(self, writer: BundleWriter) -> ProductionMetadata:
        ProgressTask("Starting").advance()
        with self._blaming_the_producer():
            metadata = self._producer.produce(writer)
            if not isinstance(metadata, ProductionMetadata):
                raise TypeError(f"produce() returned {metadata!r:.80}, not a ProductionMetadata")
        return metadata

    def _seal(self, metadata: ProductionMetadata) -> None:
        with self._blaming_the_producer():
            if self._bundle is not None:
                self._bundle.seal(metadata)

    def _publish(self) -> bool:
        assert self._bundle is not None
        return publication.publish(self._domain, list(self._bundle.artifacts.values()), self.wanted, self.timeout)

    @contextlib.contextmanager
    def _blaming_the_producer(self) -> Iterator[None]:
        try:
            with resource_limits():
                yield
        except HostWeightError as error:
            self._refusals.remember(self.keys[0], error.failure)
            raise
        except Exception as fault:
            log.debug("The producer raised", exc_info=True)
            message = f"The producer {self._producer.spec.producer_id} failed: {type(fault).__name__}: {fault}"
            raise fail(ResolutionStage.PRODUCTION, FailureCode.PRODUCER_FAILED, message) from fault


def unsupported(producer: WeightProducer, problem: str) -> HostWeightError:
    return fail(ResolutionStage.PRODUCTION, FailureCode.PRODUCER_UNSUPPORTED, f"{producer.spec.producer_id} {problem}.")


def _outputs(wanted: WeightArtifactIdentity, producer: WeightProducer) -> Sequence[WeightArtifactIdentity]:
    spec = producer.spec
    if wanted.key not in {output.key for output in spec.outputs}:
        raise unsupported(producer, f"does not list {wanted.key[:12]} among its outputs")
    return spec.outputs if spec.coordination_scope is CoordinationScope.ARTIFACT_BUNDLE else (wanted,)
