"""Releasing storage groups and waking them. Making a plan changes nothing, and committing one cannot fail."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from raywei.device import stream
from raywei.device.copier import DeviceCopier, is_host
from raywei.memory import pages
from raywei.memory.heap import trim_heap
from raywei.memory.mapping import MappingIndex, Region
from raywei.memory.views import bytes_in
from raywei.offloading.slices import ArtifactSlice, LeaseSet, SliceFinder, private_copy
from raywei.offloading.storage_groups import StorageGroup, viewed_elsewhere
from raywei.snapshot.origin import ModelOrigin


class MemoryDelta(NamedTuple):
    freed_bytes: int = 0
    kept_bytes: int = 0


class _Released(NamedTuple):
    storage: torch.UntypedStorage | None
    source_slice: ArtifactSlice | None


class ReleasePlan:
    """Takes storage groups off their device. At level 2, it also drops the host bytes that the artifact has."""

    def __init__(
        self, groups: Sequence[StorageGroup], origins: Sequence[ModelOrigin], level: int, lease_set: LeaseSet
    ) -> None:
        self._groups, self._level = groups, level
        self._planned: dict[StorageGroup, _Released] = {}
        self._devices, mappings = {group.device for group in groups}, MappingIndex()
        for device in self._devices:
            stream.synchronize(device)
        on_device = {
            group for group in groups if not (is_host(group.device) or group.is_away or group.region(mappings))
        }
        movable = [group for group in groups if group.storage is not None and (level == 2 or group in on_device)]
        fixed = viewed_elsewhere(movable)
        with SliceFinder(origins, lease_set) as search:
            for group in movable:
                if group not in fixed and (storage := group.storage) is not None:
                    if source_slice := search.slice_of(storage, on_device=group in on_device):
                        self._planned[group] = _Released(
                            lease_set.take(source_slice, None) if level == 1 else None, source_slice
                        )
                    elif group in on_device or group.region(mappings):
                        self._planned[group] = _Released(private_copy(storage, group.alignment), None)

    def commit(self) -> MemoryDelta:
        mappings = MappingIndex()
        regions = self._regions(mappings)
        leaving = [
            (weakref.ref(s.storage), s.nbytes)
            for s in self._planned
            if s.storage is not None and not s.region(mappings)
        ]
        for group in self._groups:
            group.detach()
        resident = pages.resident_bytes(regions)
        pages.drop(regions)
        freed = resident - pages.resident_bytes(regions)
        del regions
        while self._planned:
            group, (group.storage, group.source_slice) = self._planned.popitem()
            group.is_away = not is_host(group.device)
        pages.drop(self._regions(mappings))  # which comparing has just mapped
        for device in self._devices:
            trim_heap() if device.type == "cpu" else stream.empty_cache(device)
        freed += sum(size for storage, size in leaving if storage() is None)
        return MemoryDelta(freed, sum(group.nbytes for group in self._groups if self._is_kept(group, mappings)))

    def _regions(self, mappings: MappingIndex) -> list[Region]:
        return [region for group in self._groups if (region := group.region(mappings))]

    def _is_kept(self, group: StorageGroup, mappings: MappingIndex) -> bool:
        if group.storage is None:
            return False
        return self._level == 2 or (region := group.region(mappings)) is None or pages.is_written(region)


class WakePlan:
    """Brings storage groups back to their device. An offloaded one gets only its host bytes back."""

    def __init__(self, groups: Sequence[StorageGroup], lease_set: LeaseSet) -> None:
        self._planned: dict[StorageGroup, torch.UntypedStorage] = {}
        bound: dict[torch.device, list[StorageGroup]] = defaultdict(list)
        for group in groups:
            if group.storage is not None:
                self._planned[group] = group.storage
            else:
                assert group.source_slice is not None
                self._planned[group] = lease_set.take(group.source_slice, None if group.is_away else group.alignment)
            if group.is_away and group.offloaded_by is None:
                bound[group.device].append(group)
        for device, sent in bound.items():
            with DeviceCopier(device) as copier:
                arrived = copier.send([bytes_in(self._planned[group]) for group in sent])()
            self._planned |= {group: data.untyped_storage() for group, data in zip(sent, arrived, strict=True)}

    def commit(self) -> MemoryDelta:
        while self._planned:
            group, storage = self._planned.popitem()
            group.is_asleep = False
            if group.offloaded_by is not None:
                group.storage = storage
            else:
                group.attach(storage)
        return MemoryDelta()
