"""Loading one vLLM rank through the cache."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import logging
import os
import re
import time
import traceback
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import torch
from vllm.distributed import get_world_group
from vllm.model_executor.model_loader.reload.direct import direct_reload_enabled

from raywei.cluster import ray_private
from raywei.common.activity import counted_as_progress
from raywei.compiled.cache import CompileCache
from raywei.contracts.cohort import Cohort
from raywei.contracts.config import RuntimeMode
from raywei.contracts.failures import FailureCode, ResolutionStage, fail
from raywei.contracts.identity import WeightArtifactIdentity
from raywei.contracts.protocols import ArtifactWriter, CoordinationScope
from raywei.contracts.reports import ResolutionOutcome, ResolutionReport
from raywei.integrations.call import LoadCall, LoadContext, OpenedSource
from raywei.integrations.fallback import LoadedModel, load_ordinarily, loaded, loader_errors
from raywei.integrations.files import verified
from raywei.integrations.producers import LoaderProducer
from raywei.integrations.reports import ModelReport
from raywei.integrations.results import LoadResult
from raywei.integrations.vllm import denial, drafts, handover, keys
from raywei.integrations.vllm.options import Options
from raywei.integrations.vllm.rebuilding import ConfigState
from raywei.integrations.vllm.state_delta import DeltaBuilder, require_fit, restore_parcel, unpack
from raywei.runtime.connection import joined
from raywei.runtime.fallback import failure_of
from raywei.runtime.request import ResolveRequest
from raywei.runtime.resolver import Revisions, resolver_for
from raywei.runtime.shared_metadata import metadata_of
from raywei.settings import compiler_folders
from raywei.snapshot.capture import Layout
from raywei.snapshot.moved_weights import MovedWeights
from raywei.snapshot.tree import refusal, walk
from raywei.sources.checkpoint import Checkpoint
from raywei.sources.download_cache import is_copy
from raywei.sources.folder import Folder
from raywei.sources.hub_api import Access
from raywei.sources.mirror import BucketFolder
from raywei.sources.selection import Selection
from raywei.store.labels import SourceName, write_label
from raywei.store.lease import HostWeightLease

if TYPE_CHECKING:
    from raywei.integrations.vllm.loader import RayweiLoader

log = logging.getLogger("vllm.raywei")  # vLLM shows only its own loggers' INFO lines

_SNAPSHOT = re.compile(r"(?P<cache>.+)/models--(?P<repo>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})")
_FORMATS = (
    ("consolidated*.safetensors", "consolidated.safetensors.index.json"),
    ("*.safetensors", "model.safetensors.index.json"),
    ("pytorch_model*.bin", None),
)


class EngineLoad:
    """One rank's load. It builds one model, which the producer or the fallback reads and processes at most once.

    Only a failed restore leaves it in an unknown state. All ranks then drop it, and the default loader builds another.
    """

    def __init__(self, loader: RayweiLoader, options: Options, vllm_config: Any, model_config: Any) -> None:
        self._loader, self._options, self._vllm, self._config = loader, options, vllm_config, model_config
        self._device = torch.device(vllm_config.load_config.device or vllm_config.device_config.device)
        self._resolver, self._context = resolver_for(options.settings, None, "vllm"), LoadContext(options.settings)
        self._call = LoadCall(type(loader), options.raywei_source or model_config.model, (), {})
        self._is_draft = drafts.is_draft(vllm_config, model_config)
        self._is_read = self._is_processed = False
        self._cache: CompileCache | None = None
        self._report: ModelReport | None = None
        self._model: Any = None
        self._moved: MovedWeights | None = None
        self._node: str | None = None
        self._watch = handover.ReloadWatch()
        self._loaded: Collection[str] | None = None  # the weights that the model says it read
        self._restore_error: str | None = None  # this rank's own
        self._fault: Exception | None = None  # of vLLM's own, after which the model is of no use

    def compile_cache(self) -> CompileCache:
        """Return the engine's compile cache. Fine-tunes share it, and vLLM's own hashes keep configurations apart."""
        name = f"vllm {self._config.architecture} {self._config.dtype} x{self._vllm.parallel_config.world_size}"
        self._cache = CompileCache(
            f"{name} {self._config.get_hidden_size()}", compiler_folders(), self._device, self._options.settings
        )
        return self._cache

    def load_result(self) -> LoadResult:
        outcomes = dict[tuple[str | None, str], ResolutionOutcome]()
        if self._report and self._report.identity:
            outcomes[self._node, self._report.identity.key] = self._report.outcome
        if self._cache and (identity := self._cache.identity):
            outcomes[None, identity.key] = ResolutionOutcome.LOCAL_HIT
        return LoadResult(outcomes, tuple(source.reading() for source in self._context.sources))

    @joined()
    def run(self, load_by_default: Callable[[], Any], prefix: str, worker: Any, downloads: contextlib.ExitStack) -> Any:
        """Return the model. The weights that it downloads from a bucket stay until `downloads` is closed."""
        downloads.push(self._context.downloads)
        try:
            model, self._report, _ = self._run(load_by_default, prefix)
            self._node = ray_private.connected_node()  # a subprocess worker leaves the cluster after this
        finally:
            self._model = self._moved = None  # the worker keeps this object, and may replace its model
        self._watch.install(model, None if self._is_draft else worker)  # a worker reloads only its target
        return model

    def _run(self, load_by_default: Callable[[], Any], prefix: str) -> LoadedModel:
        resolver, started = self._resolver, time.monotonic()
        if self._options.settings.mode is RuntimeMode.DISABLED:
            return self._fall_back(resolver.attempts.conclude(None).report, load_by_default)
        if obstacle := self._obstacle():
            return self._fall_back(resolver.give_up(refusal(obstacle)), load_by_default)
        if (group := drafts.loading_group() if self._is_draft else get_world_group()).world_size > 1:
            resolver.cohort = Cohort.from_process_group(group.cpu_group)
        configs = ConfigState(self._vllm, self._config)
        with self._device:
            self._model = self._loader.create_model(vllm_config=self._vllm, model_config=self._config, prefix=prefix)
        resolution = resolver.resolve(self._config.architecture, self._make_request)
        if self._fault is not None:
            raise self._fault
        report, lease = resolution.report, resolution.lease
        if lease is None:
            return self._fall_back(report, self._finish)
        self._moved = None
        with lease:
            self._write_label(lease.identity)
            failed = self._on_all_ranks("restore", functools.partial(self._restore, lease))
        # After a vote of its own, since post-processing may hold collectives that all ranks must enter.
        if failed := failed or self._on_all_ranks("post-process", self._process_restored):
            return self._start_over(failed, lease.identity, configs, load_by_default)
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
            "direct reloading needs to watch the default loader": direct_reload_enabled(),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def _make_request(self, revisions: Revisions) -> ResolveRequest:
        (config, store), model = self._resolver.open(), self._model
        with loader_errors():
            if getattr(model, "secondary_weights", None) or getattr(model, "allow_patterns_overrides", None):
                raise refusal("its weights are not in the usual files")
            self._capture_point = keys.capture_point_for(model, self._config, self._device, self._options.stage)
            name, revision, cache = self._config.model, self._config.revision, self._vllm.load_config.download_dir
            if self._options.raywei_source:
                name = self._options.raywei_source
            elif found := _hub_snapshot(name):  # which vLLM puts in a Hub id's place offline, weights or none
                name, revision, cache = found["repo"].replace("--", "/"), found["commit"], found["cache"]
            source = OpenedSource(
                self._context, name, metadata_of(store), Access(self._config.hf_token, cache), revisions, revision
            )
            self._checkpoint, self._index = checkpoint_in(source.folder)
            if isinstance(source.folder, BucketFolder):
                source.fingerprinted = self._checkpoint.files
                if is_copy(self._config.model):  # which the engine made on its own node alone
                    source.folder.fetch_small()
            identity = keys.identity_of(
                model, self._vllm, self._config, self._device, self._capture_point, self._checkpoint.fingerprint()
            )
        denial.require_not_denied(store, identity)
        scope = CoordinationScope.GROUP_COHORT if self._resolver.cohort else CoordinationScope.SINGLE_PROCESS
        shared_config = {"the checkpoint's fingerprint": identity.source.fingerprint[:16]}
        producer = _EngineProducer(identity, store, scope, self._record)
        named = SourceName(self._checkpoint.label, self._checkpoint.commit)
        return ResolveRequest(
            config, store, identity, producer, shared_config=shared_config, revisions=source.revisions, source=named
        )

    def _record(self, writer: ArtifactWriter) -> Layout:
        model, checkpoint, loader = self._model, self._checkpoint, self._loader
        outline = [submodule.outline for submodule in walk(model)]
        builder = DeltaBuilder(model, drafts.optional_weights(model) if self._is_draft and not self._is_read else ())
        with verified(checkpoint.folder, checkpoint.files, self._index) as folder:
            with loader.reading_from(self._config.model, folder):
                self._read()
            ours = {os.path.realpath(os.path.join(folder, name)) for name in checkpoint.files}
            try:
                builder.record_reading(self._loaded)
            finally:  # the other ranks may be in one of its collectives
                if self._capture_point == keys.PROCESSED:
                    self._process()
        if {os.path.realpath(path) for path in loader.files_read} != ours:
            raise refusal("its loader chooses other files than raywei expects")
        if [submodule.outline for submodule in walk(model)] != outline:
            raise refusal("its loader replaces modules")
        capture, loader_info = builder.pack()
        if self._device.type == "cpu" and not self._keeps_pointers():
            self._moved = MovedWeights(builder.unviewed_parameters())
        capture.write(writer, self._moved)
        return capture.layout | {"notes": loader_info}

    def _write_label(self, identity: WeightArtifactIdentity) -> None:
        """Name the artifact. A hit does so if it has no name, since the producer may have been interrupted."""
        form = f"{self._config.dtype}".removeprefix("torch.") + f", vLLM {self._capture_point}"
        form += " draft" if self._is_draft else ""
        paths = self._resolver.open()[1].domain.paths
        write_label(
            paths, identity, self._checkpoint.label, form, replace=self._is_read, commit=self._checkpoint.commit
        )

    def _restore(self, lease: HostWeightLease) -> None:
        parcel, loader_info = restore_parcel(lease)
        require_fit(self._model, loader_info)
        if not self._is_read or self._device.type == "cpu":  # a producer's device has the weights already
            unpack(self._model, parcel, loader_info, self._device)
        handover.require_restored(self._model, parcel, loader_info)
        if not self._keeps_pointers():
            self._watch.record_shared(parcel)
        if not self._is_read:
            self._loader.adopt_quantised_layers(self._model)

    def _keeps_pointers(self) -> bool:
        """Whether its kernels may keep bare pointers to scales, whose memory must then stay."""
        return bool(self._config.quantization) and keys.packs_weights(self._device)

    def _process_restored(self) -> None:
        again = self._capture_point == keys.PROCESSED
        if not self._is_processed:
            with handover.leaving_weights_alone(self._model) if again else contextlib.nullcontext():
                self._loader.process(self._model, self._config, self._device, again=again)

    def _on_all_ranks(self, verb: str, step: Callable[[], None]) -> ResolutionReport | None:
        """All ranks must call this. If the step fails on any, all get a report with the same cause."""

        def attempt(_: Revisions) -> Revisions:
            try:
                progress = counted_as_progress("Restoring the model", children=True)  # compilers are subprocesses
                with progress if self._resolver.cohort else contextlib.nullcontext():
                    step()
                return {}
            except Exception as fault:
                log.info("raywei could not %s the cached weights:\n%s", verb, traceback.format_exc())
                self._restore_error = f"Could not {verb} the cached weights: {type(fault).__name__}: {fault}"
            # Only text leaves the handler, since a traceback would keep the model and the lease alive.
            code = FailureCode.RESTORE_COMMIT_FAILED
            raise fail(ResolutionStage.RESTORATION, code, self._restore_error, retryable=True)

        return self._resolver.agree((self._config.architecture, verb), attempt)

    def _start_over(
        self,
        report: ResolutionReport,
        identity: WeightArtifactIdentity,
        configs: ConfigState,
        load_by_default: Callable[[], Any],
    ) -> LoadedModel:
        if self._restore_error and (error := failure_of(report)).failure.code is FailureCode.PRODUCTION_TIMEOUT:
            # The others wait in a collective that this rank never entered, and a new load would pair up with it.
            message = f"{self._restore_error}. The other ranks cannot be told: {error}"
            raise fail(ResolutionStage.RESTORATION, FailureCode.RESTORE_COMMIT_FAILED, message)
        configs.discard(self._model)
        self._model = None
        self._loader.free_memory()
        result = self._fall_back(report, load_by_default)
        if self._restore_error:  # only now is it known that the fault was not the engine's, such as too little memory
            denial.deny(self._resolver.open()[1], identity, self._restore_error.rstrip(".") + ".")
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
            self._loaded = self._step(functools.partial(self._loader.read, self._model, self._config))
            self._is_read = True

    def _process(self) -> None:
        if not self._is_processed:
            self._step(functools.partial(self._loader.process, self._model, self._config, self._device))
            self._is_processed = True

    def _step(self, step: Callable[[], Any]) -> Any:
        try:
            return step()
        except Exception as fault:
            self._fault = fault
            raise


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
        return self._record(writer)


def _hub_snapshot(path: str) -> re.Match[str] | None:
    """Parse a path in the Hub's cache. Serve LLM lays out bucket downloads in the same way, but with no blobs."""
    found = _SNAPSHOT.fullmatch(path)
    return found if found and found["commit"].strip("0") and os.path.isdir(f"{path}/../../blobs") else None


def checkpoint_in(folder: Folder) -> tuple[Checkpoint, list[str]]:
    """Return the files that vLLM would read, and their index if there is one. vLLM reads every tensor in them."""
    names = folder.listing()[0]
    for pattern, index in _FORMATS:
        if found := sorted(name for name in fnmatch.filter(names, pattern) if not name.startswith(".")):
            indexes = [index] if index and index in names else []
            if indexes:
                found = Checkpoint(folder.label, folder, Selection(index, [])).files
            return Checkpoint(folder.label, folder, Selection(None, found)), indexes
    raise refusal(f"{folder.label} holds no safetensors file or pytorch_model.bin")
