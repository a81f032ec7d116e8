"""Putting shared pages on a NUMA node, and measuring where they are."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from raywei.common.progress import ProgressTask
from raywei.numa import syscalls, topology

LOCAL_ENOUGH = 0.99

_PAGE = mmap.PAGESIZE
_SAMPLES = 1024
_PIECE_BYTES = 8 << 20

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)


class Span(NamedTuple):
    """Bytes of an open file."""

    fd: int
    offset: int
    length: int


class Sample(NamedTuple):
    taken: int
    resident: int
    local: int

    @property
    def share(self) -> float | None:
        """The share of the resident pages that are local, or None if none is resident."""
        return self.local / self.resident if self.resident else None

    @property
    def is_misplaced(self) -> bool:
        return self.local < LOCAL_ENOUGH * self.resident


def sample(spans: Sequence[Span], node: int) -> Sample:
    """Ask where some evenly spread pages lie. It reads nothing from disk."""
    with contextlib.ExitStack() as stack:
        return sample_mapped([stack.enter_context(_mapped(span))[1:] for span in spans], node)


def sample_mapped(ranges: Sequence[tuple[int, int]], node: int) -> Sample:
    """Like `sample`, for (address, length) pairs. Only whole pages count, since the ends may be a neighbour's."""
    whole = [range(_round_up(address), address + length - _PAGE + 1, _PAGE) for address, length in ranges]
    step = sum(map(len, whole)) // _SAMPLES | 1  # odd, or it could fall in step with interleaved pages
    pages = [page for run in whole for page in run[::step]]
    resident = [page for page in pages if _is_resident(page)]
    if topology.nodes() == [node]:
        return Sample(len(pages), len(resident), len(resident))
    for page in resident:
        ctypes.string_at(page, 1)
    found = [where for where in syscalls.nodes_of(resident) if where >= 0]
    return Sample(len(pages), len(found), found.count(node))


def place_cached(span: Span, node: int, task: ProgressTask, heartbeat: Callable[[], None]) -> None:
    """Read a file into memory on `node`, and move there what is cached elsewhere and mapped by nobody."""
    movable = syscalls.obstacle(node) is None and len(topology.nodes()) > 1
    with syscalls.preferring(node), _mapped(span, mmap.MADV_SEQUENTIAL) as (mapping, address, length):
        for start in range(0, length, _PIECE_BYTES):
            end = min(length, start + _PIECE_BYTES)
            mapping[start:end:_PAGE]
            if movable:
                syscalls.nodes_of(range(address + start, address + end, _PAGE), move_to=node)
            task.advance(end - start)
            heartbeat()


def place_afresh(span: Span, node: int) -> None:
    """Give a tmpfs file new pages on `node`, with the same bytes. Nobody may read them meanwhile.

    The kernel will not move a page that a second process maps. A hole frees it whoever maps it.
    """
    first, end = _round_up(span.offset), (span.offset + span.length) // _PAGE * _PAGE
    can_tell = syscalls.obstacle(node) is None
    with syscalls.preferring(node):
        for start in range(first, end, _PIECE_BYTES):
            length = min(_PIECE_BYTES, end - start)
            with mmap.mmap(span.fd, length, offset=start) as mapping:
                address = _address_of(mapping)
                mapping[::_PAGE]
                if can_tell and set(syscalls.nodes_of(range(address, address + length, _PAGE))) == {node}:
                    continue
                rest = memoryview(mapping[:])
                mapping.madvise(mmap.MADV_REMOVE)
            while rest:  # not through the mapping, where a full tmpfs would be a SIGBUS
                rest = rest[os.pwrite(span.fd, rest, start + length - len(rest)) :]


@contextlib.contextmanager
def _mapped(span: Span, advice: int = mmap.MADV_RANDOM) -> Iterator[tuple[mmap.mmap, int, int]]:
    skipped = span.offset % _PAGE
    # Private, because ctypes gives the address only of what it could write to.
    flags, length = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000), skipped + span.length
    with mmap.mmap(span.fd, length, flags, offset=span.offset - skipped) as mapping:
        mapping.madvise(advice)
        yield mapping, _address_of(mapping) + skipped, span.length


def _address_of(mapping: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping))


def _is_resident(page: int) -> bool:
    answer = ctypes.c_uint8()
    return _libc.mincore(page, 1, ctypes.byref(answer)) != 0 or bool(answer.value & 1)


def _round_up(offset: int) -> int:
    return -(-offset // _PAGE) * _PAGE
