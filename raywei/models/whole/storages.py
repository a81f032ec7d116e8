"""Plain tensors as stored bytes, such that strides and shared storage come back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from raywei.contracts.dtypes import DTYPES, contiguous_stride
from raywei.models.whole.values import decode, encode

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Block:
    """One stored tensor, for all the `views` of one storage. It spans only the bytes that they use."""

    def __init__(self, views: Sequence[torch.Tensor]) -> None:
        self._views, first = views, views[0]
        self.is_direct = (
            len(views) == 1 and str(first.dtype) in DTYPES and first.stride() == contiguous_stride(tuple(first.shape))
        )
        widest = max(view.element_size() for view in views)
        self._start = min(_begin(view) for view in views) // widest * widest
        self._size = -(-(max(map(_end, views)) - self._start) // widest) * widest
        self.dtype = first.dtype if self.is_direct else _WORDS[min(widest, 8)]
        self.shape = tuple(first.shape) if self.is_direct else (self._size // self.dtype.itemsize,)

    def place_of(self, view: torch.Tensor) -> list[Any]:
        """The argument of `view_of` that gives `view` back."""
        offset = (_begin(view) - self._start) // view.element_size()
        return [encode(view.dtype), list(view.shape), list(view.stride()), offset]

    def contents(self) -> torch.Tensor:
        if self.is_direct:
            return self._views[0].detach()
        # Zeros, because the gaps between views may be unset memory, or another model's weights.
        block = torch.zeros(self._size, dtype=torch.uint8, device=self._views[0].device)
        for view in self._views:
            _bytes(block.untyped_storage(), view, self._start).copy_(_bytes(view.untyped_storage(), view, 0))
        return block.view(self.dtype)


def view_of(block: torch.Tensor, place: list[Any]) -> torch.Tensor:
    dtype, shape, stride, offset = place
    view = torch.empty(0, dtype=decode(dtype), device=block.device)
    return view.set_(block.untyped_storage(), offset, shape, stride)


def _begin(view: torch.Tensor) -> int:
    return int(view.storage_offset()) * view.element_size()


def _end(view: torch.Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
    return _begin(view) + (last + 1) * view.element_size()


def _bytes(storage: torch.UntypedStorage, view: torch.Tensor, start: int) -> torch.Tensor:
    """Where `view` lies, as integers, which torch can copy whatever the dtype. A repeated element comes once."""
    word = min(view.element_size(), 8)
    words = view.element_size() // word
    shape = [size if step else 1 for size, step in zip(view.shape, view.stride(), strict=True)]
    stride = [step * words for step in view.stride()]
    flat = torch.empty(0, dtype=_WORDS[word], device=view.device)
    return flat.set_(storage, (_begin(view) - start) // word, [*shape, words], [*stride, 1])
