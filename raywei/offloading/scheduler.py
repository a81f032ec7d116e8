"""Loading and prefetching an offloaded model's blocks. Nothing here keeps a module alive."""

from __future__ import annotations

import abc
import logging
import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from raywei.device.copier import Arrival, DeviceCopier
from raywei.memory import pages
from raywei.memory.mapping import MappingIndex, Region
from raywei.memory.views import bytes_in
from raywei.offloading.blocks import BlockOrder
from raywei.offloading.storage_groups import StorageGroup, groups_of

log = logging.getLogger("raywei")


class BlockScheduler(abc.ABC):
    """Is called by the model's hooks. It prefetches only during a forward pass, so no prefetched block is stale."""

    def __init__(self, count: int) -> None:
        self._order, self._lock = BlockOrder(count), threading.RLock()
        self._depth, self._running = 0, Counter[int]()

    def begin(self) -> None:
        with self._lock:
            self._depth += 1

    def end(self) -> None:
        with self._lock:
            self._depth = max(0, self._depth - 1)
            if not self._depth:
                self._order.end_pass()
                self._prefetch(None)

    def enter(self, block: int) -> None:
        with self._lock:
            self._running[block] += 1
            if self._running[block] == 1:
                self._load(block)
                if self._depth:
                    following = self._order.after(block)
                    self._prefetch(None if following is None or self._running[following] else following)

    def leave(self, block: int) -> None:
        with self._lock:
            if self._running[block] == 1:
                self._unload(block)
            self._running[block] = max(0, self._running[block] - 1)

    def show(self, block: int) -> None:  # noqa: B027
        """Until `hide`, make the block's weights host tensors over the shared copy, for `state_dict`."""

    def hide(self, block: int) -> None:  # noqa: B027
        """Undo `show`."""

    @abc.abstractmethod
    def _load(self, block: int) -> None: ...

    @abc.abstractmethod
    def _prefetch(self, block: int | None) -> None: ...

    @abc.abstractmethod
    def _unload(self, block: int) -> None: ...


class HostScheduler(BlockScheduler):
    """A CPU computes on the shared copy itself, so a block's pages are read ahead, and unmapped after it has run."""

    def __init__(self, blocks: Sequence[torch.nn.Module]) -> None:
        super().__init__(len(blocks))
        self._blocks = [weakref.ref(block) for block in blocks]

    def _load(self, block: int) -> None:
        pass

    def _prefetch(self, block: int | None) -> None:
        if block is not None:
            pages.read_ahead(self._regions(block))

    def _unload(self, block: int) -> None:
        pages.drop(self._regions(block))

    def drop_all(self) -> None:
        pages.drop(region for block in range(len(self._blocks)) for region in self._regions(block))

    def _regions(self, block: int) -> list[Region]:
        module, mappings = self._blocks[block](), MappingIndex()
        groups = groups_of(module.named_parameters()) if module is not None else []
        return [region for group in groups if (region := group.region(mappings))]


class _Loaded(NamedTuple):
    """A group's state on arrival. Versions miss a write through `.data`, and the checksum misses a reordering."""

    storage: torch.UntypedStorage
    versions: list[int]
    checksum: torch.Tensor


class DeviceScheduler(BlockScheduler):
    """Keeps the running block and the next one on the device. A group that is used out of turn stays there."""

    def __init__(self, blocks: list[list[StorageGroup]], copier: DeviceCopier) -> None:
        super().__init__(len(blocks))
        self._blocks, self._copier, self._has_warned = blocks, copier, False
        self._coming: tuple[int, list[StorageGroup], Arrival] | None = None
        self._loaded: dict[StorageGroup, _Loaded] = {}
        for groups in blocks:
            for group in groups:
                group.offloader = weakref.ref(self)

    def settle(self, group: StorageGroup) -> None:
        with self._lock:
            if group.is_placeholder:
                group.attach(self._send([group])()[0].untyped_storage())
                self._give_up(group)

    def rest(self) -> None:
        with self._lock:
            self._prefetch(None)
            self._copier.close()

    def show(self, block: int) -> None:
        with self._lock:
            self._prefetch(None)
            for group in self._waiting(block):
                assert group.storage is not None
                group.attach(group.storage)

    def hide(self, block: int) -> None:
        with self._lock:
            for group in self._blocks[block]:
                if group.offloader is not None and group not in self._loaded:
                    group.detach()

    def _load(self, block: int) -> None:
        if self._coming is not None and self._coming[0] == block:
            (_, groups, arrive), self._coming = self._coming, None
        else:
            self._prefetch(None)
            arrive = self._send(groups := self._waiting(block))
        for group, data in zip(groups, arrive(), strict=True):
            if group.offloader is not None:  # else it was used, and so settled, while it was on its way
                group.attach(storage := data.untyped_storage())
                self._loaded[group] = _Loaded(storage, _versions(group), _checksum(storage))
        if torch.is_grad_enabled() and not self._has_warned:
            self._has_warned = any(tensor.requires_grad for group in groups for tensor in group.members)
            if self._has_warned:
                log.warning("Run an offloaded model under torch.no_grad(). Autograd keeps its blocks on the device.")

    def _prefetch(self, block: int | None) -> None:
        coming, self._coming = self._coming, None
        if coming is not None:
            coming[2]()  # only then may its memory be used again
        del coming
        if block is not None and not any(group.is_asleep for group in self._blocks[block]):
            groups = self._waiting(block)
            try:
                self._coming = block, groups, self._send(groups)
            except torch.OutOfMemoryError:
                return  # there may be room once the running block has gone

    def _unload(self, block: int) -> None:
        loaded = {group: self._loaded[group] for group in self._blocks[block] if group in self._loaded}
        answers = [_checksum(then.storage) == then.checksum for then in loaded.values()]
        for (group, then), is_same in zip(
            loaded.items(), torch.stack(answers).tolist() if answers else (), strict=True
        ):
            del self._loaded[group]
            if is_same and group.is_as_attached(then.storage) and _versions(group) == then.versions:
                group.detach()
            else:  # the block has changed its own weight
                self._give_up(group)

    def _waiting(self, block: int) -> list[StorageGroup]:
        groups = [group for group in self._blocks[block] if group.offloader is not None and group not in self._loaded]
        if asleep := next((group for group in groups if group.is_asleep), None):
            raise asleep.asleep_error()
        return groups

    def _send(self, groups: list[StorageGroup]) -> Arrival:
        return self._copier.send([bytes_in(group.storage) for group in groups if group.storage is not None])

    def _give_up(self, group: StorageGroup) -> None:
        group.offloader = group.storage = group.source_slice = None


def _versions(group: StorageGroup) -> list[int]:
    return [tensor._version for tensor in (*group.members, *group.wrappers) if not tensor.is_inference()]


def _checksum(storage: torch.UntypedStorage) -> torch.Tensor:
    """Sum the storage on its device, which reads its memory far faster than a copy to the host."""
    data, whole = bytes_in(storage), storage.nbytes() // 8 * 8
    total = data[:whole].view(torch.int64).sum()
    return total if whole == storage.nbytes() else total + data[whole:].sum()
