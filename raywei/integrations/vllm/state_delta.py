"""The state that vLLM's loading writes into a model: capturing it as a `Parcel`, and applying it to another.

A vLLM model also holds workspaces, kernels and references to its own parameters. So it is built for real, which
costs no more than reserving memory, and keeps all of those. Only the parcel goes through the restorer.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch

from raywei.device.copier import DeviceCopier
from raywei.integrations.vllm.placing import TensorPlacer
from raywei.integrations.vllm.slots import BUFFERS, PARAMETERS, Digests, Slot, hidden_in, slots_of, storage_key
from raywei.memory.views import as_bytes
from raywei.snapshot.attribute_diff import AttributeDiff
from raywei.snapshot.capture import Capture
from raywei.snapshot.restore import ModelRestorer
from raywei.snapshot.tree import ModuleEntry, refusal, tensors_in, walk
from raywei.snapshot.values import SCALARS, UnencodableError, encode
from raywei.store.lease import HostWeightLease

DONE = "_already_called_process_weights_after_loading"  # which would keep a hit from rebuilding a layer's kernel

DeltaInfo = dict[str, Any]


class Parcel(torch.nn.Module):
    """Holds the state under each tensor's full path. Stored artifacts name this class, so keep its name."""


class _Built(NamedTuple):
    """A slot's tensor as the model's constructor left it."""

    tensor: weakref.ref[torch.Tensor]  # the loader must be able to free what it replaces
    marks: dict[str, Any]
    shape: torch.Size
    digest: bytes | None  # None for one that is stored in any case


class DeltaBuilder:
    """Create it before the weights are read, call `record_reading` after that, and `pack` at the capture point."""

    def __init__(self, model: torch.nn.Module, optional: Collection[torch.Tensor] = ()) -> None:
        """`optional` are weights that may stay unread. They are zeroed, so that no unset memory is stored."""
        self._model, self._snapshot = model, AttributeDiff(model, [DONE])
        for tensor in optional:
            tensor.data.zero_()
        self._optional = [weakref.ref(tensor) for tensor in optional]
        slots, digests = [*slots_of(model)], Digests()
        weights = {storage_key(slot.tensor) for slot in slots if slot.is_weight}
        self._built: dict[str, _Built] = {}
        for path, _, tensor, is_weight in slots:
            is_stored = hasattr(tensor, "weight_loader") if is_weight else storage_key(tensor) in weights
            digest = None if is_stored else digests.of(tensor)
            self._built[path] = _Built(weakref.ref(tensor), encoded(vars(tensor)), tensor.shape, digest)
        self._hidden = [(path, t, digests.of(t)) for path, t in hidden_in(model) if storage_key(t) not in weights]
        self._methods = {submodule.name: _method_state(submodule.module) for submodule in walk(model)}
        self._flags: dict[str, Any] = {}
        self._loaded: Collection[str] | None = None

    def record_reading(self, loaded: Collection[str] | None = None) -> None:
        """Record what reading changed. `loaded` has the names of the weights that the model says it read, if any."""
        self._loaded = loaded
        changed = self._snapshot.changed(self._model)
        for submodule in walk(self._model):
            # Such a layer is post-processed already, and on a hit its method sets again what cannot be stored.
            is_done = quantises_while_reading(submodule.module)
            if not is_done and self._has_changed_method(submodule):
                raise refusal(f"its loader changes the quantisation method of {submodule.name}, which is not stored")
            for name in changed[submodule.name] if submodule.alias_of is None else ():
                value = vars(submodule.module)[name]
                if not torch.is_tensor(value) and (not is_done or encoded({name: value})):
                    self._flags[submodule.path(name)] = value

    def pack(self) -> tuple[Capture, DeltaInfo]:
        parcel, plain, facts = Parcel(), dict[int, torch.Tensor](), dict[str, Any]()
        vars(parcel).update(self._flags)
        now, digests = {slot.path: slot for slot in slots_of(self._model)}, Digests()
        self._require_nothing_hidden(now.values(), digests)
        zeros = self._still_zero(now.values())
        for path, slot in now.items():
            if path not in zeros and (fact := self._fact_of(slot, digests)) is not None:
                if id(slot.tensor) not in plain:
                    plain[id(slot.tensor)] = _plain(slot)
                getattr(parcel, slot.kind)[path], facts[path] = plain[id(slot.tensor)], fact
        removed = {path: _has(self._model, path) for path in self._built if path not in now}
        loader_info = {"tensors": facts, "removed": removed} | ({"zeros": zeros} if zeros else {})
        return Capture(parcel, {"": self._flags.keys()}), loader_info

    def unviewed_parameters(self) -> list[torch.Tensor]:
        """Return those that share their storage with no other tensor of the model."""
        tensors = [*(slot.tensor for slot in slots_of(self._model)), *(t for _, t in hidden_in(self._model))]
        users = Counter(storage_key(tensor) for tensor in {id(tensor): tensor for tensor in tensors}.values())
        return [parameter for parameter in self._model.parameters() if users[storage_key(parameter)] == 1]

    def _still_zero(self, slots: Collection[Slot]) -> list[str]:
        """Return the paths of the optional weights that loading left alone. A hit zeroes them in place."""
        optional = {id(tensor()) for tensor in self._optional}
        alone = {id(tensor) for tensor in self.unviewed_parameters() if id(tensor) in optional} if optional else ()
        return [
            path
            for path, _, tensor, _ in slots
            if id(tensor) in alone
            and (built := self._built.get(path))
            and (built.tensor() is tensor and built.shape == tensor.shape and built.marks == encoded(vars(tensor)))
            and not as_bytes(tensor.detach()).any()
        ]

    def _has_changed_method(self, submodule: ModuleEntry) -> bool:
        """Whether reading post-processed this layer. A hit would do that a second time, or lack a kernel."""
        before, now = self._methods.get(submodule.name), _method_state(submodule.module)
        pairs = [(before.get(name), now.get(name)) for name in before | now] if before else []
        return any(old is not new and not (type(old) in SCALARS and old == new) for old, new in pairs)

    def _require_nothing_hidden(self, slots: Collection[Slot], digests: Digests) -> None:
        """Refuse if loading changed a tensor outside the slots, since such tensors are not stored."""
        for path, tensor, digest in self._hidden:
            if digests.of(tensor) != digest:
                raise refusal(f"its loader writes to a tensor inside {path}")
        known = [*(slot.tensor for slot in slots), *(t for _, t, _ in self._hidden), *tensors_in(self._flags)]
        storages = set(map(storage_key, known))
        for path, tensor in hidden_in(self._model):
            if tensor.numel() and not tensor.is_meta and storage_key(tensor) not in storages:
                raise refusal(f"its loader puts a tensor inside {path}")

    def _fact_of(self, slot: Slot, digests: Digests) -> dict[str, Any] | None:
        """What a restore has to know about a tensor, or None if it need not be stored."""
        (path, kind, tensor, is_weight), built = slot, self._built.get(slot.path)
        if built is not None and built.tensor() is not tensor:
            built = None
        is_unread = not is_weight or (self._loaded is not None and path not in self._loaded)
        is_unchanged = bool(built and built.digest and is_unread and built.digest == digests.of(tensor))
        if built and not is_weight and (is_unchanged or tensor.is_meta):
            return None
        marks = encoded(vars(tensor))
        fact = {
            "new": built is None,
            "saved": kind == BUFFERS and is_weight,
            "cpu": tensor.is_cpu,
            "marks": {name: mark for name, mark in marks.items() if not (built and built.marks.get(name, ...) == mark)},
            "borrowed": [] if built else sorted(vars(tensor).keys() - marks.keys()),
            # The constructor's own value, which may come from a file outside the key. Zeros prove nothing, since
            # unset memory and a checkpoint may both have them.
            "built": is_unchanged and bool(as_bytes(tensor.detach()).any()),
        }
        return {name: value for name, value in fact.items() if value}


def quantises_while_reading(layer: torch.nn.Module) -> bool:
    return bool(getattr(getattr(layer, "quant_method", None), "uses_meta_device", False))


def restore_parcel(lease: HostWeightLease) -> tuple[Parcel, DeltaInfo]:
    """Restore a parcel on the host, where its tensors map the lease."""
    parcel = Parcel()
    plan = ModelRestorer(device="cpu").plan_restore(parcel, lease)
    plan.commit()
    nodes, attributes = plan.layout["nodes"], plan.layout["modules"][0].get("attributes", ())
    on_cpu = {path: ["device" not in nodes[n] for n in _node_numbers(value)] for path, value in attributes}
    return parcel, plan.layout["notes"] | {"on cpu": on_cpu}


def flags_of(parcel: Parcel) -> dict[str, Any]:
    """Return what reading set besides tensors, by path."""
    empty = vars(Parcel())
    return {path: value for path, value in vars(parcel).items() if path not in empty and not torch.is_tensor(value)}


def require_fit(model: torch.nn.Module, loader_info: DeltaInfo) -> None:
    """Check that the parcel has a place for each of its tensors, and leaves no weight unset."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for path, fact in loader_info["tensors"].items():
        module, _, name = path.rpartition(".")
        if module not in modules or not (fact.get("new") or torch.is_tensor(getattr(modules[module], name, None))):
            raise refusal(f"its loader adds the module of {path}")
    accounted = {*loader_info["tensors"], *loader_info["removed"], *loader_info.get("zeros", ())}
    for path, _, tensor, is_weight in slots_of(model):
        if (is_weight or tensor.is_meta) and path not in accounted:
            raise refusal(f"{path} would stay unset")


def unpack(model: torch.nn.Module, parcel: Parcel, loader_info: DeltaInfo, device: torch.device) -> None:
    """Put a parcel into the model. A tensor that the loader kept stays the same object, with its `weight_loader`."""
    attributes = {name: value for name, value in vars(parcel).items() if name not in vars(Parcel())}
    for path in loader_info.get("zeros", ()):
        model.get_parameter(path).data.zero_()
    with DeviceCopier(device) as copier:
        TensorPlacer(model, copier, loader_info).run(parcel._parameters, parcel._buffers, attributes)


def _node_numbers(value: Any) -> Iterator[int]:
    """Yield the node number of each tensor inside a stored value, in order."""
    if type(value) is list:
        if value[0] == "tensor" and type(value[1]) is int:
            yield value[1]
        else:
            for part in value:
                yield from _node_numbers(part)


def _method_state(layer: torch.nn.Module) -> dict[str, Any]:
    """Snapshot a layer's quantisation method with its class, which Humming's loader swaps for unquantised weights."""
    method = getattr(layer, "quant_method", None)
    return {**getattr(method, "__dict__", {}), "__class__": type(method), DONE: vars(layer).get(DONE)}


def _plain(slot: Slot) -> torch.Tensor:
    tensor = slot.tensor
    data = tensor.detach() if hasattr(tensor, "__tensor_flatten__") else tensor.data.as_subclass(torch.Tensor)
    return torch.nn.Parameter(data, False) if slot.kind == PARAMETERS else data


def _has(model: torch.nn.Module, path: str) -> bool:
    module, _, name = path.rpartition(".")
    return hasattr(model.get_submodule(module), name)


def encoded(values: dict[str, Any]) -> dict[str, Any]:
    """Encode those values that can be stored."""
    found = {}
    for name, value in values.items():
        with contextlib.suppress(UnencodableError, RecursionError):
            found[name] = encode(value)
    return found
