"""What a load leaves for later reloads: the model's modules as they were built, and the layout of its artifact."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from vllm.model_executor.model_loader.reload import layerwise, meta
from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs

from raywei.contracts.identity import WeightArtifactIdentity
from raywei.integrations.vllm import keys
from raywei.integrations.vllm.slots import slots_of
from raywei.memory.views import is_plain
from raywei.snapshot.capture import Layout
from raywei.snapshot.tree import SLOTS, walk
from raywei.snapshot.values import SCALARS
from raywei.store.lease import HostWeightLease, format_metadata_of

_SMALL_BYTES = 16 << 10  # scales and other defaults, which a checkpoint may leave as the constructor set them


class Template(NamedTuple):
    """All of an artifact but its bytes. Another checkpoint gives the same engine an artifact with the same template."""

    identity: WeightArtifactIdentity
    layout: Layout
    blocks: dict[str, tuple[torch.Size, torch.dtype]]

    @classmethod
    def of(cls, lease: HostWeightLease) -> Template:
        blocks = {name: (tensor.shape, tensor.dtype) for name, tensor in lease.tensors.items()}
        return cls(lease.identity, format_metadata_of(lease), blocks)

    @property
    def is_processed(self) -> bool:
        return self.identity.representation.name == keys.PROCESSED


class BuiltModel:
    """Create it before any weight is read. It keeps neither the model nor its weights alive."""

    def __init__(self, model: torch.nn.Module, model_config: Any, device: torch.device) -> None:
        self.config, self.device = model_config, device
        submodules = [submodule for submodule in walk(model) if submodule.alias_of is None]
        # vLLM later wraps layers for LoRA, and gives a draft its target's embedding and head.
        self._modules = {submodule.name: weakref.ref(submodule.module) for submodule in submodules}
        self.attributes = {submodule.name: _plain_state(submodule.module) for submodule in submodules}
        self.initial = {
            path: tensor.detach().as_subclass(torch.Tensor).to("cpu", copy=True)
            for path, _, tensor, _ in slots_of(model)
            if is_plain(tensor) and tensor.nbytes <= _SMALL_BYTES
        }

    @property
    def model(self) -> Any:
        return self._modules[""]()

    @property
    def keeps_pointers(self) -> bool:
        """Whether its kernels may keep bare pointers to scales, whose memory must then stay."""
        return bool(self.config.quantization) and keys.packs_weights(self.device)

    def own_modules(self) -> dict[str, Any]:
        """Return the modules that are still in the model, by the paths that they were built with."""
        present = set(self.model.modules())
        return {path: module for path, find in self._modules.items() if (module := find()) in present}

    def all_modules(self) -> dict[str, Any]:
        """Like `own_modules`, with whatever has taken the place of the others."""
        own = self.own_modules()
        return {path: own[path] if path in own else self.model.get_submodule(path) for path in self._modules}


def _plain_state(module: torch.nn.Module) -> dict[str, Any]:
    """Copy a module's scalars, and the empty containers in which a loader may note what it has read."""
    return {
        name: copy.copy(value)
        for name, value in vars(module).items()
        if type(value) in SCALARS or (type(value) in (set, list, dict) and not value and name not in SLOTS)
    }


def checkpoint_tensors(layer: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a layer's parameters and buffers as they were built, which vLLM keeps on the meta device."""
    parameters, buffers = layerwise.get_layerwise_info(layer).restore_metadata
    return dict(parameters), dict(buffers)


def stays_in_place(layer: torch.nn.Module, name: str) -> bool:
    """Whether vLLM keeps no record of this tensor, and reloads it where it is."""
    is_skipped = type(layer).__name__ in meta.SKIP_MODULES or getattr(layer, "_skip_layerwise_reload", False)
    return bool(is_skipped or name in meta.SKIP_TENSORS)


def tensor_like(like: Any, data: torch.Tensor, layer: torch.nn.Module) -> Any:
    """Return a tensor on `data`'s memory, with the class and the weight loader of `like`."""
    tensor: Any = data.detach()
    tensor.__class__, tensor.__dict__ = like.__class__, like.__dict__.copy()
    restore_layer_refs(tensor, layer)
    if hasattr(tensor, "weight_loader") and hasattr(tensor.weight_loader, "__name__"):
        tensor.weight_loader = layerwise._get_original_loader(tensor)  # vLLM's own reloads leave theirs wrapped
    return tensor


@contextlib.contextmanager
def replacing_tensors(layer: Any, parameters: Mapping[str, Any], buffers: Mapping[str, Any]) -> Iterator[None]:
    """Give a layer these parameters instead of its own, and these buffers on top of its own."""
    own = dict(layer._parameters), dict(layer._buffers), set(layer._non_persistent_buffers_set)
    shadowed = {name: vars(layer).pop(name) for name in (*parameters, *buffers) if name in vars(layer)}
    unset = {name: None for name, tensor in own[0].items() if tensor is None}
    _set_slots(layer, unset | dict(parameters), {n: t for n, t in own[1].items() if n not in parameters} | {**buffers})
    try:
        yield
    finally:
        _set_slots(layer, *own[:2])
        layer._non_persistent_buffers_set = own[2]
        for name in (*own[0], *own[1]):
            vars(layer).pop(name, None)
        for name, value in shadowed.items():
            vars(layer).setdefault(name, value)


def _set_slots(layer: Any, parameters: Mapping[str, Any], buffers: Mapping[str, Any]) -> None:
    for slots, tensors in ((layer._parameters, parameters), (layer._buffers, buffers)):
        slots.clear()
        slots.update(tensors)
