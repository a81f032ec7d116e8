"""A diffusers pipeline: each of its models through the cache, and the rest by diffusers itself."""

from __future__ import annotations

import functools
import os
from typing import Any

import diffusers
import torch
from diffusers.pipelines.pipeline_loading_utils import ALL_IMPORTABLE_CLASSES, get_class_obj_and_candidates

from raywei.cluster.store import ClusterStore
from raywei.contracts.config import RuntimeMode
from raywei.contracts.failures import HostWeightError, bad_argument, bad_source
from raywei.contracts.identity import AdaptationIdentity, WeightArtifactIdentity
from raywei.integrations.cached import CachedLoad
from raywei.integrations.call import Call, Setup
from raywei.integrations.fallback import Loaded, blaming_the_loader, fall_back, loaded
from raywei.integrations.library import Library, Skeleton, library_of, require_usual_loader, turn
from raywei.integrations.lora import Adapter, Merged, MergeRecording, before_merging, is_adapted
from raywei.integrations.recording import Recording
from raywei.integrations.reports import combined
from raywei.models.request import memo_of
from raywei.models.whole.lineage import Lineage, note_lineage
from raywei.models.whole.tree import refusal
from raywei.runtime.pursuit import Pins, Pursuit
from raywei.sources.memo import Memo

INDEX = "model_index.json"

_Pipeline: Any = diffusers.DiffusionPipeline
_NOT_CACHED = ("custom_pipeline", "load_connected_pipeline", "use_onnx", "use_flashpack")
_PASSED_ON = (
    *("token", "cache_dir", "local_files_only", "force_download", "proxies", "revision"),
    *("device_map", "max_memory", "low_cpu_mem_usage", "use_safetensors"),
)
_SMALL_FILES = (".json", ".txt", ".model", ".jinja")


class PipelineLoad:
    def __init__(self, call: Call, setup: Setup, adapter: Adapter | None = None) -> None:
        self._call, self._setup, self._adapter = call, setup, adapter
        self._pursuit = Pursuit(setup.settings, setup.cohort, "from_pretrained")
        self._adapted: list[str] = []
        self.models: dict[str, Loaded] = {}

    def run(self) -> Loaded:
        made = self._run()
        note_lineage(made.result, Lineage(None, self._setup.settings, self._setup.cohort))
        return made

    def _run(self) -> Loaded:
        pursuit, call = self._pursuit, self._call
        disabled = self._setup.settings.mode is RuntimeMode.DISABLED
        if failed := pursuit.attempts.conclude(None).report if disabled else pursuit.agree(call.subject, self._open):
            return fall_back(pursuit, failed, call, self._setup, self._load_ordinarily)
        for name, (model_call, library) in self._calls.items():
            adaptation = _ComponentAdaptation(self, name) if name in self._adapted else None
            again = functools.partial(_load, call.pinned(self._pins), self._adapter) if adaptation else None
            self.models[name] = CachedLoad(model_call, library, self._setup, adaptation, again).run()
        models = {name: model.result for name, model in self.models.items()}
        try:
            with blaming_the_loader():
                pipeline = call.at(self._folder).changed("variant", **models).run()
        except HostWeightError as error:
            return fall_back(pursuit, pursuit.give_up(error), call, self._setup, self._load_ordinarily)
        pipeline.register_to_config(_name_or_path=call.name)
        return loaded(pipeline, combined({name: model.report for name, model in self.models.items()}))

    def _open(self, pins: Pins) -> Pins:
        """Everything that can fail on one member alone comes first, the small files' download too."""
        call, store = self._call, self._pursuit.open()[1]
        for name in _NOT_CACHED:
            if call.kwargs.get(name):
                raise refusal(f"{name} is given")
        if call.kwargs.get("device_map") == "balanced":
            raise refusal("its device_map is balanced, and not one device")
        with blaming_the_loader():
            source = call.changed("subfolder").open(self._setup, memo_of(store), pins)
            if not source.folder.has(INDEX):
                raise bad_source(f"{source.folder.label} has no {INDEX}, so it is not a pipeline.")
            index, (files, subfolders) = source.folder.read_json(INDEX), source.folder.listing()
            kind = self._class_of(index)
            parts = sorted({*kind._get_signature_keys(kind)[0], *kind._optional_components} - call.kwargs.keys())
            parts = [name for name in parts if isinstance(index.get(name), list) and index[name][0]]
            self._folder = source.folder.fetch([])
            self._calls = self._model_calls(call.pinned(source.pins), index, parts, subfolders)
            source.fetched = [INDEX, *(name for name in parts if name not in self._calls)]
            if any(name not in subfolders for name in parts):  # an early layout, with everything in one folder
                source.fetched += [name for name in files if name.endswith(_SMALL_FILES)]
            source.folder.fetch(source.fetched)
            self._pins = source.pins
            if self._adapter is None:
                return source.pins
            memo = memo_of(store)
            pins = source.pins | self._adapter.open(memo, pins)
            self._adapted = self._adapted_models(kind, memo)
            return pins

    def _class_of(self, index: dict[str, Any]) -> Any:
        kind = self._call.cls
        if issubclass(kind, _Pipeline):
            require_usual_loader(kind, (_Pipeline,), ["from_pretrained"])
        if kind is _Pipeline or not issubclass(kind, _Pipeline):
            kind = getattr(diffusers, str(index.get("_class_name")), None)
        if kind is None or not isinstance(index.get("_class_name"), str):
            raise refusal("it runs remote code, or is of a class that this diffusers lacks")
        if kind._load_connected_pipes:
            raise refusal("it loads other pipelines too")
        return kind

    def _model_calls(
        self, call: Call, index: dict[str, Any], parts: list[str], subfolders: list[str]
    ) -> dict[str, tuple[Call, Library]]:
        """As diffusers would make them."""
        given, calls = call.kwargs, {}
        dtype = given.get("dtype") if given.get("dtype") is not None else given.get("torch_dtype")
        if not isinstance(dtype, dict | torch.dtype | None):
            dtype = torch.float32
        for name in parts:
            if (library := library_of(kind := component_class(index, name))) is None:
                continue
            options = {option: given[option] for option in _PASSED_ON if given.get(option) is not None}
            options["dtype"] = (
                dtype.get(name, dtype.get("default", torch.float32)) if isinstance(dtype, dict) else dtype
            )
            inner, is_local = [name] * (name in subfolders), os.path.isdir(call.source)
            path = os.path.join(call.source if is_local else self._folder, *inner)
            options |= {"subfolder": name} if inner and not is_local else {}
            if library.name == "diffusers" and given.get("disable_mmap"):
                options["disable_mmap"] = True
            if quantization := given.get("quantization_config"):
                chosen = quantization._resolve_quant_config(is_diffusers=library.name == "diffusers", module_name=name)
                options |= {"quantization_config": chosen} if chosen else {}
            model_call = Call(kind, path if is_local else call.source, (), options, path)
            if (variant := given.get("variant")) and name in subfolders:
                source = model_call.open(self._setup.for_base(), memo_of(self._pursuit.store), {})
                files = source.folder.listing()[0]
                if any(file.partition(".")[2].startswith(variant) for file in files):
                    model_call = model_call.changed(variant=variant)
            calls[name] = model_call, library
        if not calls:
            raise refusal("it has no model left to load")
        if given.get("variant") and not any("variant" in model_call.kwargs for model_call, _ in calls.values()):
            raise refusal(f"none of the models to load has the variant {given['variant']}")
        return calls

    def _adapted_models(self, kind: Any, memo: Memo) -> list[str]:
        """Those that the adapter has weights for. The others stay shared with the plain pipeline."""
        adapter = self._adapter
        assert adapter is not None
        if not hasattr(kind, "lora_state_dict"):
            raise bad_argument(f"{kind.__name__} takes no LoRA. Load its model with lora=, and pass that model in.")
        topic = ("adapted", adapter.identity().fingerprint, kind.__name__, diffusers.__version__)
        if (prefixes := memo.get(*topic)) is None:
            with adapter.file() as path:
                weights = kind.lora_state_dict(os.path.dirname(path), weight_name=os.path.basename(path))
            prefixes = sorted({key.partition(".")[0] for key in (weights[0] if type(weights) is tuple else weights)})
            memo.put(*topic, value=prefixes)
        names = [name for name in kind._lora_loadable_modules if name in prefixes]
        if passed := [name for name in names if self._call.kwargs.get(name) is not None]:
            raise refusal(f"lora changes {passed[0]}, which was passed in")
        if not (names := [name for name in names if name in self._calls]):
            raise bad_argument(f"{adapter.name} has no weights for any model of this {kind.__name__}.")
        self._kind = kind.__name__
        return names

    def adaptation_identity(self, name: str) -> AdaptationIdentity:
        assert self._adapter is not None
        return self._adapter.identity(pipeline=self._kind, part=name, diffusers=diffusers.__version__)

    @functools.cached_property
    def merged(self) -> dict[str, Merged]:
        """diffusers merges only into a whole pipeline, so one merge serves all of its models."""
        base = PipelineLoad(self._call.pinned(self._pins), self._setup.for_base())
        pipeline = base.run().result
        if not base.models.keys() >= set(self._adapted):
            raise refusal("its pipeline cannot be")
        merged = {name: before_merging(base.models[name]) for name in self._adapted}
        if (adapted := self._merge_into(pipeline)) != set(self._adapted):
            raise bad_argument(f"lora has weights for {self._adapted}, but diffusers merged it into {sorted(adapted)}.")
        return merged

    def _load_ordinarily(self) -> Any:
        with turn:
            pipeline = self._call.pinned(self._pursuit.pins).run()
        if self._adapter is not None:
            self._merge_into(pipeline)
        return pipeline

    def _merge_into(self, pipeline: Any) -> set[str]:
        adapter = self._adapter
        assert adapter is not None
        if not hasattr(pipeline, "load_lora_weights"):
            raise bad_argument(f"{type(pipeline).__name__} takes no LoRA. Load its model with lora=, and pass it in.")
        with adapter.file() as path, turn:
            pipeline.load_lora_weights(os.path.dirname(path), weight_name=os.path.basename(path))
        models = {name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}
        if not (adapted := {name for name, model in models.items() if is_adapted(model)}):
            raise bad_argument(f"{adapter.name} has no weights for any model of this {type(pipeline).__name__}.")
        pipeline.fuse_lora(components=sorted(adapted), lora_scale=adapter.scale)
        pipeline.unload_lora_weights()
        return adapted


class _ComponentAdaptation:
    def __init__(self, pipeline: PipelineLoad, name: str) -> None:
        self._pipeline, self._name = pipeline, name

    def open(self, memo: Memo, pins: Pins) -> Pins:
        return {}

    def identity(self) -> AdaptationIdentity:
        return self._pipeline.adaptation_identity(self._name)

    def recording(
        self, identity: WeightArtifactIdentity, empty: Skeleton, store: ClusterStore, base: Call
    ) -> Recording:
        return MergeRecording(identity, empty, store, lambda: self._pipeline.merged[self._name])

    def load_ordinarily(self, base: Call) -> Any:
        return self._pipeline.merged[self._name].base.result


def _load(call: Call, adapter: Adapter | None, setup: Setup) -> None:
    PipelineLoad(call, setup, adapter).run()


def component_class(index: dict[str, Any], name: str) -> Any:
    library, class_name = index[name]
    is_pipeline_module = hasattr(diffusers.pipelines, library)
    if library not in ("diffusers", "transformers") and not is_pipeline_module:
        return object  # remote code, perhaps, which diffusers has to vet
    found = get_class_obj_and_candidates(
        library, class_name, ALL_IMPORTABLE_CLASSES, diffusers.pipelines, is_pipeline_module
    )
    return found[0]
