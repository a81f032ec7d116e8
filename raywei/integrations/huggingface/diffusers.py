"""diffusers' models, and all uses of their private API. Importing this module patches in the loader hook."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any

import diffusers
import torch
from diffusers.models import modeling_utils

from raywei.integrations.call import LoadCall
from raywei.integrations.library import EmptyModel, Library, LoaderInfo, Meshes, Ranks, require_usual_loader, take_hook
from raywei.snapshot.tree import refusal
from raywei.sources.folder import Folder

_Model: Any = modeling_utils.ModelMixin
_USUAL = (_Model, modeling_utils.LegacyModelMixin, diffusers.AutoModel)
_LOADER = ("from_pretrained", "_load_pretrained_model")


class Diffusers(Library):
    name = "diffusers"
    weights_name = "diffusion_pytorch_model.safetensors"
    settled = frozenset(
        "device_map disable_mmap dtype flashpack_kwargs ignore_mismatched_sizes low_cpu_mem_usage max_memory "
        "offload_folder offload_state_dict output_loading_info parallel_config quantization_config "
        "torch_dtype trust_remote_code use_flashpack".split()
    )
    own_attributes = ()

    def weight_files(self, variant: str | None) -> tuple[list[str], list[str]]:
        def names(ending: str) -> list[str]:
            stem, mark = "diffusion_pytorch_model", f".{variant}" if variant else ""
            return [f"{stem}.{ending}.index{mark}.json", f"{stem}{mark}.{ending}.index.json", f"{stem}{mark}.{ending}"]

        return names("safetensors"), names("bin")

    def check(self, call: LoadCall, folder: Folder, config: Mapping[str, Any]) -> None:
        require_usual_loader(call.cls, _USUAL, _LOADER)
        if call.kwargs.get("use_flashpack"):
            raise refusal("its weights are not in the usual files")
        if call.cls is diffusers.AutoModel and ("auto_map" in config or "_class_name" not in config):
            raise refusal("AutoModel gives it to remote code or to another library; name its class instead")

    def ranks(self, call: LoadCall) -> Ranks | None:
        tp, cp = _parallelism(call)
        if (tp is None and cp is None) or not torch.distributed.is_initialized():
            return None
        if tp is None:
            return Ranks(None, 1) if cp.mesh is None else None
        if tp.mesh is not None:
            return Ranks(tp.mesh.get_group(), tp.mesh.size())
        if tp.tp_degree != torch.distributed.get_world_size():
            raise refusal(f"tp_degree {tp.tp_degree} is not the world's size, and no mesh says which ranks it means")
        return Ranks(None, tp.tp_degree)

    def prepare(self, call: LoadCall, earlier: EmptyModel | Meshes | None) -> LoadCall:
        if _parallelism(call)[1] is not None:  # SP changes no weight, so all its ranks share the plain model's
            return call.changed("parallel_config")
        if earlier is not None and earlier.mesh is not None:
            return call.changed(parallel_config=diffusers.TensorParallelConfig(earlier.mesh.size(), earlier.mesh))
        return call

    def finish(self, model: Any, call: LoadCall) -> None:
        if _parallelism(call)[1] is not None:
            model.enable_parallelism(config=call.kwargs["parallel_config"])

    def rename(self, model: Any, old: str, call: LoadCall) -> None:
        model.register_to_config(_name_or_path=call.name)
        if call.cls is diffusers.AutoModel:
            where = (call.source, *map(call.kwargs.get, ("subfolder", "variant", "revision")))
            model._diffusers_load_id = "|".join("null" if part is None else str(part) for part in where)


def _parallelism(call: LoadCall) -> tuple[Any, Any]:
    """Return the configs of tensor parallelism and of context parallelism."""
    config = call.kwargs.get("parallel_config")
    tp = (
        config
        if isinstance(config, diffusers.TensorParallelConfig)
        else getattr(config, "tensor_parallel_config", None)
    )
    cp = config if isinstance(config, diffusers.ContextParallelConfig) else None
    if tp is not None and tp.tp_degree == 1 and tp.mesh is None:
        tp = None
    return tp, cp or getattr(config, "context_parallel_config", None)


def config_of(model: Any) -> dict[str, Any]:
    config = model.config
    return {name: config[name] for name in config if not name.startswith("_") and name != "quantization_config"}


class _EmptyDiffusersModel(EmptyModel):
    def __init__(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self._arguments, self._options = arguments, options
        _, self.model, _, self.files, *_ = arguments
        self.dtype, self.quantizer = options["dtype"], options["hf_quantizer"]
        tp = options["tp_config"]
        self.mesh, self.device_map = (tp._mesh, {"": tp._device}) if tp else (None, options["device_map"])
        self.default_dtype = torch.get_default_dtype()
        fix_keys = type(self.model)._fix_state_dict_keys_on_load
        self.may_follow_weights = fix_keys is not _Model._fix_state_dict_keys_on_load

    def config(self) -> dict[str, Any]:
        return config_of(self.model)

    def facts(self) -> dict[str, Any]:
        require_usual_loader(type(self.model), _USUAL, _LOADER)
        names = ("low_cpu_mem_usage", "keep_in_fp32_modules", "tp_shard_specs", "disable_mmap")
        return {name: self._options[name] for name in names} | {"default dtype": self.default_dtype}

    def read_weights(self, watched: AbstractContextManager[object]) -> tuple[LoaderInfo, Collection[str]]:
        arguments, self._arguments = self._arguments, ()  # which hold the state dict
        self.result = _read(*arguments, **self._options)
        _, missing, unexpected, mismatched, *_ = self.result
        return {"unexpected": sorted(unexpected)}, [*missing, *(name for name, *_ in mismatched)]

    def skip_weights(self, loader_info: LoaderInfo) -> None:
        self.result = self.model, loader_info["missing"], loader_info["unexpected"], [], None, []


_read = _Model._load_pretrained_model.__func__


@functools.wraps(_read)
def _read_with_hook(*arguments: Any, **options: Any) -> Any:
    if len(arguments) < 5 or (hook := take_hook(arguments[4])) is None:
        return _read(*arguments, **options)
    empty_model = _EmptyDiffusersModel(arguments, options)
    hook.visit(empty_model)
    return empty_model.result


_Model._load_pretrained_model = classmethod(_read_with_hook)

LIBRARY = Diffusers()
