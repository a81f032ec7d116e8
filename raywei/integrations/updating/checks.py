"""Refusing a model that cannot be updated, and a source that differs from it in more than weights."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from raywei.contracts.failures import HostWeightError, bad_argument, bad_source
from raywei.integrations.call import LoadCall, model_in
from raywei.integrations.compatibility import (
    TOKENIZER_FILES,
    has_tokenizer,
    require_same_config,
    require_same_tokenizer_files,
    tokenizer_files,
)
from raywei.integrations.fallback import LoadedModel
from raywei.integrations.huggingface.lora_shards import is_split, unsplit
from raywei.integrations.keys import quantization_method
from raywei.integrations.recipes import Recipe, TokenizerRecord, config_of, digests_of
from raywei.offloading.placeholders import placeholder_state
from raywei.snapshot.origin import origin_of
from raywei.sources.folder import Folder

log = logging.getLogger("raywei")

# The first depends on the class that saved it, and the second on how often a quantiser's config was used.
_COMPARED_APART = ("architectures", "quantization_config")


def quantized_by(model: Any) -> str | None:
    return quantization_method(getattr(model, "hf_quantizer", None))


def require_updatable(model: Any, recipe: Recipe, is_ours: bool) -> None:
    """Raise if the model is not in a state in which its tensors are all that there is to change."""
    method, call = quantized_by(model), recipe.call
    causes = {
        f"it is quantised by {method}, which keeps state beside its tensors": method not in (None, "torchao"),
        "it is quantised, and raywei.from_pretrained did not load it": method and not is_ours,
        "it is both quantised and split": method and recipe.parameters,
        "it was split by other means than the arguments of raywei.from_pretrained": (
            unsplit(call).kwargs.keys() | {"device_map", "max_memory"} >= call.kwargs.keys() and is_split(model)
        ),
        "it was loaded with state_dict=": call.kwargs.get("state_dict") is not None,
        "Inductor's freezing is on, which compiles weights into constants": getattr(
            sys.modules.get("torch._inductor.config"), "freezing", False
        ),
    }
    if cause := next((cause for cause, holds in causes.items() if holds), None):
        raise bad_argument(f"This {type(model).__name__} cannot be updated: {cause}. Load it afresh.")
    require_resident(model)


def require_resident(model: torch.nn.Module) -> None:
    for path, module in model.named_modules():
        hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", ())
        for name, weight in [*module._parameters.items()]:
            if weight is None:
                continue
            state, where = placeholder_state(weight), f"{path}.{name}".lstrip(".")
            if state and any(getattr(group, "is_asleep", False) for group in state.restorables):
                raise bad_argument(f"{where} is asleep. Call raywei.wake() before raywei.update().")
            if state or weight.is_meta or "group_offloading" in hooks:
                raise bad_argument(f"{where} is offloaded, so its model cannot be updated. Load it afresh.")


def require_same_sizes(recipe: Recipe, saved: Mapping[str, Any], label: str) -> None:
    """Compare a saved config as far as is possible with no model, so that a wrong one's weights are never fetched."""
    given = recipe.call.kwargs
    if given.get("config") is not None:  # the twin will be built from that, and not from the new source's
        require_same_config(_comparable(recipe.saved_config or recipe.config), _comparable(saved), label)
        return
    running = {"_class_name": (recipe.saved_config or {}).get("_class_name"), **recipe.config}
    names = [
        name
        for name, value in saved.items()
        if name not in given
        and (name in ("model_type", "_class_name") or type(value) is type(running.get(name)) is int)
    ]
    require_same_fields({name: running.get(name) for name in names}, saved, label)


def require_same_fields(running: Mapping[str, Any], saved: Mapping[str, Any], label: str) -> None:
    """Compare the fields that both have."""
    ours, theirs = ({name: one[name] for name in running.keys() & saved.keys()} for one in (running, saved))
    require_same_config(ours, theirs, label, with_defaults=False)


def require_same_model(model: Any, recipe: Recipe, loaded: LoadedModel, label: str) -> None:
    twin = model_in(loaded.result)
    if type(loaded.result) is tuple:
        info = loaded.result[1]
        unset = [*info["missing_keys"], *(key if isinstance(key, str) else key[0] for key in info["mismatched_keys"])]
        if unset := [name for name in unset if not name.endswith(".num_batches_tracked")]:
            raise bad_source(f"{label} has nothing that fits {min(unset)}, which its loader would make up.")
    ours, theirs = (
        {**_comparable(config), "_class_name": type(one).__name__.removeprefix("FSDP"), "quantiser": quantized_by(one)}
        for one, config in ((model, recipe.config), (twin, config_of(twin)))
    )
    require_same_config(ours, theirs, label, with_defaults=False)
    if type(twin).__module__.startswith("transformers_modules.") and not isinstance(model, type(twin)):
        origin = origin_of(model)
        codes = [
            one and one.component.metadata.to_value()["code"]
            for one in (origin and origin.identity, loaded.report.identity)
        ]
        if not codes[0] or codes[0] != codes[1]:
            raise bad_source(f"{label} has other remote code than the running model, or may have. Load it afresh.")


def checked_tokenizer(
    running: TokenizerRecord, new: Folder, label: str, open_folder: Callable[[LoadCall], Folder]
) -> TokenizerRecord:
    """Raise if `new` has another tokenizer. Returns the record to keep, which no longer needs the old source."""
    if not (theirs := _read_tokenizer(new)):
        return running
    ours = running.files
    if ours is None and running.digests != {} and running.call.source:
        try:
            ours = _read_tokenizer(open_folder(running.call))
        except HostWeightError as error:
            if running.digests is None:
                log.warning("raywei cannot compare the tokenizer of %s with the running one: %s", label, str(error))
        if running.digests is not None:  # each file as it was at the load, or empty if that is no longer to be had
            found = {d: files[name] for files in (ours or {}, theirs) for name, d in digests_of(files).items()}
            ours = {name: found.get(digest, b"") for name, digest in running.digests.items()}
    require_same_tokenizer_files(ours or {}, theirs, label)
    return running._replace(files=theirs)


def _read_tokenizer(folder: Folder) -> dict[str, bytes]:
    names = TOKENIZER_FILES.intersection(folder.listing()[0])
    if not has_tokenizer(names):
        return {}
    local = folder.fetch(sorted({*names, "config.json"}))
    return tokenizer_files(local)


def _comparable(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name not in _COMPARED_APART}
