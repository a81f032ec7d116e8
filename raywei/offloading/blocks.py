"""Which modules of a model are its blocks, and which block will run next."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import torch
from torch import nn

# Where transformers and diffusers name the classes of a model's layers.
_DECLARED = ("_no_split_modules", "_repeated_blocks")


def blocks_of(root: nn.Module, prefix: str, classes: Collection[str] | None) -> dict[str, nn.Module]:
    """Find the outermost modules of `classes`. By default: the classes that the library declares, else list items."""
    declared = {name for module in root.modules() for field in _DECLARED for name in getattr(module, field, None) or ()}
    wanted = declared if classes is None else set(classes)

    def search(name: str, parent: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        is_list = classes is None and isinstance(parent, nn.ModuleList | nn.Sequential)
        for slot, module in parent.named_children():
            path = f"{name}.{slot}" if name else slot
            holds_some = any(type(inner).__name__ in wanted for inner in module.modules())
            is_callable = type(module).forward is not nn.Module.forward
            if type(module).__name__ in wanted or (is_list and is_callable and not holds_some):
                yield path, module
            else:
                yield from search(path, module)

    found = {id(module): (name, module) for name, module in reversed([*search(prefix, root)])}
    return {name: module for name, module in reversed(found.values()) if _has_weights(module)}


class BlockOrder:
    """Predicts the next block: the one that followed last time, or at first the next that was defined."""

    def __init__(self, count: int) -> None:
        self._next: list[int | None] = [*range(1, count), None]
        self._last: int | None = None

    def after(self, block: int) -> int | None:
        """Record that `block` is running, and return the block that is expected next."""
        if self._last is not None:
            self._next[self._last] = block
        self._last = block
        return self._next[block]

    def end_pass(self) -> None:
        if self._last is not None:
            self._next[self._last], self._last = None, None


def _has_weights(module: torch.nn.Module) -> bool:
    return next(module.parameters(), None) is not None
