"""transformers' models, and all uses of their private API. Importing this module patches in the loader hook."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import dynamic_module_utils, modeling_utils
from transformers.distributed import fsdp, mixin
from transformers.distributed import utils as distributed
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.models.auto.auto_factory import _BaseAutoModelClass
from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer
from transformers.utils.loading_report import LoadStateDictInfo

from raywei.contracts.identity import RuntimeWeightLayout
from raywei.contracts.records import CanonicalJson
from raywei.integrations.call import LoadCall
from raywei.integrations.files import ModelFiles
from raywei.integrations.huggingface import gguf
from raywei.integrations.keys import IDLE_CONFIG, without_idle
from raywei.integrations.library import (
    EmptyModel,
    Library,
    LoaderHook,
    LoaderInfo,
    Ranks,
    active_hook,
    loader_lock,
    require_usual_loader,
    take_hook,
)
from raywei.integrations.serving import changing_torch
from raywei.snapshot.tree import refusal
from raywei.sources.folder import Folder
from raywei.sources.uris import Uri

_Model: Any = modeling_utils.PreTrainedModel
_LOADER = ("from_pretrained", "_load_pretrained_model", "_finalize_model_loading")
_OTHER_WEIGHTS = ("state_dict", "kernel_config", "device_mesh")
_REMOTE = f"{dynamic_module_utils.TRANSFORMERS_DYNAMIC_MODULE_NAME}."
_OWN_FOLDER = re.compile(rb"\b_?name_or_path\b")
_RANKS_SHARD = re.compile(r"shard-\d+-.*\.safetensors")  # of a distributed checkpoint


class Transformers(Library):
    name = "transformers"
    weights_name = "model.safetensors"
    side_files = ("config.json", "generation_config.json")
    settled = IDLE_CONFIG | frozenset(
        "adapter_kwargs adapter_name attn_implementation code_revision config device_map disable_mmap "
        "experts_implementation generation_config gguf_file ignore_mismatched_sizes kernels_mode low_cpu_mem_usage "
        "max_memory num_labels offload_buffers offload_folder offload_state_dict output_loading_info "
        "torch_dtype tp_plan tp_size tqdm_class trust_remote_code use_kernels weights_only "
        "_from_auto _from_pipeline".split()
    )
    own_attributes = ("_weight_conversions",)
    unrehearsed = ("name_or_path", "_name_or_path")  # which `rename` sets

    def weight_files(self, variant: str | None) -> tuple[list[str], list[str]]:
        mark = f".{variant}" if variant else ""
        safe = [f"model{mark}.safetensors", f"model.safetensors.index{mark}.json"]
        return safe, [f"pytorch_model{mark}.bin", f"pytorch_model.bin.index{mark}.json"]

    def check(self, call: LoadCall, folder: Folder, config: Mapping[str, Any]) -> None:
        given = call.kwargs
        require_usual_loader(call.cls, (_Model, _BaseAutoModelClass), _LOADER)
        for name in _OTHER_WEIGHTS:
            if given.get(name) is not None:
                raise refusal(f"{name} cannot be put into a key")
        if not isinstance(given.get("config"), transformers.PreTrainedConfig | None):
            raise refusal("config names another source; pass the config object instead")
        files, subfolders = folder.listing()
        if "adapter_config.json" in files or given.get("adapter_kwargs"):
            raise refusal("it is an adapter; load its base model with lora= instead")
        if any(map(_RANKS_SHARD.fullmatch, files)) or config.get("transformers_weights") is not None:
            raise refusal("its weights are not in the usual files")
        trusted, known = given.get("trust_remote_code"), config.get("model_type") in transformers.CONFIG_MAPPING
        is_auto = issubclass(call.cls, _BaseAutoModelClass)
        if is_auto and known and call.cls.__name__ in (config.get("auto_map") or ()):
            known = transformers.CONFIG_MAPPING[config["model_type"]] in call.cls._model_mapping
        if is_auto and "auto_map" in config and not (trusted or known):  # transformers would ask, or raise
            raise refusal("it needs remote code, and trust_remote_code is not set")
        if trusted and "custom_generate" in subfolders:
            raise refusal("it has remote code for generating")
        if is_deepspeed_zero3_enabled() or fsdp.is_fsdp_enabled():
            raise refusal("DeepSpeed or FSDP is loading it")

    def ranks(self, call: LoadCall) -> Ranks | None:
        config = call.kwargs.get("distributed_config")
        if config is None:
            config = {name: call.kwargs.get(name) for name in ("tp_plan", "tp_size")}
        if isinstance(config, dict):
            config = mixin.DistributedConfig.from_dict(config)
        tp, fsdp_size, replicas, ep, pp = (_size(config, n) for n in ("tp", "fsdp", "dp_replicate", "ep", "pp"))
        if pp > 1:
            raise refusal(f"from_pretrained does not cache pipeline stages, and pp_size is {pp}")
        is_sharded = fsdp_size * replicas * ep > 1 or getattr(config, "enable_expert_parallel", False)
        if is_sharded and not hasattr(distributed, "TransformersDeviceMesh"):
            raise refusal("FSDP and expert parallelism are cached only with a later version of transformers")
        if not (ranks := Ranks(None, tp, fsdp_size * replicas, ep)).is_split:
            return None
        distributed._ensure_torch_distributed()
        return ranks

    def named_file(self, call: LoadCall, folder: Folder) -> str | None:
        return gguf.named_file(call, folder)

    def stub_of(self, name: str, files: ModelFiles) -> Callable[[str], None]:
        return gguf.stub_of(name, files)

    def side_file_apart(self, call: LoadCall) -> str | None:
        path = os.path.join(call.source, "generation_config.json")
        return path if call.kwargs.get("subfolder") and os.path.isfile(path) else None

    def rename(self, model: Any, old: str, call: LoadCall) -> None:
        for module in model.modules():
            configs = [value for value in vars(module).values() if isinstance(value, transformers.PreTrainedConfig)]
            for owner, name in ((module, "name_or_path"), *((config, "_name_or_path") for config in configs)):
                if getattr(owner, "__dict__", {}).get(name) == old:
                    setattr(owner, name, str(call.name))


def _size(config: Any, kind: str) -> int:
    return getattr(config, f"{kind}_size", None) or 1  # older versions lack some, or leave them None


class _Finalized(LoadStateDictInfo):  # type: ignore[misc]
    """Marks the loading info of a model that has nothing left to finalize."""


class _EmptyTransformersModel(EmptyModel):
    def __init__(self, model: Any, state_dict: Any, files: list[str], load: Any, hook: LoaderHook) -> None:
        self.model, self._state_dict, self.files, self._load = model, state_dict, files, load
        call = hook.files.call
        # A remote class that the caller names is keyed as any class of the caller's own.
        is_chosen = issubclass(call.cls, _BaseAutoModelClass) or call.loader is not None
        self._is_trusted = is_chosen and bool(call.kwargs.get("trust_remote_code"))
        self.is_always_rehearsed = type(model).__module__.startswith(_REMOTE)
        self.dtype_is_guessed, self.distribution = hook.asked_dtype, hook.distribution
        self.dtype, self.device_map, self.quantizer = load.dtype, load.device_map, load.hf_quantizer
        mesh = load.device_mesh
        self.mesh = mesh["tp"] if mesh is not None and mesh.ndim > 1 else mesh
        self.default_dtype = torch.get_default_dtype()

    @property
    def layout(self) -> RuntimeWeightLayout:
        plain = super().layout
        if self.mesh is None:
            return plain
        config, _, meshes = self.distribution
        names = ["fsdp"] * (_size(config, "dp") > 1) + ["ep", "efsdp"] * (_size(config, "ep") > 1)
        if not names:
            return plain
        # Replicas differ in none of these, and so share their artifacts.
        parts = {name: [(mesh := meshes.get_mesh(name)).get_local_rank(), mesh.size()] for name in names}
        return dataclasses.replace(plain, name="sharded", metadata=CanonicalJson.from_value(parts))

    def remote_code(self) -> Mapping[str, Collection[str]]:
        if not self._is_trusted:
            return {}
        owners = [owner for module in self.model.modules() for owner in (module, vars(module).get("config"))]
        names = {base.__module__ for kind in set(map(type, owners)) for base in kind.__mro__}
        paths = {name: str(sys.modules[name].__file__) for name in names if name.startswith(_REMOTE)}
        code = {name: [path, *dynamic_module_utils.get_relative_import_files(path)] for name, path in paths.items()}
        for path in sorted({path for files in code.values() for path in files}):
            if _OWN_FOLDER.search(Path(path).read_bytes()):
                raise refusal(f"{os.path.basename(path)} uses name_or_path, so it may read files that are in no key")
        return code

    def config(self) -> dict[str, Any]:
        return without_idle(self.model.config.to_dict())

    def facts(self) -> dict[str, Any]:
        require_usual_loader(type(self.model), (_Model,), _LOADER)
        if getattr(type(self.model.config), "extra_files", ()) or getattr(self.model, "target_lang", None):
            raise refusal("its weights are not in the usual files")
        if getattr(self.quantizer, "packed_modules", None):
            raise refusal("its GGUF weights stay packed, for kernels from the Hub")
        conversions = [(type(c).__name__, c.source_patterns, c.target_patterns) for c in self._load.weight_mapping]
        kept = [sorted(getattr(self.model, f"_keep_in_fp32_modules{end}") or ()) for end in ("", "_strict")]
        ambient = {"default dtype": self.default_dtype, "mapped": not self._load.disable_mmap}
        return {"conversions": conversions, "kept in float32": kept, **ambient}

    def read_weights(self, watched: AbstractContextManager[object]) -> tuple[LoaderInfo, Collection[str]]:
        state_dict, self._state_dict = self._state_dict, None  # a GGUF file's, which is read before the hook
        info, _ = _read(self.model, state_dict, self.files, self._load)
        with changing_torch(), watched:
            self.info = _Finalized(**vars(_finalize(self.model, self._load, info)))
        used = [number for number, conversion in enumerate(self._load.weight_mapping) if conversion.was_used()]
        return {"unexpected": sorted(self.info.unexpected_keys), "conversions": used}, info.missing_and_mismatched()

    def skip_weights(self, loader_info: LoaderInfo) -> None:
        self.info = _Finalized(set(loader_info["missing"]), set(loader_info["unexpected"]), set(), [], {}, set())
        self.model.config.update(loader_info.get("config", {}))
        # save_pretrained undoes these, so that it writes the checkpoint's own names.
        self.model._weight_conversions = [self._load.weight_mapping[number] for number in loader_info["conversions"]]


_read, _finalize = _Model._load_pretrained_model, _Model._finalize_model_loading
_dtype_of, _distribute = modeling_utils.get_state_dict_dtype, _Model.prepare_distribute_model.__func__
_code_file = dynamic_module_utils.get_cached_module_file
_compress = CompressedTensorsHfQuantizer._process_model_before_weight_loading


@functools.wraps(_read)
def _read_with_hook(
    model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *more: Any, **named: Any
) -> Any:
    if (hook := take_hook(load_config.pretrained_model_name_or_path)) is None:
        return _read(model, state_dict, checkpoint_files, load_config, *more, **named)
    empty_model = _EmptyTransformersModel(model, state_dict, checkpoint_files, load_config, hook)
    hook.visit(empty_model)
    return empty_model.info, None


@functools.wraps(_finalize)
def _finalize_once(model: Any, load_config: Any, loading_info: Any) -> Any:
    return loading_info if isinstance(loading_info, _Finalized) else _finalize(model, load_config, loading_info)


@functools.wraps(_dtype_of)
def _dtype_with_hook(state_dict: Any) -> Any:
    if (hook := active_hook()) is None:
        return _dtype_of(state_dict)
    hook.asked_dtype = True
    return hook.saved_dtype or _dtype_of(state_dict)


@functools.wraps(_distribute)
def _distribute_once(*arguments: Any, **options: Any) -> Any:
    """Reuse the first pass's mesh in a later pass, since making one is a collective call."""
    if (hook := active_hook()) is None:
        return _distribute(*arguments, **options)
    hook.distribution = hook.earlier.distribution if hook.earlier else _distribute(*arguments, **options)
    return hook.distribution


@functools.wraps(_code_file)
def _code_file_of_source(source: Any, *arguments: Any, **options: Any) -> Any:
    """Take remote code from where the caller's own load would. transformers has checked `trust_remote_code` by now."""
    if (hook := active_hook()) is not None:
        call, folder = hook.files.call, hook.files.source.folder
        options |= {name: call.kwargs[name] for name in (*call.access._fields, "proxies") if name in call.kwargs}
        if str(source) == hook.folder:
            code = [name for name in folder.listing()[0] if name.endswith(".py")]
            source = folder.fetch(code) if isinstance(call.source, Uri) else call.source
            options["revision"] = call.kwargs.get("code_revision") or folder.commit
    return _code_file(source, *arguments, **options)


@functools.wraps(_compress)
def _compress_alone(*arguments: Any, **options: Any) -> Any:
    """Keep compressed-tensors from sharing this step with the other ranks, which make other passes than this one."""
    with contextlib.ExitStack() as stack:
        if loader_lock.is_held and torch.distributed.is_available() and torch.distributed.is_initialized():
            from compressed_tensors.offload.utils import as_single_threaded

            stack.enter_context(as_single_threaded())
        return _compress(*arguments, **options)


dynamic_module_utils.get_cached_module_file = _code_file_of_source
CompressedTensorsHfQuantizer._process_model_before_weight_loading = _compress_alone
_Model._load_pretrained_model = staticmethod(_read_with_hook)
_Model._finalize_model_loading = staticmethod(_finalize_once)
modeling_utils.get_state_dict_dtype = _dtype_with_hook
_Model.prepare_distribute_model = classmethod(_distribute_once)

LIBRARY = Transformers()
