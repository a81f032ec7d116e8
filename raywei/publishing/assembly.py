"""Putting a trainer's shards together into the safetensors files of a checkpoint."""

from __future__ import annotations

import itertools
import json
import math
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from raywei.checkpoint.streaming import FILE_BYTES
from raywei.contracts.dtypes import DTYPES
from raywei.contracts.failures import bad_source
from raywei.memory.views import as_bytes
from raywei.publishing.parts import Entry, Runs, table_of
from raywei.store import files
from raywei.store.header import lay_out
from raywei.store.lease import HostWeightLease

if TYPE_CHECKING:
    import torch

_WRITE_BYTES = 64 << 20


def plan_files(entries: Iterable[Entry]) -> tuple[dict[str, list[Entry]], dict[str, bytes]]:
    """Divide tensors among files that are named as `save_pretrained` names them. Also returns their indexes."""
    groups: dict[str, list[list[Entry]]] = defaultdict(list)
    room: dict[str, int] = {}
    for entry in entries:
        if entry.stem not in room or entry.stored.nbytes > room[entry.stem]:
            groups[entry.stem].append([])
            room[entry.stem] = FILE_BYTES
        groups[entry.stem][-1].append(entry)
        room[entry.stem] -= entry.stored.nbytes
    planned, indexes = {}, {}
    for stem, group in groups.items():
        if len(group) == 1:
            planned[f"{stem}.safetensors"] = group[0]
            continue
        named = {f"{stem}-{n:05}-of-{len(group):05}.safetensors": file for n, file in enumerate(group, 1)}
        weight_map = {entry.name: posixpath.basename(name) for name, file in named.items() for entry in file}
        size = sum(entry.stored.nbytes for file in group for entry in file)
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        planned |= named
        indexes[f"{stem}.safetensors.index.json"] = json.dumps(index).encode()
    return planned, indexes


class Assembler:
    """It holds at most one whole tensor in memory of its own."""

    def __init__(self, label: str, parts: Sequence[HostWeightLease]) -> None:
        self._label = label
        self._shards: dict[str, list[tuple[Runs | None, torch.Tensor]]] = defaultdict(list)
        for lease in parts:
            for name, runs in table_of(lease).items():
                self._shards[name].append((runs, lease.tensors[name]))
        self._last: tuple[str, torch.Tensor] | None = None

    def write(
        self, path: str, entries: Sequence[Entry], metadata: dict[str, str], advance: Callable[[int], None]
    ) -> None:
        header, placed = lay_out([entry.stored for entry in entries], metadata)
        offsets = {tensor.name: tensor.offset for tensor in placed}
        with open(path, "wb", buffering=0) as file:
            files.write_all(file.fileno(), header, 0)
            for entry in entries:
                data = self._bytes_of(entry).numpy().data
                for start in range(0, len(data), _WRITE_BYTES):
                    files.write_all(
                        file.fileno(), piece := data[start : start + _WRITE_BYTES], offsets[entry.name] + start
                    )
                    advance(len(piece))

    def _bytes_of(self, entry: Entry) -> torch.Tensor:
        if self._last is None or self._last[0] != entry.source:
            self._last = None  # so that two are never held
            self._last = entry.source, self._whole(entry)
        if entry.view is None:
            return self._last[1]
        (strides, offset), whole, size = entry.view, self._last[1], DTYPES[entry.dtype].itemsize
        start = int(whole.storage_offset()) + offset * size
        return as_bytes(whole.as_strided([*entry.shape, size], [*(one * size for one in strides), 1], start))

    def _whole(self, entry: Entry) -> torch.Tensor:
        """Return the source's bytes. Shards are copied as bytes, since torch cannot copy every dtype."""
        import torch

        distinct: dict[str, tuple[Runs | None, torch.Tensor]] = {}
        for runs, shard in self._shards[entry.source]:
            first = distinct.setdefault(str(runs), (runs, shard))[1]
            if first is not shard and not torch.equal(as_bytes(first), as_bytes(shard)):
                raise bad_source(f"The ranks that published {self._label} had different values for {entry.source}.")
        if sum(shard.numel() for _, shard in distinct.values()) != math.prod(entry.source_shape):
            raise bad_source(f"The shards of {entry.source} in {self._label} do not make up the whole tensor.")
        if "None" in distinct:
            return as_bytes(distinct["None"][1])
        size = DTYPES[entry.dtype].itemsize
        whole = torch.empty([*entry.source_shape, size], dtype=torch.uint8, device="cpu")
        for runs, shard in distinct.values():
            data = as_bytes(shard).view([*shard.shape, size])
            for block in itertools.product(*map(_placed, runs or ())):
                whole[tuple(there for there, _ in block)] = data[tuple(here for _, here in block)]
        return whole.view(-1)


def _placed(ranges: list[list[int]]) -> list[tuple[slice, slice]]:
    """Pair each range of one dimension of the whole tensor with its place in the shard."""
    ends = itertools.accumulate(stop - start for start, stop in ranges)
    return [(slice(a, b), slice(end - (b - a), end)) for (a, b), end in zip(ranges, ends, strict=True)]
