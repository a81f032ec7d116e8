"""What an update does for a pipeline beyond its models."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import torch

from raywei.contracts.failures import bad_argument, bad_source
from raywei.integrations.call import LoadCall, LoadContext
from raywei.integrations.fallback import LoadedModel
from raywei.integrations.huggingface.lora_shards import unsplit
from raywei.integrations.huggingface.pipelines import INDEX, PipelineLoad
from raywei.integrations.recipes import describe_pipeline, pipeline_recipe_of, record_recipe
from raywei.integrations.reports import combined, remember, report
from raywei.integrations.updating import checks
from raywei.integrations.updating.gate import CallGate, unwrapped
from raywei.integrations.updating.holding import while_serving
from raywei.integrations.updating.twins import ModelUpdate, NewSource, library_errors, required

log = logging.getLogger("raywei")


class PipelineUpdate:
    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        loaded_from = LoadCall(type(pipeline), pipeline.config.get("_name_or_path") or "", (), {})
        self._recipe = recipe = pipeline_recipe_of(pipeline) or describe_pipeline(pipeline, loaded_from, ())
        models = {name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}
        own = {id(unwrapped(ref())) for ref in recipe.models.values()}
        self._others = [name for name, model in models.items() if id(unwrapped(model)) not in own]
        inherited = {**recipe.call.access._asdict(), "variant": recipe.call.kwargs.get("variant")}
        self.parts = [
            ModelUpdate(unwrapped(models[name]), name, inherited) for name in sorted(models.keys() - {*self._others})
        ]
        if not recipe.adapters and (merged := [part for part in self.parts if part.recipe.adapters is None]):
            raise bad_argument(f"The {merged[0].component} got its lora through another pipeline. Update that one.")
        if not self.parts:
            raise bad_argument(f"None of the models of this {type(pipeline).__name__} came from its own source.")

    def find(self, source: NewSource) -> list[bool]:
        """Check what needs no weights. Returns whether each part already has this source's."""
        if source.options.get("subfolder"):
            raise bad_argument("A pipeline takes no subfolder. Give the folder itself as the source.")
        opened = source.open(call := source.instead_of(self._recipe.call))
        self._call, self._folder = call.at_revisions(opened.revisions), opened.folder
        label, subfolders = opened.folder.label, opened.folder.listing()[1]
        if not (opened.folder.has(INDEX) and isinstance(index := opened.folder.read_json(INDEX), dict)):
            raise bad_source(f"{label} has no {INDEX}, so it is not a pipeline. To update one model, pass that model.")
        if absent := [part.component for part in self.parts if part.component not in subfolders]:
            raise bad_source(f"{label} has no folder {absent[0]}, which the running pipeline needs.")
        self._tokenizers = dict(self._recipe.tokenizers)
        if all(current := [part.find(source) for part in self.parts]):
            return current
        checks.require_same_fields(self._recipe.configs[""], {**index, "_class_name": None}, label)
        for name in sorted({*self._recipe.configs, *self._tokenizers}.intersection(subfolders)):
            folder = source.open(self._call.changed(subfolder=name)).folder
            if name in self._tokenizers:
                running = self._tokenizers[name]
                self._tokenizers[name] = checks.checked_tokenizer(running, folder, folder.label, source.open_old)
            elif folder.has(file := getattr(getattr(self._pipeline, name), "config_name", "config.json")):
                saved = {**folder.read_json(file), "_class_name": None}  # callers choose their own scheduler
                checks.require_same_fields(self._recipe.configs[name], saved, folder.label)
        return current

    def load(self, context: LoadContext, gate: CallGate, parts: Sequence[ModelUpdate]) -> list[LoadedModel]:
        """Load the twins through a pipeline, which merges its adapters."""
        context = dataclasses.replace(required(context), cohort=None)  # the ordinary load hides missing weights
        call = self._call if any(checks.quantized_by(part.model) for part in self.parts) else unsplit(self._call)
        if variant := next(filter(None, (part.variant for part in self.parts)), None):
            call = call.changed(variant=variant)
        given = self._pipeline.components.keys() - {part.component for part in self.parts}
        call = call.changed(**{name: getattr(self._pipeline, name) for name in given})
        load = PipelineLoad(call, context, [adapter.in_context(context) for adapter in self._recipe.adapters])
        with while_serving(gate, computes=True), library_errors(self._folder.label):
            load.run()
        return [load.models[part.component] for part in parts]

    def conclude(self) -> None:
        if self._others:
            message = "raywei.update left the pipeline's %s as it was, since that did not come from its source."
            log.warning(message, " and ".join(self._others))
        pipeline, folder = self._pipeline, self._folder
        record_recipe(pipeline, dataclasses.replace(self._recipe, tokenizers=self._tokenizers))
        pipeline.register_to_config(_name_or_path=self._call.name)
        whole = combined({part.component: report(part.model) for part in self.parts})
        remember(pipeline, dataclasses.replace(whole, source=folder.label, revision=folder.commit))
