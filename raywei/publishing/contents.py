"""What one rank brings to a version."""

from __future__ import annotations

import dataclasses
import math
import posixpath
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from raywei.contracts.dtypes import DTYPES
from raywei.contracts.failures import bad_argument
from raywei.contracts.text import brief
from raywei.publishing.parts import Entry, LocalShard, Runs
from raywei.store.header import METADATA


@dataclasses.dataclass
class Contents:
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)  # the small ones, by path
    headers: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)  # safetensors' metadata, by stem
    entries: list[Entry] = dataclasses.field(default_factory=list)
    shards: dict[str, LocalShard] = dataclasses.field(default_factory=dict)  # by source; those that this rank may write
    meshes: dict[str, frozenset[int]] = dataclasses.field(default_factory=dict)  # the ranks of each DTensor
    buffers: set[str] = dataclasses.field(default_factory=set)  # which may differ between replicas

    def add_tensors(self, stem: str, state: Mapping[str, Any], buffers: Collection[str] = ()) -> dict[str, Entry]:
        """Take a state dict's shards, and return the entry of each name. A tied tensor is stored once."""
        entries, sources = {}, dict[object, str]()
        for name, tensor in state.items():
            _require_storable(name, tensor)
            local = tensor.to_local().detach() if isinstance(tensor, DTensor) else tensor.detach()
            if local.is_meta:
                raise bad_argument(f"{name} has no values, since it is on the meta device or is offloaded.")
            if type(local) is not torch.Tensor:
                raise bad_argument(_not_plain(name, local))
            source = posixpath.join(posixpath.dirname(stem), name)
            if not isinstance(tensor, DTensor) and local.numel():  # ranks must agree, and their shards may be empty
                place = local.device, local.data_ptr(), local.dtype, local.shape, local.stride()
                source = sources.setdefault(place, source)
            dtype, shape = str(tensor.dtype), tuple(tensor.shape)
            entries[name] = Entry(stem, name, dtype, shape, source, shape)
            if name in buffers:
                self.buffers.add(source)
            if isinstance(tensor, DTensor):
                self.meshes[source] = frozenset(tensor.device_mesh.mesh.flatten().tolist())
                if (runs := _own_runs(name, tensor)) is not None:
                    self.shards[source] = LocalShard(dtype, tuple(local.shape), local.detach, runs)
            else:
                self.shards[source] = LocalShard(dtype, shape, local.detach)
        return entries


def _require_storable(name: object, tensor: object) -> None:
    if not isinstance(name, str) or name in ("", METADATA) or name.startswith("/"):
        raise bad_argument(f"A state dict's key cannot be {brief(name)}.")
    if not isinstance(tensor, torch.Tensor):
        raise bad_argument(f"{name} is a {type(tensor).__name__}, and only a flat dict of tensors can be published.")
    if not isinstance(tensor, DTensor) and type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise bad_argument(_not_plain(name, tensor))
    if tensor.layout is not torch.strided or str(tensor.dtype) not in DTYPES:
        raise bad_argument(f"{name} is {tensor.layout} {tensor.dtype}, which safetensors cannot hold.")


def _not_plain(name: str, tensor: object) -> str:
    return f"{name} is a {type(tensor).__name__}, and not a plain tensor. Save the model, and publish that folder."


def _own_runs(name: str, tensor: DTensor) -> Runs | None:
    """Return what this rank holds of the whole, or None if it holds nothing or another replica writes it."""
    if any(placement.is_partial() for placement in tensor.placements):
        raise bad_argument(f"{name} is a partial DTensor, whose values have yet to be reduced.")
    if (coordinate := tensor.device_mesh.get_coordinate()) is None:
        return None
    # The placements split the positions along each dimension, as they split the values.
    held = [torch.arange(size, device="cpu").view([1] * dim + [size]) for dim, size in enumerate(tensor.shape)]
    placements: Any = tensor.placements
    for placement, size, position in zip(placements, tensor.device_mesh.shape, coordinate, strict=True):
        if not placement.is_replicate():
            held[placement.dim] = placement._split_tensor(held[placement.dim], size, with_padding=False)[0][position]
        elif position:
            return None
    if not math.prod(shape := [one.numel() for one in held]):
        return None
    if shape != list(tensor.to_local().shape):
        raise bad_argument(f"{name} has a shard of {list(tensor.to_local().shape)}, but its placements give {shape}.")
    return [_ranges(one.flatten()) for one in held]


def _ranges(positions: torch.Tensor) -> list[list[int]]:
    gaps = (positions.diff() != 1).nonzero().flatten() + 1
    return [[int(run[0]), int(run[-1]) + 1] for run in positions.tensor_split(gaps)]
