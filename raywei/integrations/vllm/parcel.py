"""What vLLM's loading wrote into a model, apart from the model, and putting it into another.

A vLLM model also holds workspaces, kernels and references to its own parameters. So it is built for real, which
costs no more than reserving memory, and keeps all of those. Only the parcel goes through the restorer.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from raywei.memory.transfer import Courier
from raywei.memory.views import as_bytes
from raywei.models.whole.capture import Capture
from raywei.models.whole.changes import Snapshot
from raywei.models.whole.tree import plain_attributes, refusal, tensors_in, walk
from raywei.models.whole.values import UnencodableError, decode, encode

_PARAMETERS, _BUFFERS, _ATTRIBUTES = "_parameters", "_buffers", "__dict__"
_DONE = "_already_called_process_weights_after_loading"  # which would keep a hit from rebuilding a layer's kernel

Notes = dict[str, Any]


class Parcel(torch.nn.Module):
    """Its parameters, buffers and attributes are named by their whole paths in the model."""


class Packer:
    """Make it before the weights are read, call `note_reading` after, and `pack` at the stage to be cached."""

    def __init__(self, model: torch.nn.Module, *, strict: bool) -> None:
        self._model, self._strict, self._snapshot = model, strict, Snapshot(model, [_DONE])
        self._built = {path: _Built(tensor, is_weight) for path, _, tensor, is_weight in _slots(model)}
        weights = {_storage(tensor) for _, _, tensor, is_weight in _slots(model) if is_weight}
        self._hidden = [(path, t, _Built(t, False)) for path, t in _hidden(model) if _storage(t) not in weights]
        self._flags: dict[str, Any] = {}

    def note_reading(self) -> None:
        for path, tensor, built in self._hidden:
            if built.differs(tensor):
                raise refusal(f"its loader writes to a tensor inside {path}")
        changed = self._snapshot.changed(self._model)
        for place in walk(self._model):
            for name in changed[place.name] if place.alias_of is None else ():
                value = vars(place.module)[name]
                if not torch.is_tensor(value) and (self._strict or _encoded({name: value})):
                    self._flags[place.path(name)] = value

    def pack(self) -> tuple[Capture, Notes]:
        parcel, plain, facts = Parcel(), dict[int, torch.Tensor](), dict[str, Any]()
        vars(parcel).update(self._flags)
        now = {path: (kind, tensor, is_weight) for path, kind, tensor, is_weight in _slots(self._model)}
        for path, (kind, tensor, is_weight) in now.items():
            built = self._built.get(path)
            is_same = built is not None and built.tensor() is tensor
            if built and is_same and not is_weight and not built.differs(tensor):
                continue
            if id(tensor) not in plain:
                data = (
                    tensor.detach() if hasattr(tensor, "__tensor_flatten__") else tensor.data.as_subclass(torch.Tensor)
                )
                plain[id(tensor)] = torch.nn.Parameter(data, False) if kind == _PARAMETERS else data
            getattr(parcel, kind)[path] = plain[id(tensor)]
            marks = _encoded(vars(tensor))
            fact = {
                "new": not is_same,
                "saved": kind == _BUFFERS and is_weight,
                "cpu": tensor.is_cpu,
                "marks": {n: v for n, v in marks.items() if not (built and is_same and built.marks.get(n, ...) == v)},
                "borrowed": [] if is_same else sorted(vars(tensor).keys() - marks.keys()),
            }
            facts[path] = {name: value for name, value in fact.items() if value}
        removed = {path: _has(self._model, path) for path in self._built if path not in now}
        return Capture(parcel, {"": self._flags.keys()}), {"tensors": facts, "removed": removed}


class _Built:
    def __init__(self, tensor: torch.Tensor, is_weight: bool) -> None:
        self.tensor = weakref.ref(tensor)  # the loader must be able to free what it replaces
        self.marks = _encoded(vars(tensor))
        self._bytes = None if is_weight or tensor.is_meta else as_bytes(tensor).clone()

    def differs(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_meta and (self._bytes is None or not torch.equal(self._bytes, as_bytes(tensor)))


def require_fit(model: torch.nn.Module, notes: Notes) -> None:
    """Check all that `unpack` relies on, so that it cannot fail halfway."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for path, fact in notes["tensors"].items():
        module, _, name = path.rpartition(".")
        if module not in modules or not (fact.get("new") or torch.is_tensor(getattr(modules[module], name, None))):
            raise refusal(f"its loader adds the module of {path}")
    for path, _, tensor, is_weight in _slots(model):
        if (is_weight or tensor.is_meta) and path not in notes["tensors"] and path not in notes["removed"]:
            raise refusal(f"{path} would stay unset")


def unpack(model: torch.nn.Module, parcel: Parcel, notes: Notes, device: torch.device) -> None:
    """A tensor that the loader kept stays the same object, with its class and its `weight_loader`."""
    with Courier(device) as courier:
        placing = _Placing(model, courier)
        _unpack(model, parcel, notes, placing)
        courier.fill(placing.kept)


def _unpack(model: torch.nn.Module, parcel: Parcel, notes: Notes, placing: _Placing) -> None:
    modules, placed = dict(model.named_modules(remove_duplicate=False)), dict[int, Any]()
    for path, is_none in notes["removed"].items():
        module, name = _owner(modules, path)
        if hasattr(module, name):
            setattr(module, name, None) if is_none else delattr(module, name)
    own = {name: value for name, value in vars(parcel).items() if name not in vars(Parcel())}
    for kind, values in ((_PARAMETERS, parcel._parameters), (_BUFFERS, parcel._buffers), (_ATTRIBUTES, own)):
        for path, stored in values.items():
            module, name = _owner(modules, path)
            if (fact := notes["tensors"].get(path)) is None:
                vars(module)[name] = stored
                continue
            if id(stored) not in placed:
                placed[id(stored)] = placing.place(getattr(module, name, None), stored, fact)
            if name not in getattr(module, kind):
                for slots in (module._parameters, module._buffers, vars(module)):
                    slots.pop(name, None)
                if kind == _BUFFERS and not fact.get("saved"):
                    module._non_persistent_buffers_set.add(name)
            getattr(module, kind)[name] = placed[id(stored)]


class _Placing:
    def __init__(self, model: torch.nn.Module, courier: Courier) -> None:
        objects = {id(tensor) for _, _, tensor, _ in _slots(model)}
        self._viewed = {_storage(tensor) for _, tensor in _hidden(model) if id(tensor) not in objects}
        self._courier = courier
        self.kept: list[tuple[torch.Tensor, torch.Tensor]] = []  # the model's own memory, and what is to fill it

    def place(self, old: Any, stored: Any, fact: dict[str, Any]) -> torch.Tensor:
        if fact.get("new"):
            tensor = self._moved(stored, fact)
            tensor = torch.nn.Parameter(tensor, False) if isinstance(stored, torch.nn.Parameter) else tensor
            for name in fact.get("borrowed", ()):
                if hasattr(old, name):
                    vars(tensor)[name] = getattr(old, name)
        else:
            tensor = old
            alike = (old.shape, old.dtype, old.stride()) == (stored.shape, stored.dtype, stored.stride())
            if alike and 0 not in old.stride() and (not old.is_cpu or _storage(old) in self._viewed):
                self.kept.append((old.data, stored.detach()))  # which needs no more memory, and keeps views valid
            else:
                old.data = self._moved(stored, fact)
        vars(tensor).update({name: decode(value) for name, value in fact.get("marks", {}).items()})
        return tensor

    def _moved(self, stored: torch.Tensor, fact: dict[str, Any]) -> torch.Tensor:
        """One at a time, so that the device never holds more than one tensor twice."""
        return stored.detach() if fact.get("cpu") else self._courier.move([stored.detach()])[0]


def _slots(model: torch.nn.Module) -> Iterator[tuple[str, str, torch.Tensor, bool]]:
    """Each tensor's path and kind, and whether a checkpoint may hold it."""
    for place in walk(model):
        module = place.module
        for kind in (_PARAMETERS, _BUFFERS, _ATTRIBUTES) if place.alias_of is None else ():
            for name, tensor in getattr(module, kind).items():
                if isinstance(tensor, torch.Tensor):
                    is_weight = kind != _ATTRIBUTES and name not in module._non_persistent_buffers_set
                    yield place.path(name), kind, tensor, is_weight


def _hidden(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors inside its attributes' containers and objects."""
    places = walk(model)
    seen = {id(place.module) for place in places}
    for place in places:
        for name, value in plain_attributes(place.module).items():
            if not torch.is_tensor(value) and id(value) not in seen:
                yield from ((place.path(name), tensor) for tensor in tensors_in(value, seen, 2))
                seen.add(id(value))


def _storage(tensor: torch.Tensor) -> object:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _owner(modules: dict[str, torch.nn.Module], path: str) -> tuple[Any, str]:
    module, _, name = path.rpartition(".")
    return modules[module], name


def _has(model: torch.nn.Module, path: str) -> bool:
    module, _, name = path.rpartition(".")
    return hasattr(model.get_submodule(module), name)


def _encoded(values: dict[str, Any]) -> dict[str, Any]:
    """Those that can be stored."""
    found = {}
    for name, value in values.items():
        with contextlib.suppress(UnencodableError, RecursionError):
            found[name] = encode(value)
    return found
