"""Which of a model's attributes a loader changed, so that a restore can change them too."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from raywei.snapshot.tree import SLOTS, refusal, walk
from raywei.snapshot.values import SCALARS

# A recurrent layer renews the first by itself. torchao sets the second, which only prints.
_IGNORED = SLOTS | {"_flat_weight_refs", "extra_repr"}


class AttributeDiff:
    def __init__(self, model: torch.nn.Module, ignored: Collection[str] = ()) -> None:
        self._ignored = _IGNORED.union(ignored)
        self._kept: list[object] = []  # so that no other object takes an id that is compared
        self._before = self._look(model)

    def changed(self, model: torch.nn.Module) -> dict[str, set[str]]:
        """Return the names of the changed attributes, by module."""
        changed = {}
        for module, after in self._look(model).items():
            before = self._before.get(module, {})
            if removed := before.keys() - after.keys():
                raise refusal(f"its loader removes the attribute {min(removed)} of {module or 'the model'}")
            changed[module] = {name for name in after if name not in before or before[name] != after[name]}
        return changed

    def _look(self, model: torch.nn.Module) -> dict[str, dict[str, Any]]:
        return {
            submodule.name: {
                n: self._freeze(value) for n, value in vars(submodule.module).items() if n not in self._ignored
            }
            for submodule in walk(model)
        }

    def _freeze(self, value: Any, depth: int = 8) -> Any:
        if type(value) in SCALARS:
            return repr(value)
        if depth and isinstance(value, dict):
            return {key: self._freeze(item, depth - 1) for key, item in value.items()}
        if depth and isinstance(value, list | tuple):
            return [self._freeze(item, depth - 1) for item in value]
        if isinstance(value, set):
            return frozenset(value)
        self._kept.append(value)
        return id(value)
