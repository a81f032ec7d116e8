"""The interface that a copy needs of a device, and its CUDA implementation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

_PORTABLE, _READ_ONLY = 0x01, 0x08  # cudaHostRegister's flags


class Event(Protocol):
    def synchronize(self) -> None: ...


class CopyStream(Protocol):
    """A side stream to one device. Neither end of a copy may change until an event after it has passed."""

    def pinned(self, nbytes: int) -> torch.Tensor:
        """Allocate a page-locked bounce buffer."""

    def register(self, address: int, nbytes: int) -> None:
        """Page-lock read-only memory, which may take any time. One thread calls only this and `unregister`."""

    def unregister(self, address: int) -> None: ...

    def fence(self) -> Event:
        """Record an event after all work that this thread has queued on the device."""

    def follow(self, fence: Event) -> None:
        """Make later copies wait for `fence`. The copying thread calls this before `pinned` and `copy`."""

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Queue a copy from a bounce buffer, or from within one page-locked range."""

    def mark(self) -> Event:
        """Record an event after all the copies so far."""

    def hand_over(self, done: Event, targets: Sequence[torch.Tensor]) -> None:
        """Make this thread's later kernels wait for `done`."""


class CudaCopyStream:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._device = self._stream.device

    def pinned(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def register(self, address: int, nbytes: int) -> None:
        torch.cuda.set_device(self._device)
        _check(torch.cuda.cudart().cudaHostRegister(address, nbytes, _PORTABLE | _READ_ONLY))  # type: ignore[no-untyped-call]

    def unregister(self, address: int) -> None:
        _check(torch.cuda.cudart().cudaHostUnregister(address))  # type: ignore[no-untyped-call]

    def fence(self) -> Event:
        return torch.cuda.current_stream(self._device).record_event()  # type: ignore[no-any-return]

    def follow(self, fence: Event) -> None:
        torch.cuda.set_device(self._device)  # or a new thread would make a context on GPU 0
        torch.cuda.set_stream(self._stream)
        self._stream.wait_event(fence)  # type: ignore[arg-type]

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def mark(self) -> Event:
        return self._stream.record_event()  # type: ignore[no-any-return]

    def hand_over(self, done: Event, targets: Sequence[torch.Tensor]) -> None:
        current = torch.cuda.current_stream(self._device)
        current.wait_event(done)  # type: ignore[arg-type]
        for target in targets:
            target.record_stream(current)  # in case it is not the stream that allocated them


def _check(code: int) -> None:
    """Raise for a CUDA error. It also stays pending for this thread's next kernel, but this thread launches none."""
    if int(code):
        raise torch.cuda.CudaError(int(code))


STREAMS: dict[str, Callable[[torch.device], CopyStream]] = {"cuda": CudaCopyStream}  # by the type of device


def empty_cache(device: torch.device) -> None:
    """Return the memory that torch's allocator has cached, so that other processes can have it."""
    if hasattr(module := getattr(torch, device.type, None), "empty_cache"):
        module.empty_cache()  # type: ignore[union-attr]


def synchronize(device: torch.device) -> None:
    """Wait until no stream has work left that could read or write a weight."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
