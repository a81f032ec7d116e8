"""Plain tensors as stored bytes, such that strides and shared storage come back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from raywei.contracts.dtypes import DTYPES, contiguous_stride
from raywei.contracts.protocols import TensorFileWriter
from raywei.memory.views import span_of
from raywei.snapshot.values import decode, encode
from raywei.store.header import ALIGNMENT

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Block:
    """One stored tensor, for all the `views` of one storage. It spans only the bytes that they use.

    A CPU's kernels round differently by the alignment of a weight, and a loader that maps a checkpoint leaves
    its weights misaligned. So a weight comes back at its own offset from a 64-byte boundary.
    """

    def __init__(self, views: Sequence[torch.Tensor], is_weight: bool) -> None:
        self._views, first = views, views[0]
        widest = max(view.element_size() for view in views)
        self._start = min(_begin(view) for view in views) // widest * widest
        self._size = max(map(_end, views)) - self._start
        address = first.untyped_storage().data_ptr() + self._start
        self._skip = address % ALIGNMENT if is_weight and first.is_cpu else 0
        padded = -(-(self._skip + self._size) // ALIGNMENT) * ALIGNMENT  # the store aligns tensors of such sizes
        self._is_dense = len(views) == 1 and first.stride() == contiguous_stride(tuple(first.shape))
        self.is_direct = self._is_dense and str(first.dtype) in DTYPES and padded == self._size
        self.dtype, self.shape = (first.dtype, tuple(first.shape)) if self.is_direct else (torch.uint8, (padded,))

    def place_of(self, view: torch.Tensor) -> dict[str, list[Any]]:
        """Return the arguments of `storage_of` and `view_of` that rebuild `view`."""
        offset = (_begin(view) - self._start) // view.element_size()
        place = [encode(view.dtype), list(view.shape), list(view.stride()), offset]
        return {"span": [self._skip, self._size], "view": place}

    def write(self, file: TensorFileWriter, name: str) -> None:
        if self.is_direct:
            file.write_tensor(name, self._views[0].detach())
            return
        end = self._skip + self._size
        parts = (0, bytes(self._skip)), (self._skip, self._contents().cpu().numpy()), (end, bytes(self.shape[0] - end))
        for offset, data in parts:
            if len(data):
                file.write_bytes(name, offset, memoryview(data))  # type: ignore[arg-type]

    def _contents(self) -> torch.Tensor:
        first = self._views[0]
        if self._is_dense:
            flat = torch.empty(0, dtype=torch.uint8, device=first.device)
            return flat.set_(first.untyped_storage(), self._start, (self._size,), (1,))
        # Zeros, because the gaps between views may be unset memory, or another model's weights.
        block = torch.zeros(self._size, dtype=torch.uint8, device=first.device)
        for view in self._views:
            _bytes(block.untyped_storage(), view, self._start).copy_(_bytes(view.untyped_storage(), view, 0))
        return block


def storage_of(block: torch.Tensor, span: list[int]) -> torch.UntypedStorage:
    skip, size = span
    return block.untyped_storage()[skip : skip + size]  # type: ignore[no-any-return]


def view_of(storage: torch.UntypedStorage, place: list[Any]) -> torch.Tensor:
    dtype, shape, stride, offset = place
    return torch.empty(0, dtype=decode(dtype), device=storage.device).set_(storage, offset, shape, stride)


def _begin(view: torch.Tensor) -> int:
    return int(view.storage_offset()) * view.element_size()


def _end(view: torch.Tensor) -> int:
    return span_of(view)[1]


def _bytes(storage: torch.UntypedStorage, view: torch.Tensor, start: int) -> torch.Tensor:
    """View the bytes of `view` as integers, which torch can copy for any dtype. A repeated element appears once."""
    word = min(view.element_size(), 8)
    words = view.element_size() // word
    shape = [size if step else 1 for size, step in zip(view.shape, view.stride(), strict=True)]
    stride = [step * words for step in view.stride()]
    flat = torch.empty(0, dtype=_WORDS[word], device=view.device)
    return flat.set_(storage, (_begin(view) - start) // word, [*shape, words], [*stride, 1])
