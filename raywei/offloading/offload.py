"""`raywei.offload`: running a model block by block from the shared host copy."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from raywei.contracts.failures import bad_argument
from raywei.device.copier import Courier, device_named, is_host
from raywei.device.page_locking import Limits
from raywei.memory.cgroup import memory_limit
from raywei.memory.views import bytes_in
from raywei.numa.topology import nvidia_gpus
from raywei.offloading.blocks import blocks_of
from raywei.offloading.placeholders import rehouse
from raywei.offloading.plans import Stowing
from raywei.offloading.scheduler import DeviceRota, HostRota, Rota
from raywei.offloading.selection import Parts, roots_of
from raywei.offloading.slices import Shelves
from raywei.offloading.storage_groups import Slab, slabs_of
from raywei.settings import local_world_size

Model = TypeVar("Model")

_offloaded: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # blocks


def offload(
    model: Model,
    device: torch.device | str | int,
    *,
    blocks: str | type | Iterable[str | type] | None = None,
    pin_bytes: int | None = None,
    pin_seconds: float = 30.0,
) -> Model:
    """Make a model or pipeline run on `device` with only two of its blocks there: one that runs, and the next.

    Load it on the CPU first. The blocks' parameters stay in the shared copy, and all else moves to the device.
    It is for inference. `blocks` are the classes, or their names, that count as blocks; by default those that the
    library declares, and the items of a ModuleList. `pin_bytes` and `pin_seconds` are as in `lease.to`, for each of a
    pipeline's models. By default, all of them together page-lock at most this rank's share of half of the memory
    that the container may use. Returns `model`.
    """
    limits = Limits.checked(0 if pin_bytes is None else pin_bytes, pin_seconds)._replace(repeats=True)
    target, classes, roots = device_named(device), _class_names(blocks), roots_of(model)
    if target.type == "meta":
        raise bad_argument("device must be one that computes, not meta.")
    found = {name: blocks_of(root, name, classes) for name, root in roots.items()}
    every = {name: block for some in found.values() for name, block in some.items()}
    if not every:
        named = f"no module of the class {' or '.join(sorted(classes))}" if classes else "no list of layers"
        raise bad_argument(f"This {type(model).__name__} has {named}. Name the class of its layers in blocks=.")
    parts = Parts(model)
    with parts.claimed():
        known: dict[int, Slab] = {}
        tensors = [
            pair for name, root in roots.items() for pair in (*root.named_parameters(name), *root.named_buffers(name))
        ]
        slabs = slabs_of(tensors, known)
        _require_ready(parts, slabs, target)
        if is_host(target):
            for name, root in roots.items():
                rota = HostRota([*found[name].values()])
                rota.drop_all()
                _install(rota, root, [*found[name].values()])
            return model
        own = _own_slabs(parts, every, known)
        _place(parts, slabs, {slab for some in own.values() for slab in some}, target)
        for _, tensor in tensors:
            if not tensor.numel():
                tensor.data = tensor.data.to(target)
        sizes = {name: sum(slab.nbytes for block in found[name] for slab in own[block]) for name in roots}
        budgets = _default_pin_bytes(sizes) if pin_bytes is None else dict.fromkeys(roots, pin_bytes)
        for name, root in roots.items():
            courier = Courier(target, limits._replace(pin_bytes=budgets[name]))
            rota_there = DeviceRota([own[block] for block in found[name]], courier)
            _install(rota_there, root, [*found[name].values()])
    return model


def _default_pin_bytes(sizes: dict[str, int]) -> dict[str, int]:
    """Each model's budget, in proportion to its size. Page-locked memory cannot be reclaimed."""
    # Ray shows a rank only its own GPU, so count those of the container too.
    ranks = max(local_world_size(), len(nvidia_gpus()), torch.cuda.device_count())
    budget, total = memory_limit() // 2 // ranks, max(1, sum(sizes.values()))
    return {name: budget * size // total for name, size in sizes.items()}


def _class_names(blocks: object) -> set[str] | None:
    if blocks is None:
        return None
    listed = [*blocks] if isinstance(blocks, Iterable) and not isinstance(blocks, str | nn.Module) else [blocks]
    if not listed or not all(isinstance(one, str | type) for one in listed):
        raise bad_argument(f"blocks must be classes of modules, or their names, not {blocks!r:.80}.")
    return {one.__name__ if isinstance(one, type) else str(one) for one in listed}


def _require_ready(parts: Parts, slabs: list[Slab], device: torch.device) -> None:
    for name, module in parts.modules.items():
        if module in _offloaded or {"_hf_hook", "_group_offload"} & vars(module).keys():
            raise bad_argument(f"{name or 'The model'} is already offloaded. Load the model again to offload it anew.")
    for slab in slabs:
        if slab.is_dormant:
            raise bad_argument(f"{slab.name} is asleep. Call raywei.wake() before raywei.offload().")
        if slab.device.type != "cpu" and slab.device != device:
            raise bad_argument(f"{slab.name} is on {slab.device}. Load the model on the CPU, or on {device}.")
        for wrapper in slab.wrappers:
            if (mesh := getattr(wrapper, "device_mesh", None)) is not None and mesh.device_type != device.type:
                raise bad_argument(f"{slab.name} is split over a {mesh.device_type} mesh, and cannot run on {device}.")


def _own_slabs(parts: Parts, blocks: dict[str, nn.Module], known: dict[int, Slab]) -> dict[str, list[Slab]]:
    """Those that hold nothing but one block's parameters. Buffers stay on the device, since blocks write to them."""
    own = {name: slabs_of(block.named_parameters(), known) for name, block in blocks.items()}
    inside = {id(module) for block in blocks.values() for module in block.modules()}
    others = [
        (name, tensor)
        for name, module in parts.modules.items()
        for tensor in (*module._buffers.values(), *(() if id(module) in inside else module._parameters.values()))
        if tensor is not None
    ]
    users = Counter(slab for slabs in (*own.values(), slabs_of(others, known)) for slab in slabs)
    return {name: [slab for slab in slabs if users[slab] == 1] for name, slabs in own.items()}


def _place(parts: Parts, slabs: list[Slab], rotating: Collection[Slab], device: torch.device) -> None:
    """What can fail comes first, and leaves the model as it was."""
    with contextlib.closing(Shelves()) as shelves, Courier(device) as courier:
        stowing = Stowing([*rotating], parts.lineages, 1, shelves)
        staying = [slab for slab in slabs if slab not in rotating and slab.device.type == "cpu"]
        arrived = courier.send([bytes_in(slab.storage) for slab in staying if slab.storage is not None])()
        for slab, data in zip(staying, arrived, strict=True):
            slab.attach(data.untyped_storage())
        for slab in rotating:
            slab.device = device
        stowing.commit()
        for slab in rotating:
            slab.is_away = True
    for wrapper in {id(wrapper): wrapper for slab in slabs for wrapper in slab.wrappers}.values():
        if wrapper.device != device:
            rehouse(wrapper, device)


def _install(rota: Rota, root: nn.Module, blocks: list[nn.Module]) -> None:
    inside = {id(module) for block in blocks for module in block.modules()}
    for module in root.modules():
        if id(module) not in inside and any(id(inner) in inside for inner in module.modules()):
            module.register_forward_pre_hook(_Hook(rota.begin), prepend=True)
            module.register_forward_hook(_Hook(rota.end), always_call=True)
    for number, block in enumerate(blocks):
        block.register_forward_pre_hook(_Hook(rota.enter, number), prepend=True)
        block.register_forward_hook(_Hook(rota.leave, number), always_call=True)
        block.register_state_dict_pre_hook(_Hook(rota.show, number))  # type: ignore[no-untyped-call]
        block.register_state_dict_post_hook(_Hook(rota.hide, number))  # type: ignore[no-untyped-call]
        _offloaded.add(block)


class _Hook:
    """A copy or a pickle of the model has whole weights of its own, and hooks that do nothing."""

    def __init__(self, call: Callable[..., None] | None = None, *arguments: Any) -> None:
        self._call, self._arguments = call and torch.compiler.disable(call), arguments  # type: ignore[no-untyped-call]

    def __call__(self, *_: object) -> None:
        if self._call is not None:
            self._call(*self._arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()
