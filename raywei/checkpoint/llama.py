"""The built-in plan, for models with Llama's names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from raywei.checkpoint.llama_blocks import ATTENTION, MLP, Stacks
from raywei.checkpoint.sharding import ShardGroup, ShardSpec, require_divisible
from raywei.checkpoint.tp_plan import MAX_HEADS, Plan, Rule
from raywei.contracts.failures import HostWeightError, bad_argument
from raywei.store.header import StoredTensor

_GROUPS = (ATTENTION, MLP)


class LlamaPlan(Plan):
    def __init__(self, label: str, config: dict[str, Any] | None) -> None:
        self._label = label
        if config is None:
            raise self._no_fit("there is no config.json to give its attention heads")
        self._whole_config = config
        self._config = config["text_config"] if isinstance(config.get("text_config"), dict) else config
        heads = self._number("num_attention_heads")
        if heads is None:
            raise self._no_fit("its config.json has no num_attention_heads")
        self._heads, self._kv_heads = heads, self._number("num_key_value_heads") or heads
        if max(heads, self._kv_heads) > MAX_HEADS:
            raise self._no_fit(f"the heads in its config.json are past the limit of {MAX_HEADS:,}")
        keys = Rule(dim=0, kv_heads=self._kv_heads)
        super().__init__(
            {"q_proj": Rule(dim=0, heads=heads), "k_proj": keys, "v_proj": keys, "o_proj": Rule(dim=1, heads=heads)}
            | {"gate_proj": Rule(dim=0), "up_proj": Rule(dim=0), "down_proj": Rule(dim=1)}
        )

    def expected_cuts(self) -> dict[str, ShardSpec]:
        sections = {
            "q_proj": ShardGroup(self._heads, "attention heads"),
            "k_proj": ShardGroup(self._kv_heads, "KV heads", shareable=True),
        }
        rows = self._config.get("moe_intermediate_size") or self._config.get("intermediate_size")
        if type(rows) is int and rows > 0:
            sections["up_proj"] = ShardGroup(rows, "rows")
        return {name: ShardSpec(0, (section,), 1) for name, section in sections.items()}

    def cuts(self, tensors: Sequence[StoredTensor]) -> dict[str, ShardSpec]:
        self._require_whole_groups(tensors)
        cuts = super().cuts(tensors)
        head_size = self._number("head_dim") or (self._number("hidden_size") or 0) // self._heads
        for name, cut in cuts.items():
            if (
                head_size
                and name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))
                and cut.unit != head_size
            ):
                raise self._no_fit(f"the heads of {name} have {cut.unit} rows, and config.json says {head_size}")
        return cuts | self._check_stacks({tensor.name: tensor.shape for tensor in tensors})

    def require_fit(self, shapes: Mapping[str, Sequence[int]], size: int) -> None:
        """Check a stored artifact too: keys omit tensor names, and the first release stored half-split models."""
        require_divisible(self._check_stacks(shapes), size, self._label)

    def _check_stacks(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, ShardSpec]:
        """Refuse a model that would be half split. Returns what else must divide among the ranks."""
        stacks = Stacks(shapes)
        if half := stacks.half_split():
            raise self._no_fit(f"it would split {half[0]} and leave {half[1]} whole")
        if len(stacks.with_split_attention) < 2:
            return {}
        # Another tower is cut at the edges of the language model's heads, which must be edges of its own too.
        own = (self._heads, self._kv_heads)
        sections = {name: ShardGroup(n, "heads") for name, n in _head_counts(self._whole_config) if n not in own}
        if sections:
            sections["its language model"] = ShardGroup(self._kv_heads, "KV heads, which another tower cannot share")
        return {name: ShardSpec(0, (section,), 1) for name, section in sections.items()}

    def _require_whole_groups(self, tensors: Sequence[StoredTensor]) -> None:
        """Refuse a model with fused or unknown projections, which would come out half split."""
        for tensor in tensors:
            *_, module, leaf = ["", *tensor.name.split(".")]
            stacked = leaf == "weight" and len(tensor.shape) > 2 and any(module in group for group in _GROUPS)
            if stacked or leaf.startswith(("gate_up_proj", *_GROUPS[0], *_GROUPS[1])):
                raise self._no_fit(f"{tensor.name} is not the weight of one linear layer")
        for group in _GROUPS:
            blocks = defaultdict(set)
            for tensor in tensors:
                parts = tensor.name.split(".")
                if len(parts) > 1 and parts[-2] in group:
                    blocks[".".join([*parts[:-2], ""])].add(parts[-2])
            if not blocks:
                raise self._no_fit(f"it has no {', '.join(group)}")
            for block, found in blocks.items():
                if missing := [name for name in group if name not in found]:
                    raise self._no_fit(f"it has {block}{min(found)} but no {block}{missing[0]}")

    def _number(self, name: str) -> int | None:
        value = self._config.get(name)
        if value is not None and (type(value) is not int or value < 1):
            raise self._no_fit(f"{name} in its config.json is {value!r:.40}, not a whole number")
        return value

    def _no_fit(self, cause: str) -> HostWeightError:
        return bad_argument(
            f"No built-in tensor-parallel plan fits {self._label}: {cause}. "
            "Pass a tp_plan; without one, only size 1 works."
        )


def _head_counts(config: dict[str, Any]) -> Iterator[tuple[str, int]]:
    sections = [("config.json", config)]
    for where, section in sections:
        for name, value in section.items():
            if isinstance(value, dict):
                sections.append((f"{name} in config.json", value))
            elif name.endswith("heads") and type(value) is int and value > 0:
                yield f"{where} ({name})", value
