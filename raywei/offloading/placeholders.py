"""Placeholders: tensors whose bytes are elsewhere. They stay the same objects, so optimisers and ties survive.

A placeholder is emptied, and its class is swapped for one that steps in when it is used.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from raywei.snapshot.tree import tensors_in

_STATE = "_raywei_dormant"

# What can be answered without the bytes: by the emptied tensor itself, or from the form that it had.
_OWN = frozenset(
    "device dtype element_size get_device grad grad_fn is_complex is_cpu is_cuda is_floating_point is_inference "
    "is_leaf is_meta is_nested is_quantized is_sparse itemsize layout requires_grad requires_grad_ _version".split()
)
_FORM = frozenset("__len__ dim is_contiguous nbytes ndim nelement numel shape size stride".split())


class Restorable(Protocol):
    def end(self) -> None:
        """Bring the bytes back, or raise if that cannot be done."""


class Form(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class PlaceholderState(NamedTuple):
    restorables: Sequence[Restorable]  # a subclass has one for each tensor inside it
    form: Form | None  # None for a subclass, which is not emptied


def placeholder_state(tensor: torch.Tensor) -> PlaceholderState | None:
    return vars(tensor).get(_STATE)


def make_placeholder(tensor: torch.Tensor, state: PlaceholderState) -> None:
    if placeholder_state(tensor) is None:
        tensor.__class__ = _placeholder_class(type(tensor))
    vars(tensor)[_STATE] = state


def revive(tensor: torch.Tensor) -> None:
    if vars(tensor).pop(_STATE, None) is not None:
        tensor.__class__ = type(tensor).__bases__[0]


def set_device(wrapper: torch.Tensor, device: torch.device) -> None:
    """Make a tensor subclass report `device`, to which the tensors inside it have moved."""
    with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(False):
        twin = torch.Tensor._make_wrapper_subclass(
            type(wrapper),
            wrapper.shape,
            wrapper.stride(),
            dtype=wrapper.dtype,
            device=device,
            requires_grad=wrapper.requires_grad,
        )
        torch._C._swap_tensor_impl(wrapper, twin)


def _needed(tensor: torch.Tensor) -> Any:
    for restorable in state.restorables if (state := placeholder_state(tensor)) else ():
        restorable.end()
    revive(tensor)
    return tensor


def _intercept(_: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs, name = kwargs or {}, getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        name = func.__self__.__name__
    if (name in _OWN or name in _FORM) and args and torch.is_tensor(args[0]) and (state := placeholder_state(args[0])):
        with torch._C.DisableTorchFunctionSubclass():
            if name in _OWN or state.form is None:
                return func(*args, **kwargs)
            twin = torch.empty_strided(state.form.shape, state.form.stride, dtype=args[0].dtype, device="meta")
            return func(twin, *args[1:], **kwargs)
    for tensor in tensors_in((args, kwargs)):
        _needed(tensor)
    return func(*args, **kwargs)


@functools.cache
def _placeholder_class(kind: Any) -> Any:
    members = {
        "__slots__": (),
        "__torch_function__": classmethod(_intercept),
        "__deepcopy__": lambda self, memo: copy.deepcopy(_needed(self), memo),
        "__reduce_ex__": lambda self, protocol: _needed(self).__reduce_ex__(protocol),
        "__repr__": lambda self: f"<dormant {kind.__name__}: {tuple(self.shape)}, {self.dtype}, {self.device}>",
    }
    return type(kind)(f"Dormant{kind.__name__}", (kind,), members)
