"""Finding a model's bytes in its artifacts, so that they can be dropped without being saved.

Bytes are found by their content, and compared in full. So no kind of write can go unnoticed, and it does not matter
whether the model has been moved, wrapped or renamed since its restore.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch

from raywei.contracts.config import RuntimeMode
from raywei.contracts.failures import FailureCode, HostWeightError, ResolutionStage, fail
from raywei.contracts.reports import HostWeightResolution
from raywei.device.copier import Courier
from raywei.device.page_locking import Limits
from raywei.memory import pages
from raywei.memory.mapping import Atlas, Region
from raywei.memory.views import bytes_in
from raywei.runtime.request import Wish
from raywei.runtime.resolver import Pursuit, failure_of
from raywei.settings import read_settings
from raywei.snapshot.origin import Lineage
from raywei.snapshot.storages import storage_of
from raywei.store.header import ALIGNMENT
from raywei.store.lease import HostWeightLease, format_metadata_of

log = logging.getLogger("raywei")

_CHUNK_BYTES = 32 << 20  # comparing needs twice this much room on the device
_MOST_CANDIDATES = 8


class Home(NamedTuple):
    lineage: Lineage
    content: str  # the artifact's digest, since one that is made again could differ
    block: str
    span: tuple[int, int]


class Shelves:
    """Fresh leases, whose mappings nobody has written to. What is taken from them keeps its hold after `close`."""

    def __init__(self) -> None:
        self._leases: dict[Lineage, HostWeightLease] = {}
        self._taken: set[Home] = set()

    def lease(self, lineage: Lineage) -> HostWeightLease:
        if lineage not in self._leases:
            resolution = _resolve(lineage)
            if resolution.lease is None:
                raise failure_of(resolution.report)
            self._leases[lineage] = resolution.lease
        return self._leases[lineage]

    def view(self, home: Home) -> torch.UntypedStorage:
        lease = self.lease(home.lineage)
        if lease.provenance.artifact_content_sha256 != home.content:
            message = f"{lease.identity.key[:12]} has been made again with other bytes. Load the model anew."
            raise fail(ResolutionStage.VALIDATION, FailureCode.IDENTITY_COLLISION, message)
        return storage_of(lease.tensors[home.block], [*home.span])

    def take(self, home: Home, alignment: int | None) -> torch.UntypedStorage:
        """For one slab alone, which may write to it. A CPU's kernels round by `alignment`."""
        storage, is_taken = self.view(home), home in self._taken
        self._taken.add(home)
        if is_taken or alignment not in (None, storage.data_ptr() % ALIGNMENT):
            return private_copy(storage, alignment or 0)
        return storage

    def close(self) -> None:
        while self._leases:
            self._leases.popitem()[1].close()


class Search:
    def __init__(self, lineages: Sequence[Lineage], shelves: Shelves) -> None:
        self._lineages, self._shelves = lineages, shelves
        self._couriers: dict[torch.device, Courier] = {}

    def home_of(self, storage: torch.UntypedStorage, *, on_device: bool) -> Home | None:
        if not self._homes:
            return None
        region = None if on_device else self._atlas.region(storage.data_ptr(), storage.nbytes())
        if region is not None and (home := self._by_place.get(_place(region))):
            return home if not pages.is_written(region) or self._is_same(storage, home, on_device) else None
        candidates = self._by_sample.get(_sample(storage), [])
        for number, home in enumerate(candidates[:_MOST_CANDIDATES]):
            if self._is_same(storage, home, on_device):
                candidates.append(candidates.pop(number))  # so that equal weights get a home each
                return home
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for courier in self._couriers.values():
            courier.close()

    @functools.cached_property
    def _homes(self) -> list[Home]:
        homes = []
        for lineage in self._lineages:
            if lineage.identity is None:
                continue
            try:
                lease = self._shelves.lease(lineage)
            except HostWeightError as error:
                message = "raywei keeps the weights of %s in host memory, since it cannot lease their artifact: %s"
                # As text: a handler that keeps the record would keep the traceback, and the weights in its frames.
                log.warning(message, lineage.identity.component.name, str(error))
                continue
            spans = {node["block"]: node["span"] for node in format_metadata_of(lease)["nodes"] if "span" in node}
            for name, block in lease.tensors.items():
                skip, size = spans.get(name, (0, block.nbytes))
                homes.append(Home(lineage, lease.provenance.artifact_content_sha256, name, (skip, size)))
        return homes

    @functools.cached_property
    def _atlas(self) -> Atlas:
        return Atlas()

    @functools.cached_property
    def _by_place(self) -> dict[object, Home]:
        regions = (
            (self._atlas.region(self._shelves.view(home).data_ptr(), home.span[1]), home) for home in self._homes
        )
        return {_place(region): home for region, home in regions if region is not None}

    @functools.cached_property
    def _by_sample(self) -> dict[object, list[Home]]:
        found = defaultdict(list)
        for home in self._homes:
            found[_sample(self._shelves.view(home))].append(home)
        return found

    def _is_same(self, storage: torch.UntypedStorage, home: Home, on_device: bool) -> bool:
        ours, stored = bytes_in(storage), bytes_in(self._shelves.view(home))
        chunks = [slice(start, start + _CHUNK_BYTES) for start in range(0, len(ours), _CHUNK_BYTES)]
        if not on_device:
            return all(np.array_equal(ours[chunk].numpy(), stored[chunk].numpy()) for chunk in chunks)
        if storage.device not in self._couriers:
            self._couriers[storage.device] = Courier(storage.device, Limits(pin_bytes=0))
        send = self._couriers[storage.device].send
        with contextlib.suppress(torch.OutOfMemoryError):  # a full device is when sleep is most wanted
            return all(torch.equal(ours[chunk], send([stored[chunk]])()[0]) for chunk in chunks)
        return all(np.array_equal(ours[chunk].cpu().numpy(), stored[chunk].numpy()) for chunk in chunks)


def private_copy(storage: torch.UntypedStorage, alignment: int) -> torch.UntypedStorage:
    """On the host, at that offset from a 64-byte boundary."""
    whole = torch.empty(alignment + storage.nbytes(), dtype=torch.uint8, device="cpu")
    whole[alignment:].copy_(bytes_in(storage))
    return whole.untyped_storage()[alignment:] if alignment else whole.untyped_storage()


def _resolve(lineage: Lineage) -> HostWeightResolution:
    """From this domain, a peer or an outside store."""
    identity = lineage.identity
    assert identity is not None
    runtime = lineage.runtime
    settings = None if runtime else lineage.settings or read_settings()
    if (runtime and not runtime.enabled) or (settings and settings.mode is RuntimeMode.DISABLED):
        raise fail(ResolutionStage.CONFIGURATION, FailureCode.DOMAIN_UNAVAILABLE, "The cache is disabled.")
    if runtime is not None:
        return runtime.resolve(identity)
    assert settings is not None
    pursuit = Pursuit(settings, None, "wake")
    return pursuit.resolve(None, lambda _: Wish(*pursuit.open(), identity, None))


def _place(region: Region) -> object:
    device, inode, offset, _ = region.mapping.source
    return device, inode, offset + region.start, region.length


def _sample(storage: torch.UntypedStorage) -> object:
    data = bytes_in(storage)
    middle = len(data) // 2
    return len(data), torch.cat([data[:16], data[middle : middle + 16], data[-16:]]).cpu().numpy().tobytes()
