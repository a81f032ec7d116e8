"""Walking a model: its modules, and the tensors inside their attributes."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import torch
from torch.distributed._composable_state import _State
from torch.distributed.device_mesh import DeviceMesh

from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, fail
from raywei.snapshot.values import SCALARS

# What every module has. Capture handles the first set itself.
SLOTS = frozenset({"_parameters", "_buffers", "_non_persistent_buffers_set", "_modules", "training"})
_BUILT_IN = frozenset(vars(torch.nn.Module()))
# FSDP2's state is not entered either. It reads its modules' parameters again before the first forward pass.
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, DeviceMesh, _State)


class ModuleEntry(NamedTuple):
    name: str
    module: torch.nn.Module
    alias_of: str | None  # the name under which the same module came earlier

    @property
    def outline(self) -> list[str | None]:
        return [self.name, type(self.module).__name__, self.alias_of]

    def path(self, slot: str) -> str:
        return f"{self.name}.{slot}" if self.name else slot


def walk(model: torch.nn.Module) -> list[ModuleEntry]:
    submodules: list[ModuleEntry] = []
    names: dict[int, str] = {}
    pending = [("", model)]
    while pending:
        name, module = pending.pop()
        submodules.append(ModuleEntry(name, module, names.get(id(module))))
        if id(module) not in names:
            names[id(module)], prefix = name, name and f"{name}."
            pending += [
                (prefix + child, inner) for child, inner in reversed(module._modules.items()) if inner is not None
            ]
    return submodules


def plain_attributes(module: torch.nn.Module) -> dict[str, Any]:
    """Return a module's attributes, without scalars and those that every module has."""
    own = vars(module)
    return {name: own[name] for name in sorted(own.keys() - _BUILT_IN) if type(own[name]) not in SCALARS}


def tensors_in(value: Any, known: Container[int] = (), objects: int = 0, _depth: int = 8) -> Iterator[torch.Tensor]:
    """Yield the tensors in a value. It enters containers and up to `objects` nested objects, but no `known` id."""
    if isinstance(value, torch.Tensor):
        yield value
        return
    if type(value) in SCALARS or not _depth or id(value) in known:
        return
    if isinstance(value, dict):
        inner: Any = value.values()
    elif isinstance(value, list | tuple | set | frozenset):
        inner = value
    elif objects and not isinstance(value, _CODE):
        inner, objects = getattr(value, "__dict__", {}).values(), objects - (not dataclasses.is_dataclass(value))
    else:
        return
    for item in inner:
        yield from tensors_in(item, known, objects, _depth - 1)


def plain_parts(tensor: Any) -> Iterator[torch.Tensor]:
    """Yield the tensor, or those inside it if it is a subclass around others."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from plain_parts(getattr(tensor, name))
    elif isinstance(tensor, torch.Tensor):
        yield tensor


def refusal(reason: str) -> HostWeightError:
    """The error for a model that could not be restored exactly, and so is not cached."""
    return fail(ResolutionStage.PRODUCTION, FailureCode.PRODUCER_UNSUPPORTED, f"It cannot be cached: {reason}.")
