"""The one way to map an artifact: privately and copy-on-write, from a descriptor."""

from __future__ import annotations

import ctypes
import mmap
from typing import NamedTuple

from raywei.contracts.config import Carrier

# Without it, the kernel reserves memory for a full private copy in every rank.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


class Mapping(mmap.mmap):
    """Owns whatever keeps its bytes valid. Tensors own it in turn, so it is never closed by hand."""

    keeps: list[object]


class Region(NamedTuple):
    """One of an artifact's files, within a mapping."""

    mapping: Mapping
    start: int
    length: int

    @property
    def address(self) -> int:
        return ctypes.addressof(ctypes.c_char.from_buffer(self.mapping, self.start))

    @property
    def data(self) -> memoryview:
        return memoryview(self.mapping)[self.start : self.start + self.length]


class Backing(NamedTuple):
    """An artifact's files, mapped, in name order."""

    carrier: Carrier
    regions: list[Region]
    reason: str | None = None  # why the carrier is not plasma
    copy: str | None = None  # which plasma copy

    def keep(self, *holds: object) -> None:
        """Keep `holds` for as long as any of these bytes can be reached."""
        for region in self.regions:
            region.mapping.keeps += holds


def map_private(fd: int, offset: int, length: int) -> Region:
    """Map `length` bytes at any `offset`. A write to them stays in this process."""
    start = offset % mmap.PAGESIZE
    mapping = Mapping(
        fd,
        start + length,
        flags=mmap.MAP_PRIVATE | _MAP_NORESERVE,
        prot=mmap.PROT_READ | mmap.PROT_WRITE,
        offset=offset - start,
    )
    mapping.keeps = []
    return Region(mapping, start, length)
