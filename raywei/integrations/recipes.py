"""How each model and pipeline was loaded, so that `raywei.update` can load another source in the same way."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import xxhash

from raywei.contracts.failures import HostWeightError
from raywei.integrations.call import LoadCall
from raywei.integrations.compatibility import tokenizer_files
from raywei.integrations.huggingface.lora_shards import is_split
from raywei.integrations.library import Meshes

if TYPE_CHECKING:
    from raywei.integrations.huggingface.lora import Adapter


class TokenizerRecord(NamedTuple):
    """The tokenizer beside a model's weights. It is read only once an update needs it."""

    call: LoadCall  # whose source, revision and subfolder say where it is
    digests: Mapping[str, str] | None = None  # of a local folder, which may be overwritten before that
    files: Mapping[str, bytes] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """Nothing in it may refer to the model, which would then never be freed."""

    call: LoadCall  # of the first load
    config: Mapping[str, Any]  # as the load left it, since callers change their model's
    tokenizer: TokenizerRecord
    adapters: Sequence[Adapter] | None = ()  # None if they were merged through its pipeline
    saved_config: Mapping[str, Any] | None = None
    fingerprint: str | None = None
    variant: str | None = None
    writes: int | None = None  # see `count_writes`. None if its weights may be any
    meshes: Meshes | None = None
    # Of a split model, whose forward pass puts others in their place for a while.
    parameters: Mapping[str, torch.Tensor] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, eq=False)
class PipelineRecipe:
    call: LoadCall  # without the components that were given
    adapters: Sequence[Adapter]
    models: Mapping[str, weakref.ref[torch.nn.Module]]  # those that came from its source
    configs: Mapping[str, Mapping[str, Any]]  # of its other components, and its own under ""
    tokenizers: Mapping[str, TokenizerRecord]


# By id, and not as an attribute, which a copy or a pickle of the model would carry along.
_recipes: dict[int, Any] = {}


def record_recipe(model: object, recipe: Recipe | PipelineRecipe) -> None:
    with contextlib.suppress(TypeError):
        if id(model) not in _recipes:
            weakref.finalize(model, _recipes.pop, id(model), None).atexit = False
        _recipes[id(model)] = recipe


def recipe_of(model: torch.nn.Module) -> Recipe | None:
    return _recipes.get(id(model))


def pipeline_recipe_of(pipeline: object) -> PipelineRecipe | None:
    return _recipes.get(id(pipeline))


def describe_model(model: Any, call: LoadCall, **facts: Any) -> Recipe:
    if call.kwargs.get("state_dict") is not None:
        call = call.changed(state_dict={})
    parameters = dict(model.named_parameters(remove_duplicate=False)) if is_split(model) else {}
    facts |= {"variant": call.kwargs.get("variant"), "writes": count_writes(model), "parameters": parameters}
    return Recipe(call, config_of(model), tokenizer_beside(call), **facts)


def describe_pipeline(pipeline: Any, call: LoadCall, adapters: Sequence[Adapter]) -> PipelineRecipe:
    names = pipeline._get_signature_keys(type(pipeline))[0]
    parts = {name: part for name in names if (part := getattr(pipeline, name, None)) is not None}
    own = {name: part for name, part in parts.items() if name not in call.kwargs or _came_from(part, call)}
    models = {name: weakref.ref(part) for name, part in own.items() if isinstance(part, torch.nn.Module)}
    others = {name: part for name, part in own.items() if name not in models}
    configs = {name: part.config for name, part in others.items() if isinstance(getattr(part, "config", 0), Mapping)}
    configs[""] = {name: value for name, value in pipeline.config.items() if name not in (*names, *call.kwargs)}
    call = call.changed(*parts)
    tokenizers = {name: tokenizer_beside(call.changed(subfolder=name)) for name in others if "tokenizer" in name}
    return PipelineRecipe(call, adapters, models, configs, tokenizers)


def config_of(model: Any) -> dict[str, Any]:
    with contextlib.suppress(Exception):  # which must not fail a load
        config = model.config
        return dict(config.to_dict() if hasattr(config, "to_dict") else config)
    return {}


def count_writes(model: torch.nn.Module) -> int:
    """Return a number that grows when a parameter is changed in place, unless that is done through `.data`."""
    return sum(weight._version for weight in model.parameters() if not weight.is_inference())


def tokenizer_beside(call: LoadCall) -> TokenizerRecord:
    where = LoadCall(object, call.source, (), call.access._asdict()).changed(
        **{name: call.kwargs.get(name) for name in ("revision", "subfolder")}
    )
    if isinstance(call.source, str | os.PathLike) and os.path.isdir(call.source):
        folder = os.path.abspath(os.path.join(call.source, call.kwargs.get("subfolder") or ""))
        with contextlib.suppress(HostWeightError):
            return TokenizerRecord(where.at(folder), digests_of(tokenizer_files(folder)))
    return TokenizerRecord(where)


def digests_of(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: xxhash.xxh3_128_hexdigest(content) for name, content in files.items()}


def _came_from(part: Any, call: LoadCall) -> bool:
    """Whether a model that was given to a pipeline had been loaded from the pipeline's own source."""
    config = getattr(part, "config", None)
    name, source = str(getattr(config, "_name_or_path", "")), str(call.name).rstrip("/")
    return isinstance(part, torch.nn.Module) and source in (name.rstrip("/"), os.path.dirname(name))
