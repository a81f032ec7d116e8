"""Finding what the built-in plan would leave whole in a model that it splits, judged by names and shapes alone.

A stack is a numbered list of blocks, such as `model.layers` or `visual.blocks`. Each must be split throughout, or
not at all.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

ATTENTION, MLP = ("q_proj", "k_proj", "v_proj", "o_proj"), ("gate_proj", "up_proj", "down_proj")

_IN_STACK = re.compile(r"((?:[^.]*\.)*?)[0-9]+\.")
_PROJECTION = re.compile(rf"(?:^|\.)(?:{'|'.join(ATTENTION + MLP)})\.")
# Parts of a block that every rank may hold whole: routers, norms, tables, and what works on the residual.
_REPLICATED = re.compile(
    r"\.(gate|router|shared_expert_gate)\.|norm|rotary|embed|mask|adaLN|(?<=[0-9])\.(linear|input_proj)\."
    r"|\.(eh_proj|shared_head|altup|laurel|per_layer_input_gate|per_layer_projection)\."
)


class Stacks:
    def __init__(self, shapes: Mapping[str, Sequence[int]]) -> None:
        self.split: dict[str, str] = {}  # a split tensor of each stack
        self.with_split_attention: set[str] = set()
        self._whole: dict[str, str] = {}  # a matrix of each stack that is left whole
        self._loose: list[str] = []  # split tensors that lie in no stack
        for name, shape in shapes.items():
            if len(shape) < 2:
                continue
            stack, is_split = _IN_STACK.match(name), _PROJECTION.search(name)
            if stack is None:
                self._loose += [name] if is_split else []
            elif is_split:
                self.split.setdefault(stack[1], name)
                if "k_proj" in is_split[0]:
                    self.with_split_attention.add(stack[1])
            elif sum(length > 1 for length in shape) > 1 and not _REPLICATED.search(name, stack.end() - 1):
                self._whole.setdefault(stack[1], name)

    def half_split(self) -> tuple[str, str] | None:
        """Return a tensor that is split and one of the same stack or tower that is not, if there is such a pair."""
        for stack, whole in self._whole.items():
            if stack in self.split:
                return self.split[stack], whole
            tower = "".join(f"{part}." for part in stack.split(".")[:-2])
            if not any(other.startswith(tower) for other in self.split):
                for name in self._loose:
                    if name.startswith(tower):
                        return name, whole
        return None
