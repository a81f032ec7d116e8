"""Checking that a checkpoint gave a model all of its weights.

vLLM's own check passes any linear layer or embedding, and any fused weight of which one part was read.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.parameter import PerTensorScaleParameter

from raywei.contracts.failures import bad_source
from raywei.integrations.vllm.slots import storage_key
from raywei.integrations.vllm.state_delta import quantises_while_reading
from raywei.snapshot.tree import refusal

Weights = Iterable[tuple[str, torch.Tensor]]

_WHOLE_WRITES = ("aten::index_put_", "aten::index_copy_")
_FILLS = ("aten::fill_", "aten::zero_")
_FROM_CONFIG = ("input_scale_ub",)
_CURE = "If the model needs none, set enable_weights_track to false in model_loader_extra_config."


class _WriteCounter(TorchDispatchMode):
    """Counts the bytes that are written to each storage, and stops a write to one that is `protected`."""

    def __init__(self, protected: Collection[object]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._protected = protected
        self._views: dict[object, dict[object, int]] = defaultdict(dict)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # so that a quantiser is compiled, and rounds, as in any other load

    def written(self, tensor: torch.Tensor) -> int:
        return sum(self._views[storage_key(tensor)].values())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.is_mutable and args and torch.is_tensor(target := args[0]) and not target.is_meta:
            key, name = storage_key(target), func._schema.name
            if key in self._protected:
                raise refusal("its loader writes to the running weights past their modules")
            if name in ("aten::copy_", *_WHOLE_WRITES) or (name in _FILLS and _is_part(target)):
                self._views[key][target.data_ptr(), target.shape, target.stride()] = target.nbytes
        return func(*args, **kwargs or {})


def _is_part(tensor: torch.Tensor) -> bool:
    """Whether filling it sets a scalar or padding, rather than clears a weight that is still to be read."""
    return tensor.numel() == 1 or tensor.nbytes < tensor.untyped_storage().nbytes()


@contextlib.contextmanager
def checked_reading(
    model: Any,
    model_config: Any,
    label: str,
    *,
    is_strict: bool = True,
    optional: Collection[str] = (),
    protected: Collection[object] = (),
) -> Iterator[None]:
    """Make `model.load_weights` raise BadInputError for a checkpoint that does not fit, or that lacks a weight.

    `optional` are the paths of weights that may stay unread. `protected` are storages that must stay as they are.
    """
    load_weights = model.load_weights

    def load_and_check(weights: Weights, *arguments: Any, **options: Any) -> Any:
        before = {path: storage_key(tensor) for path, tensor in model.named_parameters() if not tensor.is_meta}
        with _refusing_larger_weights(model, label), _WriteCounter(protected) as counter:
            loaded = load_weights(_with_tied_head(weights, model_config, label), *arguments, **options)
        missing = [path for path in _missing(model, before, counter, loaded) if path not in optional]
        if is_strict and missing:
            more = f", and of {len(missing) - 1} more" if missing[1:] else ""
            raise bad_source(f"{label} lacks all or part of the weight {missing[0]}{more}. {_CURE}")
        return loaded

    with mock.patch.object(model, "load_weights", load_and_check):
        yield


def _missing(model: Any, before: dict[str, object], counter: _WriteCounter, loaded: Any) -> Iterator[str]:
    for path, tensor in model.named_parameters():
        owner, _, name = path.rpartition(".")
        layer = model.get_submodule(owner)
        if quantises_while_reading(layer):  # vLLM counts for these, and processes each as soon as it is whole
            if name == "weight" and get_layerwise_info(layer).can_load():
                yield path
            continue
        is_replaced = before.get(path) != storage_key(tensor)
        has_default = isinstance(getattr(layer, "quant_method", None), BaseKVCacheMethod) or name in _FROM_CONFIG
        if is_replaced or has_default or not tensor.numel():
            continue
        if written := counter.written(tensor):
            wanted = getattr(tensor, "weight_loader_numel", tensor.numel()) * tensor.element_size()
            if written < wanted and not _may_be_partial(layer, name, tensor):
                yield path
        # A loader's other threads are not counted, so the model's word stands for them.
        elif hasattr(tensor, "weight_loader") if loaded is None else path not in loaded:
            yield path


def _may_be_partial(layer: Any, name: str, tensor: torch.Tensor) -> bool:
    """Whether a whole checkpoint may fill only part of it: a scale for each fused part, or padded experts."""
    if (moe := getattr(layer, "moe_config", None)) is None:
        return isinstance(tensor, PerTensorScaleParameter)
    sizes = moe.hidden_dim, moe.intermediate_size_per_partition
    return "scale" in name or sizes != (moe.hidden_dim_unpadded, moe.intermediate_size_per_partition_unpadded)


@contextlib.contextmanager
def _refusing_larger_weights(model: Any, label: str) -> Iterator[None]:
    """vLLM cuts a rank's part out of a weight that is too large, and does not complain."""

    def checking(path: str, layer: Any, load: Callable[..., Any]) -> Callable[..., Any]:
        def check_and_load(parameter: torch.Tensor, weight: torch.Tensor, *arguments: Any, **options: Any) -> Any:
            if weight.numel() > parameter.numel() * layer.tp_size:
                raise bad_source(f"{label} has other shapes than the model: {path} is {tuple(weight.shape)}.")
            return load(parameter, weight, *arguments, **options)

        return check_and_load

    with contextlib.ExitStack() as stack:
        for path, layer in model.named_modules():
            if isinstance(layer, RowParallelLinear) and not quantises_while_reading(layer):
                weight = layer._parameters.get("weight")
                if (load := getattr(weight, "weight_loader", None)) is not None:
                    stack.callback(setattr, weight, "weight_loader", load)
                    weight.weight_loader = checking(f"{path}.weight", layer, load)
        yield


def _with_tied_head(weights: Weights, model_config: Any, label: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the weights. vLLM ties the head or not by the configured checkpoint, and this one may say otherwise."""
    embeddings, heads = [], []
    for name, tensor in weights:
        embeddings += [tensor] if name.endswith("embed_tokens.weight") else []
        heads += [tensor] if name.endswith("lm_head.weight") else []
        yield name, tensor
    if len(embeddings) != 1:
        return
    is_tied = getattr(model_config.hf_config, "tie_word_embeddings", False)
    if model_config.word_embeddings_untied_by_checkpoint and not heads:
        yield "lm_head.weight", embeddings[0]
    elif is_tied and heads and not torch.equal(heads[0], embeddings[0]):
        raise bad_source(f"{label} has an lm_head of its own, and the model's is tied. Start a new engine on it.")
