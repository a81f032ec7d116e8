"""Which of a folder's files are the checkpoint, judged by their names alone."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from raywei.contracts.failures import bad_source

# In order of preference. Any other name counts only where none of these is found, and only as safetensors.
_USUAL = (
    ("safetensors", ("model", "diffusion_pytorch_model")),
    ("bin", ("pytorch_model", "diffusion_pytorch_model")),
)
_SHARD = re.compile(r"-(\d+)-of-(\d+)")
_INDEX = re.compile(r"(?P<head>.+)\.(?P<format>safetensors|bin)(?P<early>\..+)?\.index(?P<late>\..+)?\.json")
_WEIGHTS = re.compile(r"(?P<head>.+)\.(?P<format>safetensors|bin)")


class Selection(NamedTuple):
    """Either an index, which decides the rest, or the weight files themselves."""

    index_file: str | None
    files: list[str]
    unsharded: str | None = None  # a file beside the index, which counts if the index is stale


def is_index(name: str) -> bool:
    return _INDEX.fullmatch(name) is not None


def is_shard_of(name: str, unsharded: str) -> bool:
    return name != unsharded and _SHARD.sub("", name) == unsharded


def has_whole_set(names: Iterable[str]) -> bool:
    """Whether these weight files include one that is no shard, or all the shards of one set."""
    sets = Counter((_SHARD.sub("", name), int(shard[2]) if (shard := _SHARD.search(name)) else 1) for name in names)
    return any(count >= total for (_, total), count in sets.items())


def select(label: str, names: Sequence[str], subfolders: Sequence[str], variant: str | None) -> Selection:
    sets = _checkpoint_sets(names)
    suffix = f".{variant}" if variant else ""
    for file_format, stems in _USUAL:
        if found := [members for stem in stems if (members := sets.get((file_format, stem + suffix)))]:
            return _only(label, found)

    usual = {stem for _, stems in _USUAL for stem in stems}
    variants = sorted({stem.partition(".")[2] or "(none)" for _, stem in sets if stem.partition(".")[0] in usual})
    if variants:
        wanted = f"the variant {variant!r}" if variant else "weights without a variant"
        raise bad_source(f"{label} lacks {wanted}. Its variants are: {', '.join(variants)}.")
    if found := [members for (kind, stem), members in sets.items() if kind == "safetensors" and stem.endswith(suffix)]:
        return _only(label, found)
    shown = sorted(name for name in subfolders if not name.startswith("."))
    hint = f" If it is in a subfolder, name one of: {', '.join(shown[:12])}." if shown else ""
    of_variant = f" of the variant {variant!r}" if variant else ""
    raise bad_source(f"{label} holds no safetensors file or pytorch_model.bin{of_variant}.{hint}")


def _checkpoint_sets(names: Sequence[str]) -> dict[tuple[str, str], list[str]]:
    """Files grouped by format and by stem with variant, wherever the name puts that variant."""
    sets = defaultdict(list)
    for name in sorted(names):
        if name.startswith("."):  # such as the ._ files that macOS leaves
            continue
        if index := _INDEX.fullmatch(name):
            sets[index["format"], index["head"] + (index["early"] or "") + (index["late"] or "")].append(name)
        elif weights := _WEIGHTS.fullmatch(name):
            sets[weights["format"], _SHARD.sub("", weights["head"])].append(name)
    return sets


def _only(label: str, found: list[list[str]]) -> Selection:
    members = found[0]
    indexes = [name for name in members if is_index(name)]
    if len(found) > 1:
        raise _ambiguous(label, [next(filter(is_index, members), members[0]) for members in found])
    unsharded = next((name for name in members if not is_index(name) and not _SHARD.search(name)), None)
    if indexes:
        # Re-saving a diffusers model leaves the older spelling of a variant's index beside the one that it reads.
        return Selection(min(indexes, key=lambda name: name.endswith(".index.json")), [], unsharded)
    spellings = {_SHARD.sub(r"-*-of-\2", name): name for name in members}
    if len(spellings) > 1:
        raise _ambiguous(label, list(spellings.values()))
    if shard := _SHARD.search(members[0]):
        numbers = {int(match[1]) for name in members if (match := _SHARD.search(name))}
        first, total = min(*numbers, 1), int(shard[2])  # some count from 0, and some of those up to the total
        absent = next(number for number in itertools.count(first) if number not in numbers)
        if absent < first + total:
            name = _SHARD.sub(f"-{absent:0{len(shard[1])}}-of-{shard[2]}", members[0])
            raise bad_source(f"{label}/{name} is missing: it is shard {absent} of {total}.")
    return Selection(None, members)


def _ambiguous(label: str, names: list[str]) -> Exception:
    return bad_source(f"{label} is ambiguous: it holds {', '.join(names[:8])}. Give the path of the one to load.")
