"""What an engine's ranks do together when they load or reload: vote, pin a source, and ask for their artifacts."""

from __future__ import annotations

import contextlib
import logging
import traceback
from collections.abc import Callable
from typing import Any

from vllm.distributed import get_world_group

from raywei.common.activity import counted_as_progress
from raywei.contracts.cohort import Cohort
from raywei.contracts.config import RuntimeMode
from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, fail, unavailable
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.protocols import ArtifactWriter, CoordinationScope
from raywei.contracts.reports import ResolutionReport
from raywei.integrations.call import LoadContext, OpenedSource
from raywei.integrations.fallback import loader_errors
from raywei.integrations.producers import LoaderProducer
from raywei.integrations.vllm import denial, drafts
from raywei.integrations.vllm.source import SmallFiles, Source, require_weights
from raywei.runtime.attempt_log import AttemptLog
from raywei.runtime.cluster_store import ClusterStore
from raywei.runtime.fallback import failure_of
from raywei.runtime.request import ResolveRequest
from raywei.runtime.resolver import Resolver, Revisions, resolver_for
from raywei.runtime.shared_metadata import metadata_of, node_metadata
from raywei.settings import Settings, ray_address
from raywei.snapshot.capture import Layout
from raywei.sources.checkpoint import Checkpoint
from raywei.store.labels import SourceName, write_label
from raywei.store.metadata_cache import MetadataCache

log = logging.getLogger("vllm.raywei")  # vLLM shows only its own loggers' INFO lines


class EngineRanks:
    """One rank's part in one load or reload of a model. Once it has joined, all ranks must make the same calls."""

    def __init__(self, vllm_config: Any, model_config: Any, settings: Settings) -> None:
        self._vllm, self._config, self._settings = vllm_config, model_config, settings
        self._is_draft = drafts.is_draft(vllm_config, model_config)
        self.context, self.resolver = LoadContext(settings), resolver_for(settings, None, "vllm")
        if settings.mode is RuntimeMode.DISABLED:  # the ranks still vote on a source, through their process group
            self.resolver = Resolver(_no_store, AttemptLog(settings.mode), None, dict, settings.timeout_seconds)
        self.own_error: str | None = None  # of this rank's last step that failed

    def join(self) -> None:
        if (group := drafts.loading_group() if self._is_draft else get_world_group()).world_size > 1:
            self.resolver.cohort = Cohort.from_process_group(group.cpu_group)

    def metadata(self) -> MetadataCache:
        with contextlib.suppress(HostWeightError):
            return metadata_of(self.resolver.open()[1])
        return node_metadata(self._settings)

    def open(self, source: Source, agreed: Revisions) -> OpenedSource:
        """What is downloaded from it stays until `context.downloads` is closed."""
        return source.open(self._vllm, self.context, self.metadata(), agreed)

    def pin(self, given: object, running: Callable[[], SmallFiles] | None) -> tuple[Source, OpenedSource]:
        """Resolve a source once for all ranks. All raise unless it has weights, and matches the `running` files."""
        found = []

        def prepare(agreed: Revisions) -> Revisions:
            with loader_errors():
                source = given if isinstance(given, Source) else Source.parse(given)
                opened = self.open(source, agreed)
                require_weights(folder := opened.folder)
                found.append((pinned := source.pinned(folder), opened))
                if running is not None:
                    running().require_same(SmallFiles.read(folder, self._config), str(pinned))
            return opened.revisions

        if failed := self.resolver.agree((self._config.architecture, "pin"), prepare):
            raise failure_of(failed)
        return found[-1]

    def request(
        self,
        identity: WeightArtifactIdentity,
        checkpoint: Checkpoint,
        revisions: Revisions,
        record: Callable[[ArtifactWriter], Layout],
    ) -> ResolveRequest:
        """`record` writes the artifact. If any rank has to, all of them run it."""
        config, store = self.resolver.open()
        denial.require_not_denied(store.domain.paths, identity.key)
        scope = CoordinationScope.GROUP_COHORT if self.resolver.cohort else CoordinationScope.SINGLE_PROCESS
        return ResolveRequest(
            config,
            store,
            identity,
            _EngineProducer(identity, store, scope, record),
            shared_config={"the checkpoint's fingerprint": identity.source.fingerprint[:16]},
            revisions=revisions,
            source=SourceName(checkpoint.label, checkpoint.commit),
        )

    def write_label(self, identity: WeightArtifactIdentity, checkpoint: Checkpoint, *, replace: bool) -> None:
        """Name the artifact. A hit does so if it has no name, since the producer may have been interrupted."""
        form = f"{self._config.dtype}".removeprefix("torch.") + f", vLLM {identity.representation.name}"
        form += " draft" if self._is_draft else ""
        paths = self.resolver.open()[1].domain.paths
        write_label(paths, identity, checkpoint.label, form, replace=replace, commit=checkpoint.commit)

    def run(self, action: str, step: Callable[[], object], *, keeps_errors: bool = False) -> ResolutionReport | None:
        """Run a step on all ranks. If it fails on any, all get a report with the same cause.

        With `keeps_errors`, a HostWeightError is reported as it is.
        """

        def attempt(_: Revisions) -> Revisions:
            try:
                progress = counted_as_progress("Restoring the model", children=True)  # compilers are subprocesses
                with progress if self.resolver.cohort else contextlib.nullcontext():
                    step()
                return {}
            except Exception as fault:
                if keeps_errors and isinstance(fault, HostWeightError):
                    raise
                log.info("raywei could not %s:\n%s", action, traceback.format_exc())
                self.own_error = f"Could not {action}: {type(fault).__name__}: {fault}"
            # Only text leaves the handler, since a traceback would keep the model and the lease alive.
            raise fail(ResolutionStage.RESTORATION, FailureCode.RESTORE_COMMIT_FAILED, self.own_error, retryable=True)

        return self.resolver.agree((self._config.architecture, action), attempt)


class _EngineProducer(LoaderProducer):
    def __init__(
        self,
        identity: WeightArtifactIdentity,
        store: Any,
        scope: CoordinationScope,
        record: Callable[[ArtifactWriter], Layout],
    ) -> None:
        super().__init__(identity, store, scope)
        self._record = record

    def record(self, writer: ArtifactWriter) -> Layout:
        if not self._store.has_peers:
            cure = "Set RAYWEI_ADDRESS to its head's host:port, since raywei does not follow RAY_ADDRESS."
            log.log(
                logging.WARNING if ray_address() else logging.INFO,
                "raywei reads the checkpoint and has asked no other node, because this engine is on no Ray cluster. %s",
                cure if ray_address() and not self._store.settings.address else "",
            )
        return self._record(writer)


def _no_store() -> tuple[Any, ClusterStore]:
    raise unavailable("The cache is disabled.")
