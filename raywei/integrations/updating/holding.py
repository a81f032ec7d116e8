"""Holding a model's calls while a loader changes the whole process. Importing this wraps `torch.set_default_dtype`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar

import torch

from raywei.integrations.ambient import default_flags
from raywei.integrations.serving import Serving, serving
from raywei.integrations.updating.gate import CallGate


@contextlib.contextmanager
def while_serving(gate: CallGate, computes: bool) -> Iterator[None]:
    """Run a load in this thread, on the host unless its arguments name a device, unseen by the model's calls."""
    hold = _Hold(gate)
    tokens = serving.set(Serving(hold.nested, computes)), _hold.set(hold)
    try:
        on_host = contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
        with on_host, hold.for_dtype:
            yield
    finally:
        serving.reset(tokens[0])
        _hold.reset(tokens[1])


class _Hold:
    """Holds the model's calls while at least one step of the loader asks for that."""

    def __init__(self, gate: CallGate) -> None:
        self._gate, self._depth, self._stack = gate, 0, contextlib.ExitStack()
        self._dtype, self.for_dtype = torch.get_default_dtype(), contextlib.ExitStack()

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        try:
            self._depth += 1
            if self._depth == 1:
                self._stack.enter_context(self._gate.held())
                self._stack.callback(torch.set_rng_state, torch.get_rng_state())
                self._stack.enter_context(default_flags())
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                self._stack.close()

    def set_default_dtype(self, dtype: torch.dtype) -> None:
        """This covers the library's ordinary load too, which has no hook."""
        if dtype != self._dtype:
            self.for_dtype.enter_context(self.nested())
        _set_default_dtype(dtype)
        if dtype == self._dtype:
            self.for_dtype.close()


_hold: ContextVar[_Hold | None] = ContextVar("raywei_hold", default=None)
_set_default_dtype = torch.set_default_dtype


@functools.wraps(_set_default_dtype)
def _set_default_dtype_unseen(dtype: torch.dtype, /) -> None:
    (_set_default_dtype if (hold := _hold.get()) is None else hold.set_default_dtype)(dtype)


torch.set_default_dtype = _set_default_dtype_unseen
