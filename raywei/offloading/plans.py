"""Stowing slabs and bringing them back. Each is planned first, which changes nothing, and its commit cannot fail."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from raywei.device import stream
from raywei.device.copier import Courier, is_host
from raywei.memory import pages
from raywei.memory.heap import trim_heap
from raywei.memory.mapping import Atlas, Region
from raywei.memory.views import bytes_in
from raywei.offloading.slices import Home, Search, Shelves, private_copy
from raywei.offloading.storage_groups import Slab, viewed_elsewhere
from raywei.snapshot.origin import Lineage


class Tally(NamedTuple):
    freed_bytes: int = 0
    kept_bytes: int = 0


class _Stowed(NamedTuple):
    storage: torch.UntypedStorage | None
    home: Home | None


class Stowing:
    """Takes slabs off their device. At level 2, it also lets go of whatever bytes the artifact has."""

    def __init__(self, slabs: Sequence[Slab], lineages: Sequence[Lineage], level: int, shelves: Shelves) -> None:
        self._slabs, self._level = slabs, level
        self._planned: dict[Slab, _Stowed] = {}
        self._devices, atlas = {slab.device for slab in slabs}, Atlas()
        for device in self._devices:
            stream.settle(device)
        on_device = {slab for slab in slabs if not (is_host(slab.device) or slab.is_away or slab.region(atlas))}
        movable = [slab for slab in slabs if slab.storage is not None and (level == 2 or slab in on_device)]
        fixed = viewed_elsewhere(movable)
        with Search(lineages, shelves) as search:
            for slab in movable:
                if slab not in fixed and (storage := slab.storage) is not None:
                    if home := search.home_of(storage, on_device=slab in on_device):
                        self._planned[slab] = _Stowed(shelves.take(home, None) if level == 1 else None, home)
                    elif slab in on_device or slab.region(atlas):
                        self._planned[slab] = _Stowed(private_copy(storage, slab.alignment), None)

    def commit(self) -> Tally:
        atlas = Atlas()
        regions = self._regions(atlas)
        leaving = [
            (weakref.ref(s.storage), s.nbytes) for s in self._planned if s.storage is not None and not s.region(atlas)
        ]
        for slab in self._slabs:
            slab.detach()
        resident = pages.resident_bytes(regions)
        pages.drop(regions)
        freed = resident - pages.resident_bytes(regions)
        del regions
        while self._planned:
            slab, (slab.storage, slab.home) = self._planned.popitem()
            slab.is_away = not is_host(slab.device)
        pages.drop(self._regions(atlas))  # which comparing has just mapped
        for device in self._devices:
            trim_heap() if device.type == "cpu" else stream.give_back(device)
        freed += sum(size for storage, size in leaving if storage() is None)
        return Tally(freed, sum(slab.nbytes for slab in self._slabs if self._is_kept(slab, atlas)))

    def _regions(self, atlas: Atlas) -> list[Region]:
        return [region for slab in self._slabs if (region := slab.region(atlas))]

    def _is_kept(self, slab: Slab, atlas: Atlas) -> bool:
        if slab.storage is None:
            return False
        return self._level == 2 or (region := slab.region(atlas)) is None or pages.is_written(region)


class Waking:
    """An offloaded slab gets only its host bytes back."""

    def __init__(self, slabs: Sequence[Slab], shelves: Shelves) -> None:
        self._planned: dict[Slab, torch.UntypedStorage] = {}
        bound: dict[torch.device, list[Slab]] = defaultdict(list)
        for slab in slabs:
            if slab.storage is not None:
                self._planned[slab] = slab.storage
            else:
                assert slab.home is not None
                self._planned[slab] = shelves.take(slab.home, None if slab.is_away else slab.alignment)
            if slab.is_away and slab.kept_by is None:
                bound[slab.device].append(slab)
        for device, sent in bound.items():
            with Courier(device) as courier:
                arrived = courier.send([bytes_in(self._planned[slab]) for slab in sent])()
            self._planned |= {slab: data.untyped_storage() for slab, data in zip(sent, arrived, strict=True)}

    def commit(self) -> Tally:
        while self._planned:
            slab, storage = self._planned.popitem()
            slab.is_asleep = False
            if slab.kept_by is not None:
                slab.storage = storage
            else:
                slab.attach(storage)
        return Tally()
