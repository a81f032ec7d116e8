"""Loading one model through the cache.

The library's loader runs on a stub folder. In the hook, the empty model gives the key, and the artifact
is resolved and restored into it. On a miss, the elected producer runs the same loader on the real files.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any, Protocol

import torch

from raywei.contracts.cohort import Cohort
from raywei.contracts.config import RuntimeMode
from raywei.contracts.failures import HostWeightError, bad_argument
from raywei.contracts.identity import AdaptationIdentity, WeightArtifactIdentity
from raywei.contracts.parallel import served_tp_size
from raywei.contracts.reports import HostWeightResolution, ResolutionReport
from raywei.contracts.text import plain
from raywei.device.copier import is_host
from raywei.integrations.ambient import default_arithmetic, default_modes
from raywei.integrations.call import LoadCall, LoadContext, model_in
from raywei.integrations.fallback import LoadedModel, as_reported, load_ordinarily, loaded, loader_errors
from raywei.integrations.files import ModelFiles
from raywei.integrations.keys import identity_of
from raywei.integrations.library import EmptyModel, LeaveLoader, Library, LoaderHook, Meshes, Ranks, loader_lock
from raywei.integrations.meta_init import MetaInitMode
from raywei.integrations.patches import require_real_parameters
from raywei.integrations.producers import LoaderProducer, PretrainedProducer
from raywei.integrations.recipes import describe_model, record_recipe
from raywei.integrations.reports import ModelReport
from raywei.integrations.serving import serving
from raywei.memory.heap import release_memory, trim_heap
from raywei.memory.openmp import single_threaded_if_forked
from raywei.runtime.cluster_store import ClusterStore
from raywei.runtime.request import ResolveRequest
from raywei.runtime.resolver import Revisions, report_bad_input, resolver_for
from raywei.runtime.shared_metadata import metadata_of
from raywei.settings import Settings
from raywei.snapshot.discarding import discard_weights
from raywei.snapshot.moved_weights import MovedWeights
from raywei.snapshot.origin import ModelOrigin, record_origin
from raywei.snapshot.restore import ModelRestorer, RestorePlan
from raywei.snapshot.tree import refusal
from raywei.snapshot.values import decode
from raywei.sources.folder import Folder
from raywei.store.labels import SourceName, write_label
from raywei.store.lease import HostWeightLease, format_metadata_of
from raywei.store.metadata_cache import MetadataCache


class Adaptation(Protocol):
    """Something that is merged into the base model."""

    def open(self, metadata: MetadataCache, revisions: Revisions) -> Revisions: ...

    def identity(self) -> AdaptationIdentity: ...

    def producer(
        self, identity: WeightArtifactIdentity, empty: EmptyModel, store: ClusterStore, base: LoadCall
    ) -> LoaderProducer:
        """Return the producer of the merged model."""

    def merge_into_shards(self, base: LoadCall, identity: WeightArtifactIdentity | None, model: Any) -> None:
        """Merge into a rank's part of a model. `identity` is that of the artifact that it is to become, if any."""

    def load_ordinarily(self, base: LoadCall) -> Any: ...


class CachedLoad:
    """One model's load. `again` repeats the enclosing load, where `adaptation` must not be kept for a later wake."""

    def __init__(
        self,
        call: LoadCall,
        library: Library,
        context: LoadContext,
        adaptation: Adaptation | None = None,
        again: Callable[[LoadContext], object] | None = None,
    ) -> None:
        self._again = again
        self._call, self._library, self._context, self._adaptation = call, library, context, adaptation
        self._resolver = resolver_for(context.settings, context.cohort, "from_pretrained")
        self._building, self._cleanup = MetaInitMode(), contextlib.ExitStack()
        self._ranks, self._has_produced, self._has_copied = Ranks(None, 1), False, False
        self._producer: LoaderProducer | None = None
        self._resolution: HostWeightResolution | None = None
        self._plan: RestorePlan | None = None
        self._empty: EmptyModel | None = None
        self._opened: ModelFiles | None = None
        self._folder: Folder | None = None

    def run(self) -> LoadedModel:
        try:
            with self._call.unintercepted(), self._cleanup:
                return self._record(self._run())
        finally:
            vars(self).clear()  # its callbacks form cycles, which would keep a deleted model's memory and lease

    def _run(self) -> LoadedModel:
        if self._context.settings.mode is RuntimeMode.DISABLED:
            return self._fall_back(self._resolver.attempts.conclude(None).report)
        if failed := self._meet() or self._resolver.agree(self._call.subject, self._open):
            return self._fall_back(failed)
        try:
            result = self._load_on_stub()
        except LeaveLoader:
            result = self._own_model()
        except HostWeightError as error:
            if self._resolution is None:
                self._resolve(functools.partial(_raise, error))  # so that the cohort hears of it
            elif self._resolver.cohort is None:
                self._resolution = HostWeightResolution(self._resolver.give_up(error))
            else:
                raise  # after the verdict, this member must not take another path than the rest
        assert self._resolution is not None
        report, lease = self._resolution.report, self._resolution.lease
        if lease is None:
            return self._fall_back(report)
        return self._conclude(result, report, lease)

    def _record(self, made: LoadedModel) -> LoadedModel:
        """Note the source in the report, and all that an update needs to repeat this load."""
        folder, identity, empty = self._folder, made.report.identity, self._empty
        source, commit = (folder.label, folder.commit) if folder else (self._call.label, None)
        recipe = describe_model(
            model_in(made.result),
            self._call.changed(revision=commit) if commit else self._call,
            adapters=getattr(self._adaptation, "adapters", None) if self._adaptation else (),
            saved_config=self._opened and self._opened.config,
            fingerprint=identity and identity.source.fingerprint,
            meshes=Meshes(empty.mesh, empty.distribution) if identity and empty and empty.mesh is not None else None,
        )
        record_recipe(model_in(made.result), recipe)
        return loaded(made.result, dataclasses.replace(made.report, source=source, revision=commit), made.layout)

    def _meet(self) -> ResolutionReport | None:
        """Make the ranks that load together a cohort, even if the caller gave none. Returns a report on failure."""
        given = self._context.cohort
        try:
            with loader_errors():
                ranks = self._library.ranks(self._call)
            self._ranks = ranks or self._ranks
            if ranks and given is None:
                self._resolver.cohort = Cohort.from_process_group(ranks.group)
        except HostWeightError as error:
            report_bad_input(given, error, self._context.settings.root, self._context.settings.mode)
            return self._resolver.give_up(error)
        return None

    def _open(self, revisions: Revisions) -> Revisions:
        if cohort := self._resolver.cohort:
            _require_fit(cohort, self._ranks)
        require_real_parameters()
        if self._adaptation and self._ranks.is_sharded:
            raise refusal("lora is not merged into a model that is split by FSDP or by experts")
        store = self._resolver.open()[1]
        with loader_errors():
            source = self._call.open(self._context, metadata_of(store), revisions)
            self._folder = source.folder
            self._opened = self._files = ModelFiles(source, self._call, self._library)
            # Here, since a rank that failed to start its loader would miss the loader's collectives.
            self._stub = self._cleanup.enter_context(self._files.stub())
            return source.revisions | (self._adaptation.open(metadata_of(store), revisions) if self._adaptation else {})

    def _load_on_stub(self) -> Any:
        folder, files = self._stub, self._files
        with loader_errors():
            try:
                result = files.run_on_stub(
                    LoaderHook(
                        folder, files, self._resolve_and_restore, self._context.meshes, self._building, torch.float32
                    )
                )
            except LeaveLoader:
                if self._plan is None or self._resolution is None or self._resolution.lease is None:
                    raise
                saved = decode(self._plan.layout["notes"]["dtype"])
                result = files.run_on_stub(
                    LoaderHook(folder, files, self._restore_again, self._empty, MetaInitMode(), saved)
                )
            self._library.rename(model_in(result), folder, self._call)
        return result

    def _resolve_and_restore(self, empty: EmptyModel) -> None:
        self._empty = empty
        with loader_lock.given_up():
            lease = self._resolve(lambda: self._make_request(empty))
        if lease is None or self._own_model() is not None:
            self._plan = None
            raise LeaveLoader
        self._plan = self._plan or self._plan_restore(empty, lease)
        if empty.dtype_is_guessed and decode(self._plan.layout["notes"]["dtype"]) != empty.dtype:
            raise LeaveLoader
        _restore(empty, self._plan)

    def _restore_again(self, empty: EmptyModel) -> None:
        assert self._resolution is not None
        assert self._resolution.lease is not None
        _restore(empty, self._plan_restore(empty, self._resolution.lease))

    def _resolve(self, request: Callable[[], ResolveRequest]) -> HostWeightLease | None:
        def prepare(_: Revisions) -> ResolveRequest:
            with loader_errors():
                return request()

        self._resolution = self._resolver.resolve(self._call.subject, prepare)
        return self._resolution.lease

    def _make_request(self, empty: EmptyModel) -> ResolveRequest:
        (config, store), files, adaptation = self._resolver.open(), self._files, self._adaptation

        def identify(empty_model: EmptyModel) -> WeightArtifactIdentity:
            adapted = adaptation.identity() if adaptation else AdaptationIdentity()
            return identity_of(empty_model, self._call, self._library, files.checkpoint.fingerprint, adapted)

        identity = identify(empty)
        if adaptation is None or empty.mesh is not None:
            self._producer = PretrainedProducer(identity, empty, store, self._call, self._library, files, identify)
            self._producer.moved = MovedWeights() if _is_shared(empty) and not self._ranks.is_split else None
            if adaptation is not None:
                base = self._call.at_revisions(files.source.revisions)
                self._producer.after_reading = functools.partial(adaptation.merge_into_shards, base, identity)
        else:
            base = self._library.prepare(self._call.at_revisions(files.source.revisions), None)
            self._producer = adaptation.producer(identity, empty, store, base)
        self._producer.before_loading = self._building.rewind
        request = ResolveRequest(
            config, store, identity, self._producer, shared_config={"tp_size": self._ranks.tp_size}
        )
        request.source = SourceName(files.checkpoint.label, files.checkpoint.commit)
        request.accept = functools.partial(self._accept, empty)
        if empty.mesh is not None:
            request.shared_config |= {
                "the checkpoint's fingerprint": identity.source.fingerprint[:16],
                "dtype": identity.representation.dtype,
                "quantization_config": identity.representation.metadata.encoded.decode(),
                "lora": f"{identity.adaptation.fingerprint!s:.16} {identity.adaptation.metadata.encoded.decode()}",
                "the model": identity.component.metadata.encoded.decode(),
            }
        return request

    def _own_model(self) -> Any:
        """Return what this process produced if that is on a device, where a restore would only copy it again."""
        result = self._producer.result if self._producer and not self._ranks.is_split else None
        return None if result is None or self._empty is None or _is_shared(self._empty) else result

    def _accept(self, empty: EmptyModel, lease: HostWeightLease) -> None:
        if self._own_model() is None:
            self._plan_restore(empty, lease)

    def _plan_restore(self, empty: EmptyModel, lease: HostWeightLease) -> RestorePlan:
        self._plan = None  # a plan holds a copy on the device, which may not have room for two
        if not _is_shared(empty):
            self._has_copied = True
            self._drop_own_copy()
        self._plan = ModelRestorer(device=empty.devices, mesh=empty.mesh).plan_restore(empty.model, lease)
        return self._plan

    def _drop_own_copy(self, returned: Any = None) -> None:
        if self._producer is not None and self._producer.result is not None:
            if (is_serving := serving.get() is not None) and self._producer.result is not returned:
                discard_weights(model_in(self._producer.result))
            self._producer.result, self._producer.moved, self._has_produced = None, None, True
            trim_heap() if is_serving else release_memory()

    def _conclude(self, result: Any, report: ResolutionReport, lease: HostWeightLease) -> LoadedModel:
        identity, store = lease.identity, self._resolver.open()[1]
        layout = self._plan.layout if self._plan else format_metadata_of(lease)
        regions = lease.mapped_regions if self._plan and not self._has_copied else ()
        lease.close()  # the model's tensors keep the hold, if they are still over it
        self._drop_own_copy(result)
        # On a hit too, since the load that produced it may have been interrupted before this.
        name, commit = self._files.checkpoint.label, self._files.checkpoint.commit
        write_label(store.domain.paths, identity, name, _form(identity), replace=self._has_produced, commit=commit)
        unused = layout["notes"]["unexpected"]
        if unused and not self._has_produced:  # as the library says when it reads them
            message = "%d weights of %s were not used by %s, such as %s."
            logging.getLogger(self._library.name).warning(
                message, len(unused), plain(self._call.label), identity.component.name, plain(unused[0])
            )
        self._library.finish(model_in(result), self._call)
        again = self._again or functools.partial(
            _load, self._call.at_revisions(self._files.source.revisions), self._library, self._adaptation
        )
        settings = self._context.settings
        produce = functools.partial(_produce, again, settings)
        record_origin(
            model_in(result), ModelOrigin(identity, settings, self._resolver.cohort, produce, regions=regions)
        )
        told = ModelReport(report.outcome, lease.carrier, None, identity, report.attempts)
        return as_reported(loaded(result, told, layout), self._call, self._context)

    def _fall_back(self, report: ResolutionReport) -> LoadedModel:
        ordinary = load_ordinarily(report, self._call, self._context, self._resolver.cohort, self._load_ordinarily)
        record_origin(model_in(ordinary.result), ModelOrigin(None, self._context.settings, self._resolver.cohort))
        return ordinary

    def _load_ordinarily(self) -> Any:
        call = self._call.at_revisions(self._resolver.revisions)
        if (result := self._salvage()) is None:
            self._building.rewind()
            if self._adaptation is None:
                with default_arithmetic():
                    return call.run()
            result = self._adaptation.load_ordinarily(self._library.prepare(call, None))
        self._library.finish(model_in(result), call)
        return result

    def _salvage(self) -> Any:
        """Return the producer's own model if it can serve as the fallback, and free every other copy."""
        # The ranks of a split model all load again, since that makes collective calls and some may have no result.
        result = self._producer.result if self._producer and not self._ranks.is_split else None
        if result is not None and self._producer and self._producer.moved:
            self._producer.moved.move_back()
        self._plan = self._empty = self._producer = None
        if self._has_copied:
            release_memory()
        return result


def _require_fit(cohort: Cohort, ranks: Ranks) -> None:
    if parallel := cohort.parallel:
        planned = parallel.tensor_parallel_size if ranks.is_sharded else served_tp_size(parallel, 1, "from_pretrained")
        if planned != ranks.tp_size:
            raise bad_argument(
                f"The cohort's tensor_parallel_size is {planned}, but the arguments ask for {ranks.tp_size}."
            )
    if cohort.size % (size := ranks.tp_size * ranks.dp_size):
        kind = "ranks" if ranks.is_sharded else "TP ranks"
        raise bad_argument(f"The cohort has {cohort.size} members, but all {size} {kind} must be among them.")


def _is_shared(empty: EmptyModel) -> bool:
    """Whether its weights stay on the host, and are not copied to a device."""
    return is_host(empty.device) if empty.device else torch.get_default_device().type == "cpu"


def _load(call: LoadCall, library: Library, adaptation: Adaptation | None, context: LoadContext) -> None:
    CachedLoad(call, library, context, adaptation).run()


def _produce(load: Callable[[LoadContext], object], settings: Settings, cohort: Cohort | None) -> None:
    """Load a model again, only to make its artifact again."""
    context = LoadContext(settings.model_copy(update={"mode": RuntimeMode.REQUIRED}), cohort)
    with torch.random.fork_rng(devices=[]), single_threaded_if_forked(), default_modes(), context.downloads:
        load(context)
    release_memory()


def _restore(empty: EmptyModel, plan: RestorePlan) -> None:
    plan.commit()
    empty.skip_weights(plan.layout["notes"])
    empty.tell_quantizer(plan.layout["notes"].get("quantizer", {}))
    if empty.quantizer and not empty.quantizer.pre_quantized:
        config = getattr(empty.quantizer.quantization_config, "quant_type", None)
        if any(
            getattr(c, "set_inductor_config", False) for c in (config, *getattr(config, "fqn_to_config", {}).values())
        ):
            from torchao.quantization.utils import recommended_inductor_config_setter

            recommended_inductor_config_setter()  # as quantising does; it changes how a GPU multiplies


def _raise(error: HostWeightError) -> Any:
    raise error


def _form(identity: WeightArtifactIdentity) -> str:
    form = identity.representation
    parts = [form.dtype.removeprefix("torch.").replace("-", " "), form.metadata.to_value().get("quantization")]
    return ", ".join(filter(None, [*parts, identity.adaptation.fingerprint and identity.adaptation.kind]))
