"""One reload of one rank's model through the cache."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from raywei.contracts.config import RuntimeMode
from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, fail
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.protocols import ArtifactWriter
from raywei.contracts.reports import ResolutionOutcome, ResolutionReport
from raywei.integrations.call import OpenedSource
from raywei.integrations.fallback import loader_errors
from raywei.integrations.files import verified
from raywei.integrations.reports import ModelReport
from raywei.integrations.vllm.ranks import EngineRanks
from raywei.integrations.vllm.running import BuiltModel, Template
from raywei.integrations.vllm.source import checkpoint_in
from raywei.integrations.vllm.staging import StagedWeights
from raywei.integrations.vllm.state_delta import Parcel, restore_parcel
from raywei.integrations.vllm.swapping import Swap
from raywei.runtime.fallback import failure_of
from raywei.runtime.request import ResolveRequest
from raywei.runtime.resolver import Revisions, allows_ordinary_load
from raywei.settings import Settings
from raywei.snapshot.capture import Layout
from raywei.sources.checkpoint import Checkpoint
from raywei.store.artifact import open_artifact

if TYPE_CHECKING:
    from raywei.integrations.vllm.loader import RayweiLoader

log = logging.getLogger("vllm.raywei")


def identity_for(running: WeightArtifactIdentity, checkpoint: Checkpoint) -> WeightArtifactIdentity:
    """Return the identity that the engine would have started with on this checkpoint."""
    source = dataclasses.replace(running.source, fingerprint=checkpoint.fingerprint())
    return dataclasses.replace(running, source=source)


class Reload:
    """All ranks call `prepare`, which changes nothing, and then `commit`. If that fails, they call `undo`.

    Each call succeeds on all ranks, or fails on all with one cause.
    """

    def __init__(
        self,
        ranks: EngineRanks,
        loader: RayweiLoader,
        settings: Settings,
        built: BuiltModel,
        running: Template,
        source: OpenedSource,
    ) -> None:
        self._ranks, self._loader, self._settings = ranks, loader, settings
        self._built, self._running, self._source = built, running, source
        self._label, self._has_produced, self._has_begun = source.folder.label, False, False
        self._swap: Swap | None = None
        self.template, self.rebound = running, list[torch.Tensor]()
        self.report = ModelReport(ResolutionOutcome.FAILED, "private")

    def prepare(self) -> str | None:
        """Get the new weights. Returns the reason if only vLLM's own reload can take them."""
        resolution = self._ranks.resolver.resolve((self._built.config.architecture, "reload"), self._make_request)
        report, lease = resolution.report, resolution.lease
        if lease is not None:
            with lease:
                self._ranks.write_label(lease.identity, self._checkpoint, replace=self._has_produced)
                self.template = Template.of(lease)
                self.report = ModelReport(report.outcome, lease.carrier, None, lease.identity, report.attempts)
                failed = self._plan(lambda: restore_parcel(lease)[0])
        else:
            reason = self._allow_fallback(report)
            self.report = ModelReport(ResolutionOutcome.CANONICAL_FALLBACK, "private", reason, None, report.attempts)
            if not (failed := self._plan(lambda: self._stage().parcel)):
                log.warning("raywei reloads %s without its cache: %s", self._label, reason)
        if failed and failure_of(failed).failure.code is not FailureCode.PRODUCER_UNSUPPORTED:
            raise failure_of(failed)
        return self._allow_fallback(failed) if failed else None

    def commit(self, around: Callable[[Callable[[], None]], None]) -> HostWeightError | None:
        """`around` calls its argument where vLLM would write the weights."""
        with contextlib.suppress(HostWeightError):  # so that it is not evicted before `undo`
            domain, key = self._ranks.resolver.open()[1].domain, self._running.identity.key
            with open_artifact(domain, key, self._settings.timeout_seconds) as old:
                self._ranks.context.downloads.enter_context(old.lock)
        swap, self._swap = self._swap, None
        assert swap is not None
        failed = self._ranks.run("swap in the new weights", lambda: around(swap.commit))
        self.rebound, self._has_begun = swap.rebound, swap.has_begun
        return failure_of(failed) if failed else None

    def undo(self, around: Callable[[Callable[[], None]], None], *, is_stored: bool) -> HostWeightError | None:
        """Go back to the running artifact. `is_stored` is whether the model held that when the reload began."""

        def swap_back() -> None:
            config, store = self._ranks.resolver.open()
            deadline, identity = time.monotonic() + self._settings.timeout_seconds, self._running.identity
            found = store.lookup(identity, validation=config.integrity.local_lookup, deadline=deadline)
            if found.lease is None or not is_stored:
                raise LookupError("this node does not store them")
            with found.lease as lease:
                parcel, running = restore_parcel(lease)[0], self._running
                swap = Swap(self._built, running, parcel, running, "the old artifact")
                around(swap.commit)
                self.rebound += swap.rebound

        failed = self._ranks.run("restore the old weights", swap_back if self._has_begun else lambda: None)
        return failure_of(failed) if failed else None

    def _make_request(self, _: Revisions) -> ResolveRequest:
        with loader_errors():
            self._checkpoint = checkpoint_in(self._source.folder)[0]
            identity = identity_for(self._running.identity, self._checkpoint)
        return self._ranks.request(identity, self._checkpoint, {}, self._record)

    def _record(self, writer: ArtifactWriter) -> Layout:
        try:
            staged = self._stage()
        except HostWeightError as error:
            if error.failure.code is FailureCode.PRODUCER_UNSUPPORTED:  # which would also stop starts, for a day
                raise fail(ResolutionStage.PRODUCTION, FailureCode.PRODUCER_FAILED, str(error)) from None
            raise
        self._has_produced = True
        return staged.write(writer)

    def _stage(self) -> StagedWeights:
        (checkpoint, index), loader = checkpoint_in(self._source.folder), self._loader
        staged = StagedWeights(self._built, self._running)
        with verified(checkpoint.folder, checkpoint.files, index) as folder:
            with loader.reading_from(self._built.config.model, folder):
                staged.read(loader, self._label, is_strict=loader.enable_weights_track is not False)
            loader.require_files_read(folder, checkpoint.files)
        return staged

    def _plan(self, parcel: Callable[[], Parcel]) -> ResolutionReport | None:
        def plan() -> None:
            self._swap = Swap(self._built, self._running, parcel(), self.template, self._label)

        return self._ranks.run("prepare the new weights", plan, keeps_errors=True)

    def _allow_fallback(self, report: ResolutionReport) -> str:
        """Return why the cache is not used, or raise if the reload may not go on without it."""
        failure = (error := failure_of(report)).failure
        is_of_source = failure.stage is ResolutionStage.CANONICAL_LOADING
        if self._settings.mode is RuntimeMode.REQUIRED or is_of_source or not allows_ordinary_load(failure):
            raise error
        return f"{failure.message} ({failure.code})"
