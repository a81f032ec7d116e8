"""A diffusers pipeline: each of its models through the cache, and the rest by diffusers itself."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import diffusers
import torch
from diffusers.pipelines.pipeline_loading_utils import ALL_IMPORTABLE_CLASSES, get_class_obj_and_candidates

from raywei.contracts.config import RuntimeMode
from raywei.contracts.failures import HostWeightError, bad_source
from raywei.integrations.ambient import default_arithmetic
from raywei.integrations.call import LoadCall, LoadContext
from raywei.integrations.fallback import LoadedModel, as_reported, load_ordinarily, loaded, loader_errors
from raywei.integrations.huggingface.fusing import require_lora_support
from raywei.integrations.huggingface.lora import Adapter, open_all
from raywei.integrations.huggingface.model_load import CachedLoad
from raywei.integrations.huggingface.pipeline_lora import ComponentAdaptation, PipelineMerge
from raywei.integrations.library import Library, library_of, require_usual_loader
from raywei.integrations.recipes import describe_model, describe_pipeline, record_recipe
from raywei.integrations.reports import combined
from raywei.memory.heap import release_memory
from raywei.runtime.resolver import Revisions, resolver_for
from raywei.runtime.shared_metadata import metadata_of
from raywei.snapshot.origin import ModelOrigin, record_origin
from raywei.snapshot.tree import refusal

INDEX = "model_index.json"

_Pipeline: Any = diffusers.DiffusionPipeline
_NOT_CACHED = ("custom_pipeline", "load_connected_pipeline", "use_onnx", "use_flashpack")
_PASSED_ON = (
    *("token", "cache_dir", "local_files_only", "force_download", "proxies", "revision"),
    *("device_map", "max_memory", "low_cpu_mem_usage", "use_safetensors"),
)
_SMALL_FILES = (".json", ".txt", ".model", ".jinja")


class PipelineLoad:
    def __init__(self, call: LoadCall, context: LoadContext, adapters: Sequence[Adapter] = ()) -> None:
        # These say which model an adapter is for, as in load_lora_weights(load_into_transformer_2=True).
        options = {name: value for name, value in call.kwargs.items() if adapters and name.startswith("load_into_")}
        self._lora_options = {name: value for name, value in options.items() if value}
        self._call, self._context, self._adapters = call.changed(*options), context, adapters
        self._resolver = resolver_for(context.settings, context.cohort, "from_pretrained")
        self._merge: PipelineMerge | None = None
        self._source: tuple[str, str | None] = call.label, None  # and its commit
        self.models: dict[str, LoadedModel] = {}

    def run(self) -> LoadedModel:
        with self._call.unintercepted():
            made = self._run()
        record_origin(made.result, ModelOrigin(None, self._context.settings, self._context.cohort))
        source, commit = self._source
        call = self._call.changed(**self._lora_options, **({"revision": commit} if commit else {}))
        record_recipe(made.result, recipe := describe_pipeline(made.result, call, self._adapters))
        for name, model in recipe.models.items() if self._adapters and not self.models else ():
            # The ordinary load has merged the adapters, into any of them.
            own = LoadCall(type(model()), call.source, (), {"subfolder": name})
            record_recipe(model(), describe_model(model(), own, adapters=None))
        return loaded(made.result, dataclasses.replace(made.report, source=source, revision=commit))

    def _run(self) -> LoadedModel:
        resolver, call = self._resolver, self._call
        disabled = self._context.settings.mode is RuntimeMode.DISABLED
        failed = resolver.attempts.conclude(None).report if disabled else resolver.agree(call.subject, self._open)
        if not failed:
            self._load_models()
            try:
                pipeline = self._assemble()
            except HostWeightError as error:
                failed = resolver.give_up(error)
            else:
                return self._hand_over(pipeline)
            self.models.clear()
            release_memory()  # their device may not have room for the ordinary load too
        return load_ordinarily(failed, call, self._context, resolver.cohort, self._load_ordinarily)

    def _load_models(self) -> None:
        """Load the adapted models first. Merging loads a whole pipeline, which should be alone in memory."""
        if merge := self._merge:
            whole = self._call.at_revisions(self._revisions).changed(**self._lora_options)
            again = functools.partial(_load, whole, self._adapters)
            for name in merge.names:
                adaptation = ComponentAdaptation(merge, name)
                self.models[name] = CachedLoad(*self._calls[name], self._context, adaptation, again).run()
            merge.close()
        for name, (call, library) in self._calls.items():
            if name not in self.models:
                self.models[name] = CachedLoad(call, library, self._context).run()

    def _assemble(self) -> Any:
        models = {name: model.result for name, model in self.models.items()}
        call = self._call.at(self._folder).changed("variant", **models)
        with loader_errors():
            # The base class would ignore a given model whose argument has a default, and read it again.
            pipeline = (dataclasses.replace(call, cls=self._kind) if call.cls is _Pipeline else call).run()
        if dropped := _dropped(pipeline, models):
            raise refusal(f"{type(pipeline).__name__} does not keep the {dropped[0]} that it is given")
        pipeline.register_to_config(_name_or_path=self._call.name)
        return pipeline

    def _hand_over(self, pipeline: Any) -> LoadedModel:
        """Report on the models that the pipeline kept. Its constructor may drop some, or copy weights."""
        names = sorted(self.models.keys() & _components(type(pipeline)))
        self.models = {name: as_reported(self.models[name], self._calls[name][0], self._context) for name in names}
        return loaded(pipeline, combined({name: model.report for name, model in self.models.items()}))

    def _open(self, revisions: Revisions) -> Revisions:
        """Do all that can fail on one member alone, including the small files' download, before the cohort's vote."""
        call, store = self._call, self._resolver.open()[1]
        for name in _NOT_CACHED:
            if call.kwargs.get(name):
                raise refusal(f"{name} is given")
        if call.kwargs.get("device_map") == "balanced":
            raise refusal("its device_map is balanced, and not one device")
        with loader_errors():
            source = call.changed("subfolder").open(self._context, metadata_of(store), revisions)
            self._source = source.folder.label, source.folder.commit
            if not source.folder.has(INDEX):
                raise bad_source(f"{source.folder.label} has no {INDEX}, so it is not a pipeline.")
            index, (files, subfolders) = source.folder.read_json(INDEX), source.folder.listing()
            self._kind = self._class_of(index)
            parts = sorted(_components(self._kind) - call.kwargs.keys())
            parts = [name for name in parts if isinstance(index.get(name), list) and index[name][0]]
            self._folder = source.folder.fetch([])
            self._calls = self._model_calls(call.at_revisions(source.revisions), index, parts, subfolders)
            source.fetched = [INDEX, *(name for name in parts if name not in self._calls)]
            if any(name not in subfolders for name in parts):  # an early layout, with everything in one folder
                source.fetched += [name for name in files if name.endswith(_SMALL_FILES)]
            source.folder.fetch(source.fetched)
            self._revisions = source.revisions
            if not self._adapters:
                return source.revisions
            metadata = metadata_of(store)
            revisions = source.revisions | open_all(self._adapters, metadata, revisions)
            load_base = functools.partial(_load_base, call.at_revisions(source.revisions), self._context)
            self._merge = PipelineMerge(self._adapters, self._lora_options, self._kind, load_base)
            passed = {name for name, part in call.kwargs.items() if isinstance(part, torch.nn.Module)}
            self._merge.choose_models(metadata, self._calls, passed)
            return revisions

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
        self, call: LoadCall, index: dict[str, Any], parts: list[str], subfolders: list[str]
    ) -> dict[str, tuple[LoadCall, Library]]:
        """Return the `from_pretrained` call that diffusers would make for each model."""
        given, calls = call.kwargs, {}
        dtype = given.get("dtype") if given.get("dtype") is not None else given.get("torch_dtype")
        if not isinstance(dtype, dict | torch.dtype | None):
            dtype = torch.float32
        variant = given.get("variant")
        varied = [name for name in subfolders if variant and name in index and self._has_variant(call, name)]
        if variant and not varied:
            raise refusal(f"none of its models has the variant {variant}")
        for name in parts:
            if (library := library_of(kind := component_class(index, name))) is None:
                if name in varied:  # diffusers reads it during `_assemble`, which cannot pass the variant on
                    raise refusal(f"its {name} has the variant {variant}, and is of a class that raywei does not cache")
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
            model_call = LoadCall(kind, path if is_local else call.source, (), options, path, settings=call.settings)
            calls[name] = model_call.changed(variant=variant) if name in varied else model_call, library
        if not calls:
            raise refusal("it has no model left to load")
        return calls

    def _has_variant(self, call: LoadCall, name: str) -> bool:
        source = call.changed(subfolder=name).open(self._context.for_base(), metadata_of(self._resolver.store), {})
        return any(file.partition(".")[2].startswith(call.kwargs["variant"]) for file in source.folder.listing()[0])

    def _load_ordinarily(self) -> Any:
        call = self._call.at_revisions(self._resolver.revisions)
        with default_arithmetic():
            pipeline = call.run()
            optional = {name: call.kwargs[name] for name in call.kwargs.keys() & pipeline._optional_components}
            if call.cls is _Pipeline and _dropped(pipeline, optional):  # as in `_assemble`
                call, pipeline = dataclasses.replace(call, cls=type(pipeline)), None
                release_memory()
                pipeline = call.run()
        for adapter in self._adapters:
            require_lora_support(type(pipeline))
            adapter.merge_into_pipeline(pipeline, self._lora_options)
        return pipeline


def _load_base(call: LoadCall, context: LoadContext) -> tuple[LoadedModel, Mapping[str, LoadedModel]]:
    base = PipelineLoad(call, context.for_base())
    return base.run(), base.models


def _load(call: LoadCall, adapters: Sequence[Adapter], context: LoadContext) -> None:
    PipelineLoad(call, context, adapters).run()


def _components(kind: Any) -> set[str]:
    return set(kind._get_signature_keys(kind)[0])


def _dropped(pipeline: Any, given: Mapping[str, Any]) -> list[str]:
    """The components among `given` that the pipeline takes, and yet does not hold."""
    taken = sorted(given.keys() & _components(type(pipeline)))
    return [name for name in taken if getattr(pipeline, name, None) is not given[name]]


def component_class(index: dict[str, Any], name: str) -> Any:
    library, class_name = index[name]
    is_pipeline_module = hasattr(diffusers.pipelines, library)
    if library not in ("diffusers", "transformers") and not is_pipeline_module:
        return object  # remote code, perhaps, which diffusers has to vet
    found = get_class_obj_and_candidates(
        library, class_name, ALL_IMPORTABLE_CLASSES, diffusers.pipelines, is_pipeline_module
    )
    return found[0]
