"""Whether a model's weights really lie in an artifact's shared bytes."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

import torch

from raywei.contracts.reports import MappedHostRegion
from raywei.snapshot.tree import plain_parts


def first_copy(model: torch.nn.Module, regions: Sequence[MappedHostRegion]) -> str | None:
    """The name of a parameter that lies outside `regions`, if there is one."""
    edges = sorted(edge for region in regions for edge in (region.address, region.address + region.length))
    for name, parameter in model.named_parameters():
        if any(part.numel() and bisect.bisect(edges, part.data_ptr()) % 2 == 0 for part in plain_parts(parameter)):
            return name
    return None
