"""Loading one vLLM rank through the cache."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import torch
from vllm.model_executor.model_loader.reload import direct

from raywei.cluster import ray_private
from raywei.compiled.cache import CompileCache
from raywei.contracts.config import RuntimeMode
from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, fail
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.protocols import ArtifactWriter
from raywei.contracts.reports import ResolutionOutcome, ResolutionReport
from raywei.integrations.call import LoadCall, OpenedSource
from raywei.integrations.fallback import LoadedModel, load_ordinarily, loaded, loader_errors
from raywei.integrations.files import verified
from raywei.integrations.reports import ModelReport
from raywei.integrations.results import LoadResult
from raywei.integrations.vllm import denial, drafts, handover, keys
from raywei.integrations.vllm.options import Options
from raywei.integrations.vllm.ranks import EngineRanks
from raywei.integrations.vllm.rebuilding import ConfigState
from raywei.integrations.vllm.running import BuiltModel, Template
from raywei.integrations.vllm.source import SmallFiles, Source, checkpoint_in
from raywei.integrations.vllm.state_delta import DeltaBuilder, require_fit, restore_parcel, unpack
from raywei.integrations.vllm.uris import small_files
from raywei.runtime.connection import joined
from raywei.runtime.fallback import failure_of
from raywei.runtime.request import ResolveRequest
from raywei.runtime.resolver import Revisions
from raywei.settings import compiler_folders
from raywei.snapshot.capture import Layout
from raywei.snapshot.moved_weights import MovedWeights
from raywei.snapshot.tree import refusal, tensors_in, walk
from raywei.sources.checkpoint import is_hub_id
from raywei.sources.download_cache import is_copy
from raywei.sources.local import LocalFolder
from raywei.sources.mirror import BucketFolder
from raywei.sources.uris import version_uri
from raywei.store.lease import HostWeightLease
from raywei.store.metadata_cache import MetadataCache

if TYPE_CHECKING:
    from raywei.integrations.vllm.loader import RayweiLoader

log = logging.getLogger("vllm.raywei")  # vLLM shows only its own loggers' INFO lines


class EngineLoad:
    """One rank's load. It builds one model, which the producer or the fallback reads and processes at most once.

    Only a failed restore leaves it in an unknown state. All ranks then drop it, and the default loader builds another.
    The worker keeps this object, whose public attributes then follow its reloads.
    """

    def __init__(self, loader: RayweiLoader, options: Options, vllm_config: Any, model_config: Any) -> None:
        self.loader, self._options, self._vllm, self.config = loader, options, vllm_config, model_config
        self._device = torch.device(vllm_config.load_config.device or vllm_config.device_config.device)
        self._ranks = EngineRanks(vllm_config, model_config, options.settings)
        self._resolver, self._context = self._ranks.resolver, self._ranks.context
        self._configured = Source.of(options.raywei_source or model_config.model, model_config.revision)
        self._call = LoadCall(type(loader), options.raywei_weights or self._configured.name, (), {})
        self.settings, self.source = options.settings, self._configured
        self.built: BuiltModel | None = None
        self.template: Template | None = None  # unless it fell back
        self._opened: OpenedSource | None = None
        self._small_files: SmallFiles | None = None
        self._is_draft = drafts.is_draft(vllm_config, model_config)
        self._is_read = self._is_processed = False
        self._cache: CompileCache | None = None
        self._report: ModelReport | None = None
        self._model: Any = None
        self._moved: MovedWeights | None = None
        self.node: str | None = None
        self.watch = handover.ReloadWatch()
        self._loaded: Collection[str] | None = None  # the weights that the model says it read
        self._fault: Exception | None = None  # of vLLM's own, after which the model is of no use

    def compile_cache(self) -> CompileCache:
        """Return the engine's compile cache. Fine-tunes share it, and vLLM's own hashes keep configurations apart."""
        name = f"vllm {self.config.architecture} {self.config.dtype} x{self._vllm.parallel_config.world_size}"
        self._cache = CompileCache(
            f"{name} {self.config.get_hidden_size()}", compiler_folders(), self._device, self._options.settings
        )
        return self._cache

    def load_result(self) -> LoadResult:
        outcomes = dict[tuple[str | None, str], ResolutionOutcome]()
        if self._report and self._report.identity:
            outcomes[self.node, self._report.identity.key] = self._report.outcome
        for identity in self._cache.identities if self._cache else ():
            outcomes[None, identity.key] = ResolutionOutcome.LOCAL_HIT
        return LoadResult(outcomes, tuple(source.reading() for source in self._context.sources))

    def small_files(self) -> SmallFiles:
        """Return the configured model's. A folder's are read at the start, since it may be replaced or removed."""
        if self._small_files is None and os.path.isdir(self.config.model):
            self._small_files = SmallFiles.read(LocalFolder(self.config.model, MetadataCache(None)), self.config)
        elif self._small_files is None:
            ranks = EngineRanks(self._vllm, self.config, self.settings)
            with ranks.context.downloads:
                self._small_files = SmallFiles.read(ranks.open(self._configured, {}).folder, self.config)
        return self._small_files

    @joined()
    def run(self, load_by_default: Callable[[], Any], prefix: str, downloads: contextlib.ExitStack) -> Any:
        """Return the model. The weights that it downloads from a bucket stay until `downloads` is closed."""
        downloads.push(self._context.downloads)
        try:
            self._choose_source()
            model, self._report, _ = self._run(load_by_default, prefix)
            self.node = ray_private.connected_node()  # a subprocess worker leaves the cluster after this
        finally:
            self._model = self._moved = self.loader.weights = None  # the worker may replace its model
        if hasattr(model, "load_weights"):
            self.watch.install(model)
        with contextlib.suppress(HostWeightError, OSError):  # a reload would meet it again
            if os.path.isdir(self.config.model) and not self._is_draft:
                self.small_files()
        return model

    def _choose_source(self) -> None:
        """Pin `raywei_weights`, and raise in any mode unless they fit the configured model."""
        if is_hub_id(self._configured.name) and (commit := getattr(self.config.hf_config, "_commit_hash", None)):
            self.source = self._configured._replace(revision=commit)  # in case raywei never opens it
        uri, weights = self._options.raywei_source, self._options.raywei_weights
        # The engine has made this folder on its own node alone. A bucket's otherwise comes with its checkpoint.
        if uri and is_copy(self.config.model) and (weights or version_uri(uri)):
            small_files(uri, self.settings)
        if weights:
            self._ranks.join()
            self.source, self._opened = self._ranks.pin(weights, None if self._is_draft else self.small_files)
            self.loader.weights, self.loader.checks_weights = self.source, not self._is_draft

    def _run(self, load_by_default: Callable[[], Any], prefix: str) -> LoadedModel:
        resolver, started = self._resolver, time.monotonic()
        if self._options.settings.mode is RuntimeMode.DISABLED:
            return self._fall_back(resolver.attempts.conclude(None).report, load_by_default)
        if obstacle := self._obstacle():
            return self._fall_back(resolver.give_up(refusal(obstacle)), load_by_default)
        self._ranks.join()
        configs = ConfigState(self._vllm, self.config)
        with self._device:
            self._model = self.loader.create_model(vllm_config=self._vllm, model_config=self.config, prefix=prefix)
        self.built = BuiltModel(self._model, self.config, self._device)
        resolution = resolver.resolve(self.config.architecture, self._make_request)
        if self._fault is not None:
            raise self._fault
        report, lease = resolution.report, resolution.lease
        if lease is None:
            return self._fall_back(report, self._finish)
        self._moved = None
        with lease:
            self._ranks.write_label(lease.identity, self._checkpoint, replace=self._is_read)
            failed = self._ranks.run("restore the cached weights", functools.partial(self._restore, lease))
            template = Template.of(lease)
        # After a vote of its own, since post-processing may hold collectives that all ranks must enter.
        if failed := failed or self._ranks.run("post-process the cached weights", self._process_restored):
            return self._start_over(failed, lease.identity, configs, load_by_default)
        self.template = template
        log.info(
            "raywei: %s on %s, %s weights, in %.2f s",
            report.outcome,
            lease.carrier,
            self._capture_point,
            time.monotonic() - started,
        )
        return loaded(self._model, ModelReport(report.outcome, lease.carrier, None, lease.identity, report.attempts))

    def _obstacle(self) -> str | None:
        """Return why this engine cannot be cached, if so. It is the same on all ranks, so they need no vote."""
        parallel, offload = self._vllm.parallel_config, self._vllm.offload_config
        reasons = {
            "its weights are offloaded": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
            "its experts move between ranks": parallel.enable_eplb or parallel.enable_elastic_ep,
            "it uses prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def _make_request(self, revisions: Revisions) -> ResolveRequest:
        model, config = self._model, self.config
        self._resolver.open()
        with loader_errors():
            if getattr(model, "secondary_weights", None) or getattr(model, "allow_patterns_overrides", None):
                raise refusal("its weights are not in the usual files")
            # vLLM prepares for direct reloading only when it meets weights that it has not processed.
            wanted = keys.RAW if direct.direct_reload_enabled() else self._options.stage
            self._capture_point = keys.capture_point_for(model, config, self._device, wanted)
            source = self._opened or self._ranks.open(self._configured, revisions)
            if self._opened is None:
                self.source = self._configured.pinned(source.folder)
            self._checkpoint, self._index = checkpoint_in(source.folder)
            if isinstance(source.folder, BucketFolder):
                source.fingerprinted = self._checkpoint.files
                if is_copy(config.model) and self._opened is None:
                    source.folder.fetch_small()
            fingerprint = self._checkpoint.fingerprint()
            identity = keys.identity_of(model, self._vllm, config, self._device, self._capture_point, fingerprint)
        return self._ranks.request(identity, self._checkpoint, source.revisions, self._record)

    def _record(self, writer: ArtifactWriter) -> Layout:
        model, checkpoint, loader = self._model, self._checkpoint, self.loader
        outline = [submodule.outline for submodule in walk(model)]
        builder = DeltaBuilder(model, drafts.optional_weights(model) if self._is_draft and not self._is_read else ())
        with verified(checkpoint.folder, checkpoint.files, self._index) as folder:
            with loader.reading_from(self.config.model, folder):
                self._read()
            try:
                builder.record_reading(self._loaded)
            finally:  # the other ranks may be in one of its collectives
                if self._capture_point == keys.PROCESSED:
                    self._process()
        loader.require_files_read(folder, checkpoint.files)
        if [submodule.outline for submodule in walk(model)] != outline:
            raise refusal("its loader replaces modules")
        capture, loader_info = builder.pack()
        if self._device.type == "cpu" and self.built and not self.built.keeps_pointers:
            self._moved = MovedWeights(builder.unviewed_parameters())
        capture.write(writer, self._moved)
        return capture.layout | {"notes": loader_info}

    def _restore(self, lease: HostWeightLease) -> None:
        parcel, loader_info = restore_parcel(lease)
        require_fit(self._model, loader_info)
        if not self._is_read or self._device.type == "cpu":  # a producer's device has the weights already
            unpack(self._model, parcel, loader_info, self._device)
        handover.require_restored(self._model, parcel, loader_info)
        if self.built and not self.built.keeps_pointers:
            self.watch.record_shared(tensors_in(vars(parcel)))
        if not self._is_read:
            self.loader.adopt_quantised_layers(self._model)

    def _process_restored(self) -> None:
        again = self._capture_point == keys.PROCESSED
        if not self._is_processed:
            with handover.leaving_weights_alone(self._model) if again else contextlib.nullcontext():
                self.loader.process(self._model, self.config, self._device, again=again)

    def _start_over(
        self,
        report: ResolutionReport,
        identity: WeightArtifactIdentity,
        configs: ConfigState,
        load_by_default: Callable[[], Any],
    ) -> LoadedModel:
        if self._ranks.own_error and (error := failure_of(report)).failure.code is FailureCode.PRODUCTION_TIMEOUT:
            # The others wait in a collective that this rank never entered, and a new load would pair up with it.
            message = f"{self._ranks.own_error}. The other ranks cannot be told: {error}"
            raise fail(ResolutionStage.RESTORATION, FailureCode.RESTORE_COMMIT_FAILED, message)
        configs.discard(self._model)
        self._model = None
        self.loader.free_memory()
        result = self._fall_back(report, load_by_default)
        if self._ranks.own_error:  # only now is it known that the fault was not the engine's, such as too little memory
            denial.deny(self._resolver.open()[1], identity, self._ranks.own_error.rstrip(".") + ".")
        return result

    def _fall_back(self, report: ResolutionReport, load: Callable[[], Any]) -> LoadedModel:
        return load_ordinarily(report, self._call, self._context, self._resolver.cohort, load)

    def _finish(self) -> Any:
        if self._moved:
            self._moved.move_back()
        self._read()
        self._process()
        return self._model

    def _read(self) -> None:
        if not self._is_read:
            self._loaded = self._step(functools.partial(self.loader.read, self._model, self.config))
            self._is_read = True

    def _process(self) -> None:
        if not self._is_processed:
            self._step(functools.partial(self.loader.process, self._model, self.config, self._device))
            self._is_processed = True

    def _step(self, step: Callable[[], Any]) -> Any:
        try:
            return step()
        except Exception as fault:
            self._fault = fault
            raise
