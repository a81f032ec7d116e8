"""What an offloaded model's hooks do as its blocks take turns. None of this refers to a module, or keeps one alive."""

from __future__ import annotations

import abc
import logging
import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from raywei.device.copier import Arrival, Courier
from raywei.memory import pages
from raywei.memory.mapping import Atlas, Region
from raywei.memory.views import bytes_in
from raywei.offloading.blocks import Order
from raywei.offloading.storage_groups import Slab, slabs_of

log = logging.getLogger("raywei")


class Rota(abc.ABC):
    """A pass lasts while any module around the blocks runs. Between passes nothing is prefetched, so none is stale."""

    def __init__(self, count: int) -> None:
        self._order, self._lock = Order(count), threading.RLock()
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
        """Until `hide`, the block's weights are host tensors over the shared copy, for `state_dict`."""

    def hide(self, block: int) -> None:  # noqa: B027
        """See `show`."""

    @abc.abstractmethod
    def _load(self, block: int) -> None: ...

    @abc.abstractmethod
    def _prefetch(self, block: int | None) -> None: ...

    @abc.abstractmethod
    def _unload(self, block: int) -> None: ...


class HostRota(Rota):
    """A CPU computes on the shared copy itself, so a block's pages are only read ahead, and unmapped after it."""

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
        module, atlas = self._blocks[block](), Atlas()
        slabs = slabs_of(module.named_parameters()) if module is not None else []
        return [region for slab in slabs if (region := slab.region(atlas))]


class _Loaded(NamedTuple):
    """A slab as it arrived. Versions miss a write through `.data`, and the checksum one that only reorders words."""

    storage: torch.UntypedStorage
    versions: list[int]
    checksum: torch.Tensor


class DeviceRota(Rota):
    """The device holds the block that runs and the one after it. A slab that is used out of turn stays there."""

    def __init__(self, blocks: list[list[Slab]], courier: Courier) -> None:
        super().__init__(len(blocks))
        self._blocks, self._courier, self._has_warned = blocks, courier, False
        self._coming: tuple[int, list[Slab], Arrival] | None = None
        self._loaded: dict[Slab, _Loaded] = {}
        for slabs in blocks:
            for slab in slabs:
                slab.keeper = weakref.ref(self)

    def settle(self, slab: Slab) -> None:
        with self._lock:
            if slab.is_dormant:
                slab.attach(self._send([slab])()[0].untyped_storage())
                self._give_up(slab)

    def rest(self) -> None:
        with self._lock:
            self._prefetch(None)
            self._courier.close()

    def show(self, block: int) -> None:
        with self._lock:
            self._prefetch(None)
            for slab in self._waiting(block):
                assert slab.storage is not None
                slab.attach(slab.storage)

    def hide(self, block: int) -> None:
        with self._lock:
            for slab in self._blocks[block]:
                if slab.keeper is not None and slab not in self._loaded:
                    slab.detach()

    def _load(self, block: int) -> None:
        if self._coming is not None and self._coming[0] == block:
            (_, slabs, arrive), self._coming = self._coming, None
        else:
            self._prefetch(None)
            arrive = self._send(slabs := self._waiting(block))
        for slab, data in zip(slabs, arrive(), strict=True):
            if slab.keeper is not None:  # else it was used, and so settled, while it was on its way
                slab.attach(storage := data.untyped_storage())
                self._loaded[slab] = _Loaded(storage, _versions(slab), _checksum(storage))
        if torch.is_grad_enabled() and not self._has_warned:
            self._has_warned = any(tensor.requires_grad for slab in slabs for tensor in slab.members)
            if self._has_warned:
                log.warning("Run an offloaded model under torch.no_grad(). Autograd keeps its blocks on the device.")

    def _prefetch(self, block: int | None) -> None:
        coming, self._coming = self._coming, None
        if coming is not None:
            coming[2]()  # only then may its memory be used again
        del coming
        if block is not None and not any(slab.is_asleep for slab in self._blocks[block]):
            slabs = self._waiting(block)
            try:
                self._coming = block, slabs, self._send(slabs)
            except torch.OutOfMemoryError:
                return  # there may be room once the running block has gone

    def _unload(self, block: int) -> None:
        loaded = {slab: self._loaded[slab] for slab in self._blocks[block] if slab in self._loaded}
        answers = [_checksum(then.storage) == then.checksum for then in loaded.values()]
        for (slab, then), is_same in zip(loaded.items(), torch.stack(answers).tolist() if answers else (), strict=True):
            del self._loaded[slab]
            if is_same and slab.is_as_attached(then.storage) and _versions(slab) == then.versions:
                slab.detach()
            else:  # the block has changed its own weight
                self._give_up(slab)

    def _waiting(self, block: int) -> list[Slab]:
        slabs = [slab for slab in self._blocks[block] if slab.keeper is not None and slab not in self._loaded]
        if asleep := next((slab for slab in slabs if slab.is_asleep), None):
            raise asleep.asleep_error()
        return slabs

    def _send(self, slabs: list[Slab]) -> Arrival:
        return self._courier.send([bytes_in(slab.storage) for slab in slabs if slab.storage is not None])

    def _give_up(self, slab: Slab) -> None:
        slab.keeper = slab.storage = slab.home = None


def _versions(slab: Slab) -> list[int]:
    return [tensor._version for tensor in (*slab.members, *slab.wrappers) if not tensor.is_inference()]


def _checksum(storage: torch.UntypedStorage) -> torch.Tensor:
    """On the device, which reads its memory far faster than the link fills it."""
    data, whole = bytes_in(storage), storage.nbytes() // 8 * 8
    total = data[:whole].view(torch.int64).sum()
    return total if whole == storage.nbytes() else total + data[whole:].sum()
