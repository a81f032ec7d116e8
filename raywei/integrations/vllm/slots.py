"""Where a vLLM model keeps its tensors: in its modules' slots, or inside other objects."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from raywei.memory.views import as_bytes, is_plain
from raywei.snapshot.tree import plain_attributes, tensors_in, walk

PARAMETERS, BUFFERS, ATTRIBUTES = "_parameters", "_buffers", "__dict__"


class Slot(NamedTuple):
    """A module's parameter, buffer or tensor attribute."""

    path: str
    kind: str
    tensor: torch.Tensor
    is_weight: bool  # whether a checkpoint may hold it


def slots_of(model: torch.nn.Module) -> Iterator[Slot]:
    for submodule in walk(model):
        module = submodule.module
        for kind in (PARAMETERS, BUFFERS, ATTRIBUTES) if submodule.alias_of is None else ():
            for name, tensor in getattr(module, kind).items():
                if isinstance(tensor, torch.Tensor):
                    is_weight = kind != ATTRIBUTES and name not in module._non_persistent_buffers_set
                    yield Slot(submodule.path(name), kind, tensor, is_weight)


def hidden_in(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors inside the modules' containers and objects, and in other tensors' attributes."""
    submodules = walk(model)
    seen = {id(submodule.module) for submodule in submodules}
    for submodule in submodules:
        for name, value in (
            submodule.module._parameters | submodule.module._buffers | plain_attributes(submodule.module)
        ).items():
            if id(value) not in seen and not hasattr(value, "__tensor_flatten__"):
                inner = vars(value) if torch.is_tensor(value) else value
                yield from ((submodule.path(name), tensor) for tensor in tensors_in(inner, seen, 2))
                seen.add(id(value))


def storage_key(tensor: torch.Tensor) -> object:
    """Return a key that is equal for live tensors that share memory."""
    return (tensor.device, tensor.untyped_storage().data_ptr()) if is_plain(tensor) and tensor.numel() else id(tensor)


class Digests:
    """Digests of tensors at one moment. A workspace that every layer refers to is read once."""

    def __init__(self) -> None:
        self._known: dict[object, bytes] = {}

    def of(self, tensor: torch.Tensor) -> bytes | None:
        """Return the digest, or None for a tensor whose bytes cannot be read, such as one on the meta device."""
        if not is_plain(tensor):
            return None
        view = storage_key(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        if view not in self._known:
            self._known[view] = hashlib.sha256(as_bytes(tensor.detach()).numpy().data).digest()
        return self._known[view]
