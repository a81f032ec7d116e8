"""Running a loader under torch's default settings, so that the first caller's settings do not shape an artifact.

The default dtype and device are left alone: callers mean them, and they are in the key.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

from raywei.integrations.library import loader_lock
from raywei.integrations.serving import serving
from raywei.memory.openmp import single_threaded

# Paths under torch.backends. A precision of "none" is inherited, so each comes after the one that it inherits from.
_DEFAULTS = {
    "fp32_precision": "none",
    "cudnn.fp32_precision": "none",
    "cudnn.conv.fp32_precision": "tf32",
    "cudnn.enabled": True,
    "cudnn.benchmark": False,
    "cuda.matmul.fp32_precision": "none",
    "cuda.matmul.allow_fp16_accumulation": False,
    "cuda.matmul.allow_fp16_reduced_precision_reduction": True,
    "cuda.matmul.allow_bf16_reduced_precision_reduction": True,
    "mkldnn.matmul.fp32_precision": "none",
    "mkldnn.conv.fp32_precision": "none",
    "mkldnn.enabled": True,
}
_MATMULS = ("cuda.matmul.fp32_precision", "mkldnn.matmul.fp32_precision")

_C: Any = torch._C


@contextlib.contextmanager
def default_modes() -> Iterator[None]:
    """Leave this thread's autocast, grad and inference modes, and its torch function and dispatch modes."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))  # which also enables gradients
        stack.enter_context(_C._DisableAutocast())
        if _C._len_torch_dispatch_stack():
            stack.enter_context(_disable_current_modes())
        # torch keeps the default device's mode at the bottom of the stack.
        while (depth := _C._len_torch_function_stack()) and not _is_device(_C._get_function_stack_at(depth - 1)):
            stack.callback(_C._push_on_torch_function_stack, _C._pop_torch_function_stack())
        yield


@contextlib.contextmanager
def default_arithmetic() -> Iterator[None]:
    """Hold the loader lock, and compute with torch's default precision."""
    with loader_lock, contextlib.ExitStack() as stack:
        if (current := serving.get()) is None:
            stack.enter_context(default_flags())
        elif current.computes and _has_other_flags():  # otherwise they matter only in the steps that hold anyway
            stack.enter_context(current.hold())
        yield


@contextlib.contextmanager
def default_flags() -> Iterator[None]:
    """Most of these flags are process-wide."""
    with contextlib.ExitStack() as stack:
        for path, default in _DEFAULTS.items():
            if _read(path) not in (default, None):
                stack.callback(_write, path, _read(path))
                _write(path, default)
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            for path in filter(_read, _MATMULS):  # which setting the precision overwrites
                stack.callback(_write, path, _read(path))
            stack.callback(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision("highest")
        if sys.float_info.min / 2 == 0:  # torch has no getter for set_flush_denormal
            stack.callback(torch.set_flush_denormal, True)
            stack.enter_context(single_threaded())  # OpenMP's threads keep the setting that they began with
            torch.set_flush_denormal(False)
        yield


def _has_other_flags() -> bool:
    differs = any(_read(path) not in (default, None) for path, default in _DEFAULTS.items())
    return differs or torch.get_float32_matmul_precision() != "highest" or sys.float_info.min / 2 == 0


def _is_device(mode: object) -> bool:
    return isinstance(mode, DeviceContext)


def _read(path: str) -> Any:
    """Return a flag of `torch.backends`, or None if this version of torch lacks it."""
    found: Any = torch.backends
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def _write(path: str, value: object) -> None:
    *owners, name = path.split(".")
    setattr(functools.reduce(getattr, owners, torch.backends), name, value)
