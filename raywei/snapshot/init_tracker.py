"""Tracking which tensors hold random numbers or uninitialised memory. Neither may be cached."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from raywei.snapshot.tree import tensors_in

RANDOM, UNSET = "initialised at random", "never initialised"

_ALLOCATING = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})
_OVERWRITING = frozenset({"copy_", "fill_", "zero_"})


class InitTracker(TorchDispatchMode):
    """Follows what this thread computes inside its block, which may be entered many times."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._faults: weakref.WeakKeyDictionary[torch.UntypedStorage, str] = weakref.WeakKeyDictionary()

    def fault_of(self, tensor: torch.Tensor) -> str | None:
        return next((self._faults.get(storage) for storage in _storages(tensor)), None)

    def forget(self, tensors: object) -> None:
        for storage in _storages(tensors):
            self._faults.pop(storage, None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.is_view:
            return result
        name = func.overloadpacket.__name__
        # The first argument of these gives only a shape, or is lost.
        ignores_first = name.endswith("_like") or name.startswith("new_") or (name in _OVERWRITING and _fills(args[0]))
        faults = {self._faults.get(storage) for storage in _storages([args[ignores_first:], kwargs])}
        if name in _ALLOCATING:
            fault: str | None = UNSET
        elif torch.Tag.nondeterministic_seeded in func.tags or RANDOM in faults:
            fault = RANDOM
        else:  # a write to any part counts as setting all, since tables are often filled a slice at a time
            fault = UNSET if UNSET in faults and not func._schema.is_mutable else None
        for storage in _storages(result):
            if fault:
                self._faults[storage] = fault
            else:
                self._faults.pop(storage, None)
        return result


def _fills(tensor: torch.Tensor) -> bool:
    return all(storage.nbytes() == tensor.nbytes for storage in _storages(tensor))


def _storages(value: object) -> Iterator[torch.UntypedStorage]:
    for tensor in tensors_in(value):
        tensor = getattr(tensor, "_local_tensor", tensor)
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not tensor.is_meta:
            yield tensor.untyped_storage()
