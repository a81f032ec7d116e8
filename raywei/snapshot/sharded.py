"""How a DTensor is spread over its mesh, as data."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from raywei.snapshot.values import UnencodableError


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # which is slow to import, and without which there is none
    return module is not None and isinstance(tensor, module.DTensor)


def describe_shards(tensor: Any) -> list[Any]:
    """For each dimension of the mesh: None if it is replicated, else how it is split and which part this is."""
    from torch.distributed.tensor.placement_types import Replicate, Shard, _StridedShard

    mesh, shards = tensor.device_mesh, list[Any]()
    for number, placement in enumerate(tensor.placements):
        if type(placement) not in (Replicate, Shard, _StridedShard):
            raise UnencodableError(f"a DTensor with the placement {placement}")
        if type(placement) is Replicate:
            shards.append(None)
        else:
            factor = getattr(placement, "split_factor", None)
            shards.append([placement.dim, factor, mesh.size(number), mesh.get_local_rank(number)])
    return shards


def build_dtensor(local: torch.Tensor, mesh: DeviceMesh, shards: list[Any], shape: list[int], stride: list[int]) -> Any:
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor.placement_types import Placement, Replicate, Shard, _StridedShard

    if mesh.ndim != len(shards):
        raise ValueError(f"it was captured on a mesh of {len(shards)} dimensions, and this one has {mesh.ndim}")
    placements: list[Placement] = []
    for number, shard in enumerate(shards):
        if shard is None:
            placements.append(Replicate())
            continue
        dim, factor, size, rank = shard
        if (size, rank) != (here := (mesh.size(number), mesh.get_local_rank(number))):
            raise ValueError(f"it is the part of rank {rank} of {size}, and this is rank {here[1]} of {here[0]}")
        placements.append(Shard(dim) if factor is None else _StridedShard(dim, split_factor=factor))
    return DTensor.from_local(local, mesh, placements, run_check=False, shape=torch.Size(shape), stride=tuple(stride))
