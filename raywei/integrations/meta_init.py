"""Building an empty model quickly. torch computes on meta tensors in Python, at up to a millisecond an operator."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from raywei.integrations.serving import serving
from raywei.snapshot.values import SCALARS

# Each gives a new tensor, or with "_" its first argument, and its form follows from those of its arguments.
_ARITHMETIC = frozenset(
    "abs add bitwise_and bitwise_or cat clamp div ge gt le lshift lt mul neg or round rshift sign sub sum truediv "
    "where".split()
)


class MetaInitMode(TorchFunctionMode):
    """Active while an empty model is built. It skips initialising meta tensors, which changes nothing.

    A quantiser or a converter does the same arithmetic on every layer, so only the first of each form is computed.
    """

    def __init__(self) -> None:
        self._random_state, self._drew = torch.get_rng_state(), False
        self._results: dict[object, tuple[torch.Size, tuple[int, ...], torch.dtype] | None] = {}

    def rewind(self) -> None:
        """Undo the random draws of building, if any, so that a seeded load is unchanged. Other threads may draw."""
        if self._drew and serving.get() is None:  # an update has undone them already
            torch.set_rng_state(self._random_state)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_init, is_arithmetic, is_random = _kind_of(getattr(func, "__module__", None), getattr(func, "__name__", ""))
        if is_init and getattr(kwargs.get("tensor"), "is_meta", False):
            return kwargs["tensor"]
        if is_arithmetic and "out" not in kwargs and (forms := _form_of([*args, *kwargs.items()])) is not None:
            return self._compute_once((func, forms, torch.get_default_dtype()), func, args, kwargs)
        result = func(*args, **kwargs)
        if is_random:
            self._drew |= getattr(result, "is_cpu", False)
        return result

    def _compute_once(self, call: object, func: Any, args: Any, kwargs: Any) -> Any:
        if call in self._results:
            if (form := self._results[call]) is None:
                return args[0]
            return torch.empty_strided(form[0], form[1], dtype=form[2], device="meta")
        result = func(*args, **kwargs)
        if type(result) is torch.Tensor and result.is_meta:
            self._results[call] = None if args and result is args[0] else (result.shape, result.stride(), result.dtype)
        return result


@functools.cache
def _kind_of(module: str | None, name: str) -> tuple[bool, bool, bool]:
    """Whether a function initialises a tensor, is arithmetic, and draws random numbers."""
    is_random = any(word in name for word in ("rand", "normal", "uniform"))
    return module == "torch.nn.init", name.strip("_") in _ARITHMETIC, is_random


def _form_of(value: Any) -> object:
    """Return all that decides a result, or None unless the value has only constants and plain meta tensors."""
    kind = type(value)
    if kind in (torch.Tensor, torch.nn.Parameter):
        is_plain = value.is_meta and not (value.requires_grad and torch.is_grad_enabled())
        return (value.shape, value.stride(), value.dtype) if is_plain else None
    if kind in (list, tuple):
        forms = tuple(map(_form_of, value))
        return None if None in forms else forms
    return (kind, value) if kind in SCALARS or kind is torch.dtype else None
