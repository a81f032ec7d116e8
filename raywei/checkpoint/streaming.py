"""Converting and splitting a tensor through two small buffers, however large it is."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from raywei.checkpoint.sharding import ShardSpec
from raywei.contracts.dtypes import Dtype
from raywei.contracts.protocols import TensorWriteSpec
from raywei.sources.checkpoint import SourceTensor
from raywei.store import manifest_size

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray

WINDOW_BYTES = 4 << 20
FILE_BYTES = 1 << 30  # a file is hashed by one thread, so a large artifact is several


class TensorTask(NamedTuple):
    """One source tensor, with the dtype and the split that it gets."""

    source: SourceTensor
    dtype: Dtype
    cut: ShardSpec | None
    shape: tuple[int, ...]  # on each rank

    @property
    def name(self) -> str:
        return self.source.stored.name

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def spec(self) -> TensorWriteSpec:
        return TensorWriteSpec(self.name, self.shape, self.dtype.torch)


Sized = TypeVar("Sized", TensorTask, TensorWriteSpec)


def file_groups(tensors: Sequence[Sized], metadata_bytes: int = 0) -> list[tuple[str, list[Sized]]]:
    """Divide an artifact's tensors among files, and return each file's name and tensors.

    It refuses more tensors than one manifest can list beside `metadata_bytes` of format_metadata.
    """
    groups: list[list[Sized]] = [[]]
    size = 0
    for tensor in tensors:
        if groups[-1] and size + tensor.nbytes > FILE_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(tensor)
        size += tensor.nbytes
    named = [(f"model-{number:05}.safetensors", group) for number, group in enumerate(groups, 1)]
    listed = sum(
        manifest_size.entries_bytes(name, [one.spec if isinstance(one, TensorTask) else one for one in group])
        for name, group in named
    )
    manifest_size.require_fit(listed + metadata_bytes, len(tensors))
    return named


class Chunk(NamedTuple):
    rank: int
    offset: int  # in the bytes of the rank's tensor
    data: memoryview  # valid until the next piece


class Streamer:
    def __init__(self, size: int, ranks: Sequence[int]) -> None:
        import torch

        self._size, self._ranks = size, ranks
        self._raw, self._converted = (torch.empty(WINDOW_BYTES, dtype=torch.uint8, device="cpu") for _ in range(2))

    def pieces(self, job: TensorTask) -> Iterator[Chunk]:
        """Read the tensor once, and yield each rank's bytes in order.

        The tensor is seen as rows that start at the cut dimension, so that a rank's part is the same
        spans of every row. A window is several rows, or a part of one.
        """
        import numpy

        shape, itemsize = job.source.stored.shape, job.dtype.itemsize
        dim = job.cut.dim if job.cut else 0
        rows, width, inner = math.prod(shape[:dim]), math.prod(shape[dim:]), math.prod(shape[dim + 1 :])
        if not rows * width:
            return
        spans = {
            rank: [(a * inner, b * inner) for a, b in job.cut.ranges(self._size, rank)] if job.cut else [(0, width)]
            for rank in self._ranks
        }
        offsets = dict.fromkeys(self._ranks, 0)
        room = WINDOW_BYTES // max(itemsize, job.source.stored.dtype.itemsize)
        rows_at_once = max(1, room // width)
        for row in range(0, rows, rows_at_once):
            height = min(rows_at_once, rows - row)
            for left in range(0, width, room):
                right = min(left + room, width)
                window = self._read(job, row * width + left, height * (right - left)).reshape(height, -1)
                for rank in self._ranks:
                    parts = [
                        window[:, (max(a, left) - left) * itemsize : (min(b, right) - left) * itemsize]
                        for a, b in spans[rank]
                        if max(a, left) < min(b, right)
                    ]
                    if parts:
                        data = (parts[0] if len(parts) == 1 else numpy.concatenate(parts, axis=1)).ravel().data
                        yield Chunk(rank, offsets[rank], data)
                        offsets[rank] += len(data)

    def _read(self, job: TensorTask, first: int, count: int) -> NDArray[numpy.uint8]:
        """Read and convert `count` elements from the `first` on, and return them as bytes."""
        stored, reader = job.source
        raw = self._raw[: count * stored.dtype.itemsize]
        reader.read(stored, first * stored.dtype.itemsize, raw)
        if job.dtype == stored.dtype:
            return raw.numpy()
        converted = self._converted[: count * job.dtype.itemsize]
        converted.view(job.dtype.torch).copy_(raw.view(stored.dtype.torch))
        return converted.numpy()
