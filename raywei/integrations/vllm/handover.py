"""Checking a restored model before vLLM gets it, and keeping its report true after a reload."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from raywei.contracts.reports import ResolutionOutcome
from raywei.integrations.reports import ModelReport, remember
from raywei.integrations.vllm.slots import slots_of
from raywei.integrations.vllm.state_delta import DeltaInfo, Parcel
from raywei.memory.views import as_bytes, is_plain
from raywei.snapshot.tree import tensors_in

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
        self._model: Callable[[], Any] = lambda: None  # until it is handed over, and after its first reload
        self._shared: list[weakref.ref[Any]] = []

    def record_shared(self, parcel: Parcel) -> None:
        """Remember the parcel's storages. Those that the model keeps are what holds the lease."""
        storages = {tensor.untyped_storage() for tensor in tensors_in(vars(parcel)) if is_plain(tensor)}
        self._shared = [weakref.ref(storage) for storage in storages]

    def install(self, model: Any, worker: Any) -> None:
        """Wrap the reload methods: the model's for checkpoint format, and the worker's for kernel format."""
        self._model = weakref.ref(model)
        for owner, name in ((model, "load_weights"), (worker, "reload_weights"), (worker, "update_weights")):
            if (method := getattr(owner, name, None)) is not None:
                setattr(owner, name, self._watching(owner, method))

    def _watching(self, owner: Any, method: Callable[..., Any]) -> Callable[..., Any]:
        # The owner's own method is held weakly, or a dropped model would keep its memory until the next collection.
        find: Any = weakref.WeakMethod(method) if getattr(method, "__self__", None) is owner else lambda: method

        def record_and_call(*arguments: Any, **options: Any) -> Any:
            self._record_reload()
            return find()(*arguments, **options)

        return record_and_call

    def _record_reload(self) -> None:
        if (model := self._model()) is not None:
            remember(model, _RELOADED)
            self._model = lambda: None
        while self._shared:
            if (storage := self._shared.pop()()) is not None:
                storage._swap_data_ptr_(storage.clone())  # which all its views follow
