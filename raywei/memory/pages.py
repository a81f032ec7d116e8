"""What the kernel says of a private mapping's pages: which are resident, and which this process has written to."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import tempfile
from collections.abc import Collection, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from raywei.memory.mapping import Mapping, Region, map_private

PAGE = mmap.PAGESIZE

_PRESENT, _SWAPPED, _OF_A_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))


def written(regions: Collection[Region]) -> set[Region]:
    """Return the regions that were written to. Adjacent ones are checked together first, since most are clean."""
    return {*filter(is_written, regions)} if any(map(is_written, _merged(regions))) else set()


def is_written(region: Region) -> bool:
    """Whether any page may differ from the file's. True where the kernel does not tell."""
    entries = _entries(region.address, region.length) if _kernel_tells() else None
    return entries is None or bool(_private(entries).any())


def resident_bytes(regions: Iterable[Region]) -> int:
    """Count the bytes of their resident pages, shared or private. 0 where the kernel does not tell."""
    pages = 0
    for region in _merged(regions):
        if (entries := _entries(region.address, region.length)) is not None:
            pages += int(np.count_nonzero(entries & _PRESENT))
    return pages * PAGE


def drop(regions: Iterable[Region]) -> None:
    """Unmap their pages from this process, except those that it has written to. The next use maps them again.

    Nothing may write to the regions meanwhile. A page that they share with other bytes stays.
    """
    for mapping, start, length in _merged(regions) if _kernel_tells() else ():
        first, end = -(-start // PAGE), (start + length) // PAGE
        if first < end and (entries := _entries(mapping.address + first * PAGE, (end - first) * PAGE)) is not None:
            edges = np.flatnonzero(np.diff(np.concatenate(([True], _private(entries), [True]))))
            for begin, stop in edges.reshape(-1, 2).tolist():
                with contextlib.suppress(OSError):  # locked pages stay
                    mapping.madvise(mmap.MADV_DONTNEED, (first + begin) * PAGE, (stop - begin) * PAGE)


def read_ahead(regions: Iterable[Region]) -> None:
    """Have the kernel start to read those of their pages that are only on disk."""
    for mapping, start, length in _merged(regions):
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_WILLNEED, start - start % PAGE, length + start % PAGE)


def _merged(regions: Iterable[Region]) -> Iterator[Region]:
    """Merge the regions that touch or overlap."""
    mapping: Mapping | None = None
    start = end = 0
    for region in sorted(regions, key=lambda region: (id(region.mapping), region.start)):
        if region.mapping is not mapping or region.start > end:
            if mapping is not None:
                yield Region(mapping, start, end - start)
            mapping, start, end = region.mapping, region.start, 0
        end = max(end, region.start + region.length)
    if mapping is not None:
        yield Region(mapping, start, end - start)


def _private(entries: NDArray[np.uint64]) -> NDArray[np.bool_]:
    private: NDArray[np.bool_] = (entries & (_PRESENT | _SWAPPED) != 0) & (entries & _OF_A_FILE == 0)
    return private


def _entries(address: int, length: int) -> NDArray[np.uint64] | None:
    first = address // PAGE
    entries = np.empty(-(-(address + length) // PAGE) - first, np.uint64)
    with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as table:
        if os.preadv(table.fileno(), [entries.data], first * entries.itemsize) == entries.nbytes:
            return entries
    return None


@functools.cache
def _kernel_tells() -> bool:
    """Whether /proc/self/pagemap shows writes. A sandbox may hide or fake it, and trusting that would lose them."""
    with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:  # conda's Python lacks os.memfd_create
        file.truncate(2 * PAGE)
        region = map_private(file.fileno(), 0, 2 * PAGE)
        region.mapping[PAGE] = region.mapping[0] + 1
        entries = _entries(region.address, region.length)
        return entries is not None and _private(entries).tolist() == [False, True]
    return False
