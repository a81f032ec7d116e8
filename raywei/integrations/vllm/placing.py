"""Putting stored tensors into a vLLM model, on its device, such that views stay views."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from raywei.device.copier import DeviceCopier, is_host
from raywei.integrations.vllm.slots import ATTRIBUTES, BUFFERS, PARAMETERS, hidden_in, slots_of, storage_key
from raywei.memory.views import is_plain, span_of
from raywei.snapshot.values import decode, encode


@dataclasses.dataclass
class _ArtifactTensor:
    """One stored tensor object, and the slots of the model that it goes into."""

    stored: torch.Tensor
    fact: dict[str, Any]
    slots: list[tuple[str, str]] = dataclasses.field(default_factory=list)  # kinds and paths; none inside a container
    placed: torch.Tensor | None = None


class TensorPlacer:
    """Works through one storage at a time, so that the device holds at most one storage twice."""

    def __init__(self, model: torch.nn.Module, copier: DeviceCopier, loader_info: dict[str, Any]) -> None:
        self._copier, self._loader_info = copier, loader_info
        self._modules = dict(model.named_modules(remove_duplicate=False))
        objects = {id(slot.tensor) for slot in slots_of(model)}
        self._viewed = {storage_key(tensor) for _, tensor in hidden_in(model) if id(tensor) not in objects}
        self._entries: dict[int, _ArtifactTensor] = {}
        self._fills: list[tuple[torch.Tensor, torch.Tensor]] = []  # the model's own memory, and what is to fill it

    def run(self, parameters: Mapping[str, Any], buffers: Mapping[str, Any], attributes: Mapping[str, Any]) -> None:
        for path, is_none in self._loader_info["removed"].items():
            module, name = self._owner(path)
            if hasattr(module, name):
                setattr(module, name, None) if is_none else delattr(module, name)
        others = {}
        for kind, values in ((PARAMETERS, parameters), (BUFFERS, buffers), (ATTRIBUTES, attributes)):
            for path, value in values.items():
                if (fact := self._loader_info["tensors"].get(path)) is None:
                    others[path] = self._take_apart(path, value)
                else:
                    self._entries.setdefault(id(value), _ArtifactTensor(value, fact)).slots.append((kind, path))
        groups: dict[object, list[_ArtifactTensor]] = defaultdict(list)
        for entry in self._entries.values():
            groups[storage_key(entry.stored)].append(entry)
        for group in groups.values():
            if not all(entry.fact.get("built") for entry in group):
                for entry, data in zip(group, self._memory_for(group), strict=True):
                    self._install(entry, data)
        self._copier.fill(self._fills)
        for path, (encoded, entries) in others.items():
            module, name = self._owner(path)
            vars(module)[name] = decode(encoded, [entry.placed for entry in entries])

    def _take_apart(self, path: str, value: Any) -> tuple[Any, list[Any]]:
        """Encode an attribute that is no tensor, and return it with the entries of the tensors inside it."""
        entries: list[_ArtifactTensor] = []
        on_cpu = itertools.chain(self._loader_info.get("on cpu", {}).get(path, ()), itertools.repeat(False))

        def refer(tensor: torch.Tensor) -> list[Any]:
            entries.append(
                self._entries.setdefault(id(tensor), _ArtifactTensor(tensor, {"new": True, "cpu": next(on_cpu)}))
            )
            return ["tensor", len(entries) - 1]

        return encode(value, refer), entries

    def _memory_for(self, group: list[_ArtifactTensor]) -> list[torch.Tensor]:
        """Tensors that will hold the values of one storage's entries, and that share memory as those do."""
        stored = [entry.stored.detach() for entry in group]
        pairs = [
            (old.data, new)
            for entry, new in zip(group, stored, strict=True)
            if (old := self._fillable(entry)) is not None
        ]
        for old, new in pairs:
            if all(_covers(new, other) for other in stored):
                self._fills.append((old, new))
                return [_view_within(old, new, other) for other in stored]
        shifts = {(storage_key(old), span_of(old)[0] - span_of(new)[0]) for old, new in pairs}
        if len(pairs) == len(group) and len(shifts) == 1:
            self._fills += pairs
            return [old for old, _ in pairs]
        return stored if group[0].fact.get("cpu") else self._copier.move(stored)

    def _fillable(self, entry: _ArtifactTensor) -> torch.Tensor | None:
        """Return the model's own tensor, if copying into it is better than replacing it with the shared one."""
        old, stored = None if entry.fact.get("new") else self._old(entry), entry.stored
        if old is None or not (is_plain(old) and is_plain(stored) and old.numel()) or 0 in old.stride():
            return None
        device = "cpu" if entry.fact.get("cpu") else self._copier.device.type
        if (old.shape, old.dtype, old.stride(), old.device.type) != (
            stored.shape,
            stored.dtype,
            stored.stride(),
            device,
        ):
            return None
        # On a device, filling needs no more memory. On the host, it keeps others' views and a device's access valid.
        is_pinned = self._copier.device.type != "cpu" and old.is_cpu and old.is_pinned()
        return old if not is_host(old.device) or is_pinned or storage_key(old) in self._viewed else None

    def _install(self, entry: _ArtifactTensor, data: torch.Tensor) -> None:
        old: Any = self._old(entry)
        if entry.fact.get("new"):
            tensor = torch.nn.Parameter(data, False) if isinstance(entry.stored, torch.nn.Parameter) else data
            for name in entry.fact.get("borrowed", ()):
                if hasattr(old, name):
                    vars(tensor)[name] = getattr(old, name)
        else:
            tensor, old.data = old, data
        vars(tensor).update({name: decode(value) for name, value in entry.fact.get("marks", {}).items()})
        entry.placed = tensor
        for kind, path in entry.slots:
            module, name = self._owner(path)
            if name not in getattr(module, kind):
                for slots in (module._parameters, module._buffers, vars(module)):
                    slots.pop(name, None)
                if kind == BUFFERS and not self._loader_info["tensors"][path].get("saved"):
                    module._non_persistent_buffers_set.add(name)
            getattr(module, kind)[name] = tensor

    def _old(self, entry: _ArtifactTensor) -> torch.Tensor | None:
        return getattr(*self._owner(entry.slots[0][1]), None) if entry.slots else None

    def _owner(self, path: str) -> tuple[Any, str]:
        module, _, name = path.rpartition(".")
        return self._modules[module], name


def _covers(whole: torch.Tensor, view: torch.Tensor) -> bool:
    """Whether filling `whole` fills `view`, which shares its storage."""
    (start, end), (first, last) = span_of(whole), span_of(view)
    return end - start == whole.nbytes and start <= first and last <= end


def _view_within(old: torch.Tensor, new: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    """Return the view of `old` that lies where `view` lies in `new`."""
    offset, rest = divmod(span_of(old)[0] + span_of(view)[0] - span_of(new)[0], view.element_size())
    if rest:
        raise ValueError("a view would be misaligned in the model's own memory")
    empty = torch.empty(0, dtype=view.dtype, device=old.device)
    return empty.set_(old.untyped_storage(), offset, view.shape, view.stride())
