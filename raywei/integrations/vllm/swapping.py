"""Putting stored weights into a running model. Its parameters stay the same objects."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.model_loader.reload import layerwise
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights
from vllm.model_executor.utils import weights_already_processed

from raywei.contracts.failures import bad_source
from raywei.device.copier import DeviceCopier, is_host
from raywei.integrations.vllm.running import (
    BuiltModel,
    Template,
    checkpoint_tensors,
    replacing_tensors,
    stays_in_place,
    tensor_like,
)
from raywei.integrations.vllm.slots import PARAMETERS, Slot, slots_of
from raywei.integrations.vllm.state_delta import Parcel, encoded, flags_of, quantises_while_reading
from raywei.memory.views import is_plain, span_of
from raywei.snapshot.tree import refusal
from raywei.snapshot.values import decode


class Swap:
    """Creating it changes nothing, and raises if the parcel cannot take the place of the running weights.

    On a device the weights are copied in place, so that CUDA graphs stay valid. On the host the model's storages
    are pointed at the parcel's memory, which stays shared.
    """

    def __init__(self, built: BuiltModel, running: Template, parcel: Parcel, template: Template, label: str) -> None:
        self._built, self._is_processed = built, running.is_processed
        self._facts, self._modules = template.layout["notes"]["tensors"], built.own_modules()
        self._rebinds = is_host(built.device) and not built.keeps_pointers
        self._stored: dict[int, torch.Tensor] = {}  # by the model's tensor
        self._pairs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # the model's tensor and its new value
        self._layers: dict[str, dict[str, Slot]] = defaultdict(dict)  # those that are post-processed
        self.rebound: list[torch.Tensor] = []  # the model's tensors that now lie in other memory
        self.has_begun = False
        for module in self._modules.values():
            getattr(module, "validate_weight_reload", lambda: None)()  # as vLLM's own reload does
        if difference := _difference(running.layout["notes"], template.layout["notes"]):
            raise refusal(f"{label} and the running weights differ in {difference}")
        for path, stored in flags_of(parcel).items():
            owner, _, name = path.rpartition(".")
            if owner in self._modules and not self._is_same_flag(self._modules[owner], name, stored):
                raise refusal(f"{label} and the running weights differ in {path}")
        for slot in slots_of(parcel):
            self._plan(slot, label)

    def commit(self) -> None:
        """After an error the model holds a mixture, until another swap succeeds."""
        device, self.has_begun = self._built.device, True
        with torch.no_grad(), DeviceCopier(device) as copier:
            self._put([*self._pairs.values()], copier)
            for path, slots in self._layers.items():
                self._process(self._modules[path], slots, copier)
            with weights_already_processed() if self._is_processed else contextlib.nullcontext():
                finalize_model_weights(self._built.model)
        if device.type != "cpu":
            torch.accelerator.synchronize()  # so that a failed copy shows before the ranks vote

    def _is_same_flag(self, module: Any, name: str, stored: Any) -> bool:
        """Compiled code may have read a flag, so none is changed. One that holds tensors cannot be compared."""
        value = encoded({name: stored})
        return bool(value) and value == encoded({name: vars(module).get(name)})

    def _plan(self, slot: Slot, label: str) -> None:
        owner, _, name = slot.path.rpartition(".")
        if (module := self._modules.get(owner)) is None:  # a draft's embedding, which its target's has replaced
            return
        ours = getattr(module, name, None)
        first = self._stored.setdefault(id(ours), slot.tensor) if torch.is_tensor(ours) else slot.tensor
        if first is not slot.tensor and not torch.equal(first, slot.tensor):  # vLLM tied them when they were equal
            raise bad_source(
                f"{label} has a {slot.path} of its own, and the model's is tied. Start a new engine on it."
            )
        if self._facts[slot.path].get("built"):  # this model's own value, which a sleep may have discarded
            if (initial := self._built.initial.get(slot.path)) is not None:
                slot = slot._replace(tensor=initial.clone())
            elif not self._is_post_processed(module, name):
                return
        if self._is_post_processed(module, name):
            self._layers[owner][name] = slot
        elif torch.is_tensor(ours) and ours.shape == slot.tensor.shape:
            self._pairs[id(ours)] = ours, slot.tensor
        else:
            raise refusal(f"post-processing gives {slot.path} another shape")

    def _is_post_processed(self, module: Any, name: str) -> bool:
        has_method = isinstance(getattr(module, "quant_method", None), QuantizeMethodBase)
        if self._is_processed or not has_method or quantises_while_reading(module):
            return False
        return not stays_in_place(module, name) and any(name in tensors for tensors in checkpoint_tensors(module))

    def _process(self, layer: Any, slots: dict[str, Slot], copier: DeviceCopier) -> None:
        """Post-process one layer as vLLM's reload does. Meanwhile the device holds that layer twice."""
        on_device = [slot for slot in slots.values() if not self._facts[slot.path].get("cpu")]
        moved = dict(zip((s.path for s in on_device), copier.move([s.tensor.data for s in on_device]), strict=True))
        parameters = {name: tensor for name, tensor in layer._parameters.items() if stays_in_place(layer, name)}
        # Aliases, since vLLM gives each of a layer's tensors a weight loader.
        buffers = {name: tensor.detach() for name, tensor in layer._buffers.items() if tensor is not None}
        built, running = checkpoint_tensors(layer), layer._parameters | layer._buffers
        for name, slot in slots.items():
            tensor = tensor_like((built[0] | built[1])[name], moved.get(slot.path, slot.tensor), layer)
            vars(tensor).update({mark: decode(one) for mark, one in self._facts[slot.path].get("marks", {}).items()})
            (parameters if slot.kind == PARAMETERS else buffers)[name] = tensor
        if self._built.device.type == "cpu" and isinstance(layer.quant_method, UnquantizedFusedMoEMethod):
            layer.quant_method.moe_kernel = None  # a CPU's experts are packed only when their kernel is built
        first_scales = vars(layer).setdefault("_raywei_scales", _kv_scales(layer))
        with replacing_tensors(layer, parameters, buffers):
            (info := layerwise.get_layerwise_info(layer)).reset()
            layerwise._layerwise_process(layer, info)
            results = {name: getattr(layer, name, None) for name in running}
        self._put([(running[name], new) for name, new in results.items() if running[name] is not None], copier)
        if self._built.device.type != "cpu" and _kv_scales(layer) != first_scales:
            raise ValueError("its KV cache scales differ, and kernels keep the old ones. Start a new engine on it")

    def _put(self, pairs: list[tuple[Any, Any]], copier: DeviceCopier) -> None:
        copies = []
        for ours, new in pairs:
            if new is None or ours.shape != new.shape:
                raise ValueError("post-processing gave a layer other tensors than it did when the engine started")
            if not (is_plain(ours) and is_plain(new)) or (ours.dtype, ours.stride()) != (new.dtype, new.stride()):
                ours.data.copy_(new.data)
            elif ours.data_ptr() == new.data_ptr() or not ours.numel():
                continue
            elif self._rebinds and span_of(ours) == (0, ours.nbytes) == (0, ours.untyped_storage().nbytes()):
                # All views of the storage follow. The slice is a storage of its own, so `new` stays as it is.
                ours.untyped_storage()._swap_data_ptr_(new.untyped_storage()[slice(*span_of(new))])
                self.rebound.append(ours)
            else:
                if self._rebinds and not (storage := ours.untyped_storage()).resizable():
                    storage._swap_data_ptr_(storage.clone())  # or it would keep the old artifact leased
                copies.append((ours.data, new.data))
        copier.fill(copies)


def _kv_scales(layer: Any) -> list[float | None]:
    """FlashInfer and CUDA graphs copy these once."""
    return [getattr(layer, f"_{name}_scale_float", None) for name in "qkv"]


def _difference(ours: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    """Return a tensor that only one of two loads stored, or that they treated differently."""

    def summary(notes: dict[str, Any]) -> dict[str, Any]:
        facts = notes["tensors"].items()
        return {path: fact.get("marks") for path, fact in facts} | dict.fromkeys(notes["removed"], "removed")

    one, other = summary(ours), summary(theirs)
    return next((path for path in one | other if one.get(path, ...) != other.get(path, ...)), None)
