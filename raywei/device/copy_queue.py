"""Queueing copies on a stream: straight from page-locked ranges where possible, else through bounce buffers."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch

from raywei.device.page_locking import PageLocker, PageLockLimits
from raywei.device.stream import CopyStream, Event
from raywei.memory import pages
from raywei.memory.mapping import Mapping, MappingIndex

BOUNCE_BYTES = 16 << 20

_AHEAD = 3  # pieces that are requested before their turn
_WORTHWHILE = 4  # a piece is registered for one use only if a quarter of it is wanted

Pair = tuple[torch.Tensor, torch.Tensor]  # a target and its source


class _Batch(NamedTuple):
    """The copies out of one page-locked range, each with its offset in that range."""

    mapping: Mapping
    start: int
    copies: list[tuple[torch.Tensor, torch.Tensor, int]]


@dataclasses.dataclass
class _Buffer:
    data: torch.Tensor
    last_use: Event | None = None


class CopyQueue:
    """Only one thread at a time may use it."""

    def __init__(self, stream: CopyStream, limits: PageLockLimits) -> None:
        self._stream, self._limits, self._page_locker = stream, limits, PageLocker(stream, limits)
        self._buffers: list[_Buffer] = []  # the one being filled comes first
        self._filled = 0

    def send(self, pairs: Sequence[Pair], fence: Event) -> Event:
        """Queue copies of flat bytes. The sources are free once it returns, and the targets are whole at the event."""
        stream, page_locker = self._stream, self._page_locker
        stream.follow(fence)
        batches, bounced = self._plan(pairs)
        for number, batch in enumerate(batches):
            piece = page_locker.request(batch.mapping, batch.start)
            if piece is not None:
                piece.last_use, earlier = None, piece.last_use  # so that it does not make room for those ahead
                for later in batches[number + 1 : number + 1 + _AHEAD]:
                    if page_locker.request(later.mapping, later.start) is None:
                        break
                piece.last_use = earlier
            if piece is not None and page_locker.wait(piece):
                try:
                    for target, _, offset in batch.copies:
                        stream.copy(target, piece.data[offset : offset + target.nbytes])
                finally:
                    piece.last_use = stream.mark()
            else:
                for target, source, _ in batch.copies:
                    self._bounce(target, source)
        for target, source in bounced:
            self._bounce(target, source)
        return stream.mark()

    def close(self) -> None:
        with contextlib.suppress(Exception):  # a link that has failed may well fail again
            self._stream.mark().synchronize()
        self._buffers = []
        self._page_locker.close()

    def _plan(self, pairs: Sequence[Pair]) -> tuple[list[_Batch], list[Pair]]:
        """Group the copies by page-locked range. One that spans two ranges is cut, since the driver would refuse it."""
        if not self._limits.pin_bytes:
            return [], [*pairs]
        mappings, size = MappingIndex(), self._limits.piece_bytes
        batches: dict[int, _Batch] = {}
        bounced: list[Pair] = []
        regions = [mappings.region(source.data_ptr(), source.nbytes) for _, source in pairs]
        written = pages.written([*filter(None, regions)])  # a write shows only through this process's own mapping
        for (target, source), region in zip(pairs, regions, strict=True):
            if region is None or region in written:
                bounced.append((target, source))
                continue
            mapping, first, length = region
            for start in range(first - first % size, first + length, size):
                begin, end = max(start - first, 0), min(start + size - first, length)
                batch = batches.setdefault(mapping.address + start, _Batch(mapping, start, []))
                pair = (target, source) if end - begin == length else (target[begin:end], source[begin:end])
                batch.copies.append((*pair, first + begin - start))
        chosen = []
        for _, batch in sorted(batches.items()):
            wanted = sum(target.nbytes for target, _, _ in batch.copies)
            if self._limits.repeats or wanted * _WORTHWHILE >= min(size, len(batch.mapping) - batch.start):
                chosen.append(batch)
            else:
                bounced += [(target, source) for target, source, _ in batch.copies]
        return chosen, bounced

    def _bounce(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if not self._buffers:
            self._buffers = [_Buffer(self._stream.pinned(BOUNCE_BYTES)) for _ in range(2)]
        done = 0
        while done < len(source):
            if self._filled == BOUNCE_BYTES:
                self._buffers[0].last_use, self._filled = self._stream.mark(), 0
                self._buffers.reverse()
                if (last_use := self._buffers[0].last_use) is not None:
                    last_use.synchronize()
            size = min(len(source) - done, BOUNCE_BYTES - self._filled)
            part = self._buffers[0].data[self._filled : self._filled + size]
            self._stream.copy(target[done : done + size], part.copy_(source[done : done + size]))
            done, self._filled = done + size, self._filled + size
