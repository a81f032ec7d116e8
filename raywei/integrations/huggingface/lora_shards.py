"""A LoRA on a model that is split over ranks. Neither library merges into shards, so each rank takes its part of
the whole merged model, which is loaded through the cache."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from raywei.contracts.failures import bad_argument
from raywei.integrations.call import LoadCall
from raywei.snapshot.sharded import is_dtensor

_SPLITTING = ("distributed_config", "tp_plan", "tp_size", "device_mesh", "parallel_config", "device_map", "max_memory")


def is_split(model: torch.nn.Module) -> bool:
    return any(map(is_dtensor, model.parameters()))


def unsplit(call: LoadCall) -> LoadCall:
    """Return the call that loads the whole model on the CPU, since one GPU may be too small for it."""
    return call.changed(*_SPLITTING)


def require_unquantised(model: Any, call: LoadCall) -> None:
    if call.kwargs.get("quantization_config") or getattr(model.config, "quantization_config", None):
        raise bad_argument(
            "lora cannot be merged into a model that is both quantised and split. Merge and save it first."
        )


@torch.no_grad()
def copy_shards(model: Any, base: Any, merged: Any) -> None:
    """Give `model`, a rank's part of `base`, its part of each tensor that differs in `merged`."""
    own, before, after = (one.state_dict(keep_vars=True) for one in (model, base, merged))
    if odd := _outline(before).items() ^ _outline(after).items():
        name = min(name for name, _ in odd)
        raise bad_argument(
            f"lora adds, unties or widens {name}, which a split model cannot take. Merge and save it first."
        )
    shard_of = sharder(model, base, own)
    for name, (_, first) in _outline(after).items():
        if first != name or _same_bytes(before[name], after[name]):
            continue
        local = own[name]._local_tensor if is_dtensor(own[name]) else own[name]
        # Cutting the base's tensor must give what the library itself has read.
        if not _same_bytes(shard_of(name, before[name]), local.cpu()):
            raise bad_argument(f"raywei cannot tell how {name} is split, to merge lora. Merge and save it first.")
        local.copy_(shard_of(name, after[name]))


def sharder(model: Any, whole: Any, own: Mapping[str, Any]) -> Callable[[str, torch.Tensor], torch.Tensor]:
    """Return the function by which the model's library cuts a rank's part from a whole tensor."""
    if any(kind.__module__.startswith("diffusers.") for kind in type(model).__mro__):
        from diffusers.hooks.tensor_parallel import _local_shard, resolve_tp_shard_specs

        mesh = next(filter(is_dtensor, own.values())).device_mesh
        specs = resolve_tp_shard_specs(whole, type(whole)._tp_plan, mesh.size())
        cuts = {name: spec for name, spec in specs.items() if spec.dim is not None}
        return lambda name, tensor: _local_shard(tensor, *cuts[name], mesh) if name in cuts else tensor
    from transformers.distributed.sharding_utils import DtensorShardOperation

    return lambda name, tensor: (
        DtensorShardOperation(own[name]).shard_tensor(tensor) if is_dtensor(own[name]) else tensor
    )


def _outline(tensors: dict[str, torch.Tensor]) -> dict[str, tuple[torch.Size, str]]:
    """Return each tensor's shape, and the first name that it has."""
    first = {id(tensor): name for name, tensor in reversed(tensors.items())}
    return {name: (tensor.shape, first[id(tensor)]) for name, tensor in tensors.items()}


def _same_bytes(one: torch.Tensor, other: torch.Tensor) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return torch.equal(*(tensor.detach().contiguous().flatten().view(torch.uint8) for tensor in (one, other)))
