"""Checking a restored model before vLLM gets it, and keeping its report true after a reload."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from raywei.contracts.reports import ResolutionOutcome
from raywei.integrations.reports import ModelReport, remember
from raywei.integrations.vllm.slots import slots_of
from raywei.integrations.vllm.state_delta import DeltaInfo, Parcel
from raywei.memory.views import as_bytes, is_plain

_SAMPLES_PER_DIMENSION = 3
_RELOADED = ModelReport(ResolutionOutcome.CANONICAL_DIRECT, "private", "vLLM has reloaded its weights since")


def require_restored(model: torch.nn.Module, parcel: Parcel, loader_info: DeltaInfo) -> None:
    """Raise unless the model's weights are the parcel's.

    Weights that are not the very same memory are compared at a few places, which shows any conversion of a whole one.
    """
    ours = {slot.path: slot.tensor for slot in slots_of(model)}
    for path, _, stored, _ in slots_of(parcel):
        if not loader_info["tensors"][path].get("built") and (path not in ours or not _is_alike(ours[path], stored)):
            raise ValueError(f"{path} does not hold what the artifact does")


@contextlib.contextmanager
def leaving_weights_alone(model: torch.nn.Module) -> Iterator[None]:
    """Raise if the block changes a parameter, as post-processing does that converts weights a second time."""
    before = {name: _sample(tensor) for name, tensor in model.named_parameters()}
    yield
    after = dict(model.named_parameters())
    for name, sample in before.items():
        if name not in after or _sample(after[name]) != sample:
            raise ValueError(f"{name} was post-processed a second time")


def _is_alike(ours: torch.Tensor, stored: torch.Tensor) -> bool:
    if not (is_plain(ours) and is_plain(stored)):
        return (ours.shape, ours.dtype, ours.is_meta) == (stored.shape, stored.dtype, False)
    submodules = {(t.device, t.data_ptr(), t.dtype, t.shape, t.stride()) for t in (ours, stored)}
    return len(submodules) == 1 or _sample(ours) == _sample(stored)


def _sample(tensor: torch.Tensor) -> tuple[Any, ...]:
    steps = tuple(slice(None, None, size // _SAMPLES_PER_DIMENSION + 1) for size in tensor.shape)
    values = as_bytes(tensor.data[steps]).numpy().tobytes() if is_plain(tensor) else None
    return tensor.shape, tensor.dtype, values


class ReloadWatch:
    """Once vLLM writes other weights into a model, its report stops naming the artifact and its lease ends."""

    def __init__(self) -> None:
        self._model: Callable[[], Any] = lambda: None
        self._shared: weakref.WeakSet[Any] = weakref.WeakSet()
        self._is_ignoring = self.is_overwritten = False

    def record_shared(self, tensors: Iterable[torch.Tensor]) -> None:
        """Remember storages that map an artifact. Those that the model keeps are what holds the lease."""
        self._shared.update(tensor.untyped_storage() for tensor in tensors if is_plain(tensor))

    def install(self, model: Any) -> None:
        """Watch the model's `load_weights`, which every update in checkpoint format calls."""
        self._model, method = weakref.ref(model), model.load_weights
        # The model's own method is held weakly, or a dropped model would keep its memory until the next collection.
        find: Any = weakref.WeakMethod(method) if getattr(method, "__self__", None) is model else lambda: method

        def record_and_call(*arguments: Any, **options: Any) -> Any:
            if not self._is_ignoring:
                self.record_overwrite()
            return find()(*arguments, **options)

        model.load_weights = record_and_call

    @contextlib.contextmanager
    def ignoring(self) -> Iterator[None]:
        """Wrap raywei's own reload in this, which reads into other tensors."""
        self._is_ignoring = True
        try:
            yield
        finally:
            self._is_ignoring = False

    def record_swap(self, made: ModelReport) -> None:
        self.is_overwritten = False
        remember(self._model(), made)

    def record_overwrite(self) -> None:
        if (model := self._model()) is None or self.is_overwritten:
            return
        self.is_overwritten = True
        remember(model, _RELOADED)
        while self._shared:
            storage = self._shared.pop()
            storage._swap_data_ptr_(storage.clone())  # which all its views follow
