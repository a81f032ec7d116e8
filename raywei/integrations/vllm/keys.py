"""The identity of one vLLM rank's weights, and at which stage they are cached."""

from __future__ import annotations

import contextlib
import enum
import importlib.metadata
import re
from typing import Any

import torch
from vllm import envs
from vllm.distributed import get_dp_group, get_pp_group, get_tp_group
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from raywei.contracts.identity import (
    AdaptationIdentity,
    ComponentIdentity,
    ProducerIdentity,
    RuntimeWeightLayout,
    WeightArtifactIdentity,
    WeightRepresentation,
    WeightSourceIdentity,
)
from raywei.contracts.records import CanonicalJson
from raywei.integrations.keys import code_of, digest, versions_of, without_idle
from raywei.models.whole.capture import SCHEMA
from raywei.models.whole.tree import refusal, walk

RAW, PROCESSED = "raw", "processed"  # before and after vLLM's post-processing

_VERSION = "1"  # raise it whenever the same key would stand for another capture
# vLLM's variables that may change what is done to a weight, some without leaving a trace in the empty model.
_VARIABLES = re.compile(
    r"(?!.*(DIR|PATH|WARMUP|TOKEN|BUFFER|REDUCE|SAMPLER)).*"
    r"(GEMM|MARLIN|HUMMING|AITER|FP[48]|INT4|MOE|MLA|QUANT|KERNEL|EXPERT|EMBED|INVARIANT)"
)


def stage_for(model: torch.nn.Module, model_config: Any, device: torch.device, wanted: str) -> str:
    methods = [
        m for module in model.modules() if isinstance(m := getattr(module, "quant_method", None), QuantizeMethodBase)
    ]
    unable = [method for method in methods if not method.supports_pre_processed_weights]
    # A CPU's compiled kernels take the weights into handles of their own, and tying again replaces a module.
    packs = device.type == "cpu" and any(
        hasattr(torch.ops._C, op) for op in ("create_onednn_mm_handler", "convert_weight_packed")
    )
    if not (wanted == RAW or unable or packs or model_config.word_embeddings_untied_by_checkpoint):
        return PROCESSED
    if online := [method for method in methods if getattr(method, "uses_meta_device", False)]:
        raise refusal(f"{type(online[0]).__name__} quantises while it reads, and its result cannot be restored here")
    return RAW


def identity_of(
    model: torch.nn.Module, vllm_config: Any, device: torch.device, stage: str, fingerprint: str
) -> WeightArtifactIdentity:
    """Call it before loading, which may change the quantisation config."""
    config, kind = vllm_config.model_config, type(model)
    packages, code = code_of({type(module) for module in model.modules()})
    component = {
        "class": f"{kind.__module__}.{kind.__qualname__}",
        "config": config_digest(config),
        "structure": digest("its structure", _structure(model)),
        "code": code,
    }
    form = {
        "device": device.type,
        "quantization": config.quantization,
        "options": digest("its quantization config", repr(config.quantization_config)),
        "kv cache": [
            vllm_config.cache_config.cache_dtype,
            *map(str, vllm_config.cache_config.kv_cache_dtype_skip_layers or ()),
        ],
        "variables": digest("vLLM's variables", _variables()),
        "unchecked": (vllm_config.load_config.model_loader_extra_config or {}).get("enable_weights_track") is False,
        "encoder only": bool(config.multimodal_config and config.multimodal_config.mm_encoder_only),
    }
    if device.type == "cuda":
        form["capability"] = list(torch.cuda.get_device_capability(device))
        for package in ("flashinfer-python", "deep_gemm") if stage == PROCESSED else ():  # they define layouts
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                form[package] = importlib.metadata.version(package)
    return WeightArtifactIdentity(
        1,
        WeightSourceIdentity("content", "content", fingerprint),
        ComponentIdentity(kind.__name__, "model", CanonicalJson.from_value(component)),
        WeightRepresentation(stage, str(config.dtype), CanonicalJson.from_value(form)),
        _layout(vllm_config),
        AdaptationIdentity(),
        ProducerIdentity("raywei.vllm", _VERSION, versions_of({*packages, "vllm"}), SCHEMA, SCHEMA),
    )


def config_digest(model_config: Any) -> str:
    config = model_config.hf_config.to_dict()
    return digest("its config", [without_idle(config), config.get("quantization_config")], ordered=False)


def _variables() -> dict[str, str]:
    return {name: repr(getattr(envs, name)) for name in sorted(envs.environment_variables) if _VARIABLES.match(name)}


def _layout(vllm_config: Any) -> RuntimeWeightLayout:
    parallel, tp, pp = vllm_config.parallel_config, get_tp_group(), get_pp_group()
    parts: dict[str, Any] = {"pipeline": [pp.rank_in_group, pp.world_size]} if pp.world_size > 1 else {}
    if vllm_config.model_config.is_moe:  # whose experts are split over the DP ranks too
        dp = get_dp_group()
        placement = parallel.enable_expert_parallel and parallel.expert_placement_strategy
        parts["experts"] = [dp.rank_in_group, dp.world_size, placement]
    name = "sharded" if parts else "tensor-parallel" if tp.world_size > 1 else "dense"
    return RuntimeWeightLayout(name, tp.world_size, tp.rank_in_group, metadata=CanonicalJson.from_value(parts))


def _structure(model: torch.nn.Module) -> list[Any]:
    """The kernels that were chosen, and their flags, stand for the settings that chose them."""
    outline: list[Any] = []
    for place in walk(model):
        module = place.module
        saved = {name: t for name, t in module._buffers.items() if name not in module._non_persistent_buffers_set}
        tensors = [
            f"{name} {t.dtype} {[*t.shape]}" for name, t in (module._parameters | saved).items() if t is not None
        ]
        kernels = [_choices(vars(module).get(name), 3) for name in ("quant_method", "scheme")]
        outline.append(f"{place.outline} {tensors} {kernels} {type(vars(module).get('impl')).__name__}")
    return outline


def _choices(value: object, depth: int) -> Any:
    if isinstance(value, enum.Enum | type | bool | torch.dtype):
        return str(value)
    if not type(value).__module__.startswith("vllm.model_executor") or not depth:
        return None
    inner = {
        name: _choices(part, depth - 1)
        for name, part in sorted(getattr(value, "__dict__", {}).items())
        if name[0] != "_"
    }
    return type(value).__name__, {name: choice for name, choice in inner.items() if choice}
