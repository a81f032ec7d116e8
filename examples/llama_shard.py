"""One tensor-parallel rank of a Llama, computed straight from the tensors that `raywei.load` gives."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch.nn import functional as F


class LlamaShard:
    """Has its own heads and its own slice of each MLP. Two all-reduces a layer join the ranks."""

    def __init__(self, weights: Mapping[str, torch.Tensor], config: dict) -> None:
        self.weights, self.config = weights, config
        self.head_size = config["hidden_size"] // config["num_attention_heads"]
        self.frequencies = config["rope_theta"] ** -(torch.arange(0, self.head_size, 2) / self.head_size)

    @torch.inference_mode()
    def generate(self, prompt: list[int], limit: int) -> list[int]:
        """Greedy decoding. Every rank calls it with the same prompt, and gets the same tokens."""
        cache: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        tokens, seen = list(prompt), 0
        for _ in range(limit):
            logits = self.forward(torch.tensor(tokens[seen:]), seen, cache)
            seen = len(tokens)
            tokens.append(int(logits.argmax()))
            if tokens[-1] == self.config["eos_token_id"]:
                break
        return tokens[len(prompt) :]

    def forward(self, tokens: torch.Tensor, seen: int, cache: dict) -> torch.Tensor:
        embedding = self.weights["model.embed_tokens.weight"]
        angles = torch.outer(torch.arange(seen, seen + len(tokens)), self.frequencies).repeat(1, 2)
        hidden = embedding[tokens]
        for number in range(self.config["num_hidden_layers"]):
            layer = f"model.layers.{number}"
            hidden = hidden + self.attend(
                f"{layer}.self_attn", self.norm(f"{layer}.input_layernorm", hidden), angles, cache
            )
            hidden = hidden + self.mlp(f"{layer}.mlp", self.norm(f"{layer}.post_attention_layernorm", hidden))
        return F.linear(self.norm("model.norm", hidden[-1]), self.weights.get("lm_head.weight", embedding))

    def attend(self, block: str, hidden: torch.Tensor, angles: torch.Tensor, cache: dict) -> torch.Tensor:
        q, k, v = (
            self.linear(f"{block}.{name}_proj", hidden).unflatten(1, (-1, self.head_size)).transpose(0, 1)
            for name in "qkv"
        )
        q, k = rotate(q, angles), rotate(k, angles)
        is_prompt = block not in cache
        if not is_prompt:
            k, v = (torch.cat(pair, dim=1) for pair in zip(cache[block], (k, v), strict=True))
        cache[block] = k, v
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=is_prompt, enable_gqa=True)
        return summed(self.linear(f"{block}.o_proj", heads.transpose(0, 1).flatten(1)))

    def mlp(self, block: str, hidden: torch.Tensor) -> torch.Tensor:
        gated = F.silu(self.linear(f"{block}.gate_proj", hidden)) * self.linear(f"{block}.up_proj", hidden)
        return summed(self.linear(f"{block}.down_proj", gated))

    def linear(self, module: str, hidden: torch.Tensor) -> torch.Tensor:
        return F.linear(hidden, self.weights[f"{module}.weight"])

    def norm(self, module: str, hidden: torch.Tensor) -> torch.Tensor:
        return F.rms_norm(hidden, hidden.shape[-1:], self.weights[f"{module}.weight"], self.config["rms_norm_eps"])


def rotate(heads: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    first, second = heads.chunk(2, dim=-1)
    return heads * angles.cos() + torch.cat((-second, first), dim=-1) * angles.sin()


def summed(partial: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(partial)
    return partial
