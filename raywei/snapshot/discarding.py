"""Freeing a discarded model's weights without the garbage collector, which would stop all threads for a while."""

from __future__ import annotations

import torch

from raywei.memory.mapping import MappingIndex
from raywei.memory.views import is_plain
from raywei.snapshot.tree import plain_attributes, plain_parts, tensors_in


def discard_weights(model: torch.nn.Module) -> None:
    """Empty its tensors, since reference cycles may keep them. Other tensors over the same storage stay valid.

    A buffer or attribute goes only if it lies in a lease. Any other may be a constant that live models have too.
    """
    mappings = MappingIndex()
    parts = [part for weight in model.parameters() for part in plain_parts(weight)]
    for module in model.modules():
        others = (part for one in tensors_in([module._buffers, plain_attributes(module)]) for part in plain_parts(one))
        parts += [part for part in others if is_plain(part) and mappings.region(part.data_ptr(), 1)]
    for tensor in (*parts, *(part._base for part in parts)):
        if tensor is not None and type(tensor) in (torch.Tensor, torch.nn.Parameter):
            tensor.data = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
