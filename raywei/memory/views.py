"""Zero-copy views between tensors and bytes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from raywei.contracts.dtypes import DTYPES
from raywei.memory.mapping import Region

if TYPE_CHECKING:
    import torch


class TensorTable(NamedTuple):
    """Where each tensor lies. It is in columns, which decode many times faster than a manifest."""

    names: list[str]
    files: list[int]  # an index into the regions
    offsets: list[int]  # from the start of the file
    forms: list[int]  # an index into `dtypes` and `shapes`
    dtypes: list[str]
    shapes: list[list[int]]


def view_tensors(table: TensorTable, regions: list[Region]) -> dict[str, torch.Tensor]:
    """Return one tensor per name, each with a storage of its own size that owns the mapping."""
    import torch

    forms = [
        (DTYPES[name].torch, DTYPES[name].itemsize, math.prod(shape), tuple(shape), len(shape) == 1)
        for name, shape in zip(table.dtypes, table.shapes, strict=True)
    ]
    tensors = {}
    frombuffer = torch.frombuffer
    for name, file, offset, form in zip(table.names, table.files, table.offsets, table.forms, strict=True):
        dtype, itemsize, count, shape, flat = forms[form]
        mapping, start, _ = regions[file]
        offset += start
        if not count:
            tensors[name] = torch.empty(shape, dtype=dtype, device="cpu")
        elif offset % itemsize:
            # vLLM-Omni can write misaligned tensors, on which kernels may crash, so these are copied.
            raw = frombuffer(mapping, dtype=torch.uint8, count=count * itemsize, offset=offset)
            tensors[name] = raw.clone().view(dtype).resize_(shape)
        else:
            tensor = frombuffer(mapping, dtype=dtype, count=count, offset=offset)
            # Unlike view(), resize_() to the same size makes no second tensor.
            tensors[name] = tensor if flat else tensor.resize_(shape)
    return tensors


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's values in row-major order, as flat uint8 on the CPU. It copies only if it must."""
    import torch

    # Asking first is cheaper than a call that does nothing, which gives up the GIL to the hashing threads.
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg()
        if tensor.element_size() == 1:
            tensor = tensor.view(torch.uint8)  # torch cannot copy every fp4 and fp8 dtype
        tensor = tensor.cpu().contiguous()
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def bytes_in(storage: torch.UntypedStorage, start: int = 0, end: int | None = None) -> torch.Tensor:
    import torch

    size = (storage.nbytes() if end is None else end) - start
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, start, (size,), (1,))


def span_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Return the tensor's byte range in its storage, from its first element to the end of its last."""
    first = int(tensor.storage_offset())
    if tensor.is_contiguous():
        return first * tensor.element_size(), first * tensor.element_size() + tensor.nbytes
    last = first + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.element_size(), (last + 1) * tensor.element_size()


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor is fully described by its storage, dtype, offset, shape and strides."""
    import torch

    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.is_conj() or tensor.is_neg())
    )
