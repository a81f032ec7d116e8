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
from raywei.device.copier import DeviceCopier, device_named, is_host
from raywei.device.page_locking import PageLockLimits
from raywei.memory.cgroup import memory_limit
from raywei.memory.views import bytes_in
from raywei.numa.topology import nvidia_gpus
from raywei.offloading.blocks import blocks_of
from raywei.offloading.placeholders import set_device
from raywei.offloading.plans import ReleasePlan
from raywei.offloading.scheduler import BlockScheduler, DeviceScheduler, HostScheduler
from raywei.offloading.selection import ModuleSelection, roots_of
from raywei.offloading.slices import LeaseSet
from raywei.offloading.storage_groups import StorageGroup, groups_of
from raywei.runtime.connection import joined
from raywei.settings import local_world_size

Model = TypeVar("Model")

_offloaded: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # blocks


@joined()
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
    limits = PageLockLimits.checked(0 if pin_bytes is None else pin_bytes, pin_seconds)._replace(repeats=True)
    target, classes, roots = device_named(device), _class_names(blocks), roots_of(model)
    if target.type == "meta":
        raise bad_argument("device must be one that computes, not meta.")
    found = {name: blocks_of(root, name, classes) for name, root in roots.items()}
    every = {name: block for some in found.values() for name, block in some.items()}
    if not every:
        named = f"no module of the class {' or '.join(sorted(classes))}" if classes else "no list of layers"
        raise bad_argument(f"This {type(model).__name__} has {named}. Name the class of its layers in blocks=.")
    selection = ModuleSelection(model)
    with selection.claimed():
        known: dict[int, StorageGroup] = {}
        tensors = [
            pair for name, root in roots.items() for pair in (*root.named_parameters(name), *root.named_buffers(name))
        ]
        groups = groups_of(tensors, known)
        _require_ready(selection, groups, target)
        if is_host(target):
            for name, root in roots.items():
                scheduler = HostScheduler([*found[name].values()])
                scheduler.drop_all()
                _install(scheduler, root, [*found[name].values()])
            return model
        own = _own_groups(selection, every, known)
        _place(selection, groups, {group for some in own.values() for group in some}, target)
        for _, tensor in tensors:
            if not tensor.numel():
                tensor.data = tensor.data.to(target)
        sizes = {name: sum(group.nbytes for block in found[name] for group in own[block]) for name in roots}
        budgets = _default_pin_bytes(sizes) if pin_bytes is None else dict.fromkeys(roots, pin_bytes)
        for name, root in roots.items():
            copier = DeviceCopier(target, limits._replace(pin_bytes=budgets[name]))
            scheduler_there = DeviceScheduler([own[block] for block in found[name]], copier)
            _install(scheduler_there, root, [*found[name].values()])
    return model


def _default_pin_bytes(sizes: dict[str, int]) -> dict[str, int]:
    """Divide the budget for page-locked memory, which cannot be reclaimed, among the models by size."""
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


def _require_ready(selection: ModuleSelection, groups: list[StorageGroup], device: torch.device) -> None:
    for name, module in selection.modules.items():
        if module in _offloaded or {"_hf_hook", "_group_offload"} & vars(module).keys():
            raise bad_argument(f"{name or 'The model'} is already offloaded. Load the model again to offload it anew.")
    for group in groups:
        if group.is_placeholder:
            raise bad_argument(f"{group.name} is asleep. Call raywei.wake() before raywei.offload().")
        if group.device.type != "cpu" and group.device != device:
            raise bad_argument(f"{group.name} is on {group.device}. Load the model on the CPU, or on {device}.")
        for wrapper in group.wrappers:
            if (mesh := getattr(wrapper, "device_mesh", None)) is not None and mesh.device_type != device.type:
                raise bad_argument(f"{group.name} is split over a {mesh.device_type} mesh, and cannot run on {device}.")


def _own_groups(
    selection: ModuleSelection, blocks: dict[str, nn.Module], known: dict[int, StorageGroup]
) -> dict[str, list[StorageGroup]]:
    """Return the groups that hold only one block's parameters. Buffers stay on the device, as blocks write them."""
    own = {name: groups_of(block.named_parameters(), known) for name, block in blocks.items()}
    inside = {id(module) for block in blocks.values() for module in block.modules()}
    others = [
        (name, tensor)
        for name, module in selection.modules.items()
        for tensor in (*module._buffers.values(), *(() if id(module) in inside else module._parameters.values()))
        if tensor is not None
    ]
    users = Counter(group for groups in (*own.values(), groups_of(others, known)) for group in groups)
    return {name: [group for group in groups if users[group] == 1] for name, groups in own.items()}


def _place(
    selection: ModuleSelection, groups: list[StorageGroup], rotating: Collection[StorageGroup], device: torch.device
) -> None:
    """Move the other groups to the device and release the `rotating` ones. A failure leaves the model as it was."""
    with contextlib.closing(LeaseSet()) as lease_set, DeviceCopier(device) as copier:
        release = ReleasePlan([*rotating], selection.origins, 1, lease_set)
        staying = [group for group in groups if group not in rotating and group.device.type == "cpu"]
        arrived = copier.send([bytes_in(group.storage) for group in staying if group.storage is not None])()
        for group, data in zip(staying, arrived, strict=True):
            group.attach(data.untyped_storage())
        for group in rotating:
            group.device = device
        release.commit()
        for group in rotating:
            group.is_away = True
    for wrapper in {id(wrapper): wrapper for group in groups for wrapper in group.wrappers}.values():
        if wrapper.device != device:
            set_device(wrapper, device)


def _install(scheduler: BlockScheduler, root: nn.Module, blocks: list[nn.Module]) -> None:
    inside = {id(module) for block in blocks for module in block.modules()}
    for module in root.modules():
        if id(module) not in inside and any(id(inner) in inside for inner in module.modules()):
            module.register_forward_pre_hook(_Hook(scheduler.begin), prepend=True)
            module.register_forward_hook(_Hook(scheduler.end), always_call=True)
    for number, block in enumerate(blocks):
        block.register_forward_pre_hook(_Hook(scheduler.enter, number), prepend=True)
        block.register_forward_hook(_Hook(scheduler.leave, number), always_call=True)
        block.register_state_dict_pre_hook(_Hook(scheduler.show, number))  # type: ignore[no-untyped-call]
        block.register_state_dict_post_hook(_Hook(scheduler.hide, number))  # type: ignore[no-untyped-call]
        _offloaded.add(block)


class _Hook:
    """A hook that does nothing once copied or pickled, since such a model has whole weights of its own."""

    def __init__(self, call: Callable[..., None] | None = None, *arguments: Any) -> None:
        self._call, self._arguments = call and torch.compiler.disable(call), arguments  # type: ignore[no-untyped-call]

    def __call__(self, *_: object) -> None:
        if self._call is not None:
            self._call(*self._arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()
