"""The arithmetic of dividing one dimension of a tensor among ranks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from raywei.contracts.failures import bad_argument

_LARGEST_SUGGESTION = 256


class ShardGroup(NamedTuple):
    """A run of units that are never split between ranks: attention heads, or single rows."""

    units: int
    noun: str
    shareable: bool = False  # KV heads: with more ranks than units, several ranks get the same one

    def fits(self, size: int) -> bool:
        return self.units % size == 0 or (self.shareable and size % self.units == 0)


class ShardSpec(NamedTuple):
    """How a tensor is split. Its sections lie one after another along `dim`, and each rank gets a part of each."""

    dim: int
    sections: tuple[ShardGroup, ...]
    unit: int  # the weight's rows or columns in one unit
    block: int = 1  # for a scale: how many of those one of its entries covers

    def ranges(self, size: int, rank: int) -> list[tuple[int, int]]:
        return [(begin // self.block, end // self.block) for begin, end in self._weight_ranges(size, rank)]

    def shape(self, whole: tuple[int, ...], size: int) -> tuple[int, ...]:
        length = sum(end - begin for begin, end in self.ranges(size, 0))
        return (*whole[: self.dim], length, *whole[self.dim + 1 :])

    def obstacle(self, size: int) -> str | None:
        """Return what keeps this dimension from being split `size` ways, or None."""
        for section in self.sections:
            if not section.fits(size):
                return f"{section.units} {section.noun}"
        if any(edge % self.block for span in self._weight_ranges(size, 0) for edge in span):
            return f"quantisation blocks of {self.block}"
        return None

    def _weight_ranges(self, size: int, rank: int) -> list[tuple[int, int]]:
        ranges, start = [], 0
        for section in self.sections:
            first = start + rank * section.units // size
            ranges.append((first * self.unit, (first + -(-section.units // size)) * self.unit))
            start += section.units
        return ranges


def require_divisible(cuts: Mapping[str, ShardSpec], size: int, label: str) -> None:
    """Raise, naming the sizes that would work, unless every tensor can be split `size` ways."""
    distinct = {cut: name for name, cut in reversed(list(cuts.items()))}
    for cut, name in reversed(distinct.items()):
        if obstacle := cut.obstacle(size):
            sizes = [n for n in range(1, _LARGEST_SUGGESTION + 1) if not any(c.obstacle(n) for c in distinct)]
            raise bad_argument(
                f"{label} cannot be split {size} ways: {name} has {obstacle}. "
                f"Tensor-parallel sizes that work: {', '.join(map(str, sizes))}."
            )
