"""Taking a module, a pipeline or a state dict as the checkpoint that `save_pretrained` would write."""

from __future__ import annotations

import copy
import json
import posixpath
import re
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from raywei.contracts.cohort import Cohort
from raywei.contracts.failures import bad_argument
from raywei.publishing.contents import Contents
from raywei.publishing.parts import Entry

_TOKENIZER = re.compile(r"tokenizer|special_tokens_map|added_tokens|vocab|merges|spiece|(additional_)?chat_template")
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def is_a(value: object, library: str, name: str) -> bool:
    """Like isinstance, for a library that may not be installed."""
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], name))


def unwrapped(model: Any) -> Any:
    while isinstance(model, DistributedDataParallel | DataParallel) or "_orig_mod" in getattr(model, "_modules", ()):
        model = model._modules.get("_orig_mod", model._modules.get("module"))
    return model


def default_cohort(model: Any) -> Cohort | None:
    """Return the ranks that must all be calling, if the model shows that there are several."""
    if isinstance(model := getattr(model, "_modules", {}).get("_orig_mod", model), DistributedDataParallel):
        return Cohort.from_process_group(model.process_group)
    parts = model.components.values() if is_a(model, "diffusers", "DiffusionPipeline") else [model]
    for part in parts:
        is_module = isinstance(part, torch.nn.Module)
        tensors = part.parameters() if is_module else part.values() if isinstance(part, Mapping) else ()
        # Between a forward and a backward pass, FSDP2 shows the parameters that it has gathered.
        if any(isinstance(one, DTensor) for one in tensors) or type(part).__name__.startswith("FSDP"):
            return Cohort.from_process_group()
    return None


def origin_of(model: Any) -> tuple[str, str | None] | None:
    """Return the source and the commit that a transformers model was loaded from."""
    if is_a(model := unwrapped(model), "transformers", "PreTrainedModel") and model.name_or_path:
        return model.name_or_path, getattr(model.config, "_commit_hash", None)
    return None


def add_tokenizer(contents: Contents, tokenizer: Any) -> None:
    """Replace the tokenizer's files. One of the old that stayed would be read with the new."""
    contents.files = {path: data for path, data in contents.files.items() if not _TOKENIZER.match(path)}
    add_saved(contents, tokenizer.save_pretrained)


def add_model(contents: Contents, model: Any, folder: str = "") -> None:
    model = unwrapped(model)
    if isinstance(model, Mapping):
        stem = (
            "diffusion_pytorch_model" if b'"_diffusers_version"' in contents.files.get("config.json", b"") else "model"
        )
        contents.entries += contents.add_tensors(stem, _plain_names(model)).values()
    elif isinstance(model, torch.nn.Module):
        _add_module(contents, model, folder)
    elif is_a(model, "diffusers", "DiffusionPipeline"):
        add_saved(contents, model.save_config)
        for name, component in model.components.items():
            if isinstance(component, torch.nn.Module):
                add_model(contents, component, name)
            elif component is not None:
                add_saved(contents, component.save_pretrained, name)
    else:
        raise bad_argument(
            f"publish takes a module, a pipeline, a state dict or a source, not a {type(model).__name__}."
        )


def add_saved(contents: Contents, save: Callable[[str], object], folder: str = "") -> None:
    """Add the small files that `save` writes."""
    with tempfile.TemporaryDirectory(prefix="raywei-") as saved:
        save(saved)
        for path in filter(Path.is_file, Path(saved).rglob("*")):
            contents.files[posixpath.join(folder, str(path.relative_to(saved)))] = path.read_bytes()


def _add_module(contents: Contents, model: Any, folder: str) -> None:
    if getattr(model, "peft_config", None):
        raise bad_argument(f"{type(model).__name__} has peft adapters. Merge them first, as merge_and_unload() does.")
    if getattr(model, "hf_quantizer", None) is not None:
        raise bad_argument(f"{type(model).__name__} is quantised. Save it, and publish that folder.")
    _require_own_parameters(model)
    state, buffers = _plain_names(model.state_dict()), _plain_names(dict(model.named_buffers()))
    if is_a(model, "transformers", "PreTrainedModel"):
        add_saved(contents, lambda saved: _save_transformers_config(model, saved), folder)
        contents.entries += _as_transformers_saves(contents, model, state, buffers, posixpath.join(folder, "model"))
        return
    stem = "model"
    if is_a(model, "diffusers", "ModelMixin"):
        stem, config = "diffusion_pytorch_model", json.loads(model.to_json_string())
        config["_class_name"] = _class_name(model)
        contents.files[posixpath.join(folder, "config.json")] = json.dumps(config, indent=2).encode()
    contents.entries += contents.add_tensors(posixpath.join(folder, stem), state, buffers).values()


def _require_own_parameters(model: Any) -> None:
    """These trainers leave empty or flat tensors in the parameters' places, which do not say what they are part of."""
    for name, parameter in model.named_parameters():
        is_zero3 = getattr(parameter, "ds_numel", parameter.numel()) != parameter.numel()
        if is_zero3 or getattr(parameter, "_fsdp_flattened", False):
            raise bad_argument(
                f"{name} is sharded by {'DeepSpeed ZeRO-3' if is_zero3 else 'FSDP1'}. "
                "Gather the state dict, and publish it from one rank with config_from=."
            )


def _plain_names(state: Mapping[Any, Any]) -> dict[Any, Any]:
    return {_WRAPPERS.sub("", name) if isinstance(name, str) else name: value for name, value in state.items()}


def _class_name(model: Any) -> str:
    return type(model).__name__.removeprefix("FSDP")  # `fully_shard` swaps the class


def _save_transformers_config(model: Any, folder: str) -> None:
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = model.dtype, [_class_name(model)]
    if model.is_remote_code():
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _as_transformers_saves(
    contents: Contents, model: Any, state: dict[str, Any], buffers: Mapping[str, Any], stem: str
) -> list[Entry]:
    """Engines read the checkpoint's own format, so transformers' conversions are undone, as it does when it saves."""
    from transformers.core_model_loading import revert_weight_conversion

    parameters = _plain_names(dict(model.named_parameters(remove_duplicate=False)))
    for name, original in model.all_tied_weights_keys.items():
        if parameters.get(name, False) is parameters.get(original):
            del state[name]
    state = {name: tensor for name, tensor in state.items() if name not in (model._keys_to_ignore_on_save or ())}
    trial = Contents()
    if (views := _views(model, trial.add_tensors(stem, state, buffers))) is not None:
        contents.add_tensors(stem, state, buffers)
        return views
    if trial.meshes:
        raise bad_argument(
            f"transformers rearranges {_class_name(model)}'s weights to save them, which needs them whole. "
            "Save it, and publish that folder."
        )
    return [*contents.add_tensors(stem, revert_weight_conversion(model, state), buffers).values()]


def _views(model: Any, entries: Mapping[str, Entry]) -> list[Entry] | None:
    """Run the conversions on tensors without values. Returns None unless each result is a view of one parameter."""
    from transformers.core_model_loading import revert_weight_conversion

    empty = {name: torch.empty(one.shape, dtype=one.stored.dtype.torch, device="meta") for name, one in entries.items()}
    sources = {tensor.untyped_storage()._cdata: entries[name] for name, tensor in empty.items()}
    try:
        with _NoCopies():  # type: ignore[no-untyped-call]
            converted = revert_weight_conversion(model, dict(empty))
    except Exception:  # such as a reshape that needed its copy. A true fault is met again with the real tensors
        return None
    views = []
    for name, tensor in converted.items():
        source = sources.get(tensor.untyped_storage()._cdata)
        if source is None or source.dtype != str(tensor.dtype):
            return None
        is_whole = tensor.is_contiguous() and tensor.numel() == empty[source.name].numel()
        view = None if is_whole else (tensor.stride(), tensor.storage_offset())
        views.append(source._replace(name=name, shape=tuple(tensor.shape), view=view))
    return views


class _NoCopies(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Makes `clone` and `contiguous` return a view. It refuses a write, whose effect no view would have."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.is_mutable:
            raise RuntimeError(f"{func} changes values")
        return torch.ops.aten.alias(args[0]) if func is torch.ops.aten.clone.default else func(*args, **kwargs or {})
