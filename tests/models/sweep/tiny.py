"""Building a tiny random instance of any class, by shrinking its default config by rules on the fields' names."""

import contextlib
import dataclasses
import inspect
import re
import types
import typing

import diffusers
import torch
import transformers as hf

MOST_NUMBERS = 12_000_000
VOCABULARY = 256

# The first pattern that a field's name matches gives the most that it may be.
DEPTH = r"layers|blocks|depth|^n_layer$"
LIMITS = [
    (r"vocab|codebook_size|num_embeddings|n_words|num_vq_embeddings|num_vector_embeds|num_embed$", VOCABULARY),
    (r"per_tok|top_?k|n_group$|groups$", 2),
    (r"experts", 4),
    (r"head_dim|head_size|d_kv|d_head|dim_head|kv_channels", 16),
    (r"heads?$|heads_", 2),
    (r"max_.*(position|len|length|size)|n_positions|n_ctx", 256),
    (r"kernel|patch|stride|window|rate|image_size|chunk|sample_size|_ids?$|index$", None),
    (r"(hidden|intermediate|ffn?|embed|embedding|mlp|proj|projection|model|inner|output|input)\w*_sizes?$", 32),
    (r"dims?$|dim_|^d_|channels?$|_ch$|width|n_embd|n_inner|_rank$|filters|features$|^dff$", 32),
]


@dataclasses.dataclass(frozen=True)
class Rules:
    depth: bool  # whether to cut the number of layers, which some configs tie to other fields
    heads: bool  # whether to cut the number of heads
    width: int = 32
    anew: bool = False  # whether a config derives its other fields again, and sizes that default to None are guessed


ATTEMPTS = [
    Rules(depth=True, heads=True),
    Rules(depth=True, heads=True, anew=True),
    Rules(depth=False, heads=True),
    Rules(depth=True, heads=True, width=8),
    Rules(depth=True, heads=True, width=64),
    Rules(depth=True, heads=False, width=96),
    Rules(depth=False, heads=False, width=96),
]


def shrink(name, value, rules):
    if type(value) in (list, tuple) and value and all(type(item) is int for item in value):
        return (
            value if re.search("layer|ind|axes|rope|mult", name) else type(value)(shrink(name, v, rules) for v in value)
        )
    if type(value) is not int:
        return value
    if re.search(r"token(_id|_index)$|_idx$|token_ids$", name):
        return value % VOCABULARY
    if re.search(DEPTH, name) and not re.search("size|dim", name):
        return min(value, 2) if rules.depth else value
    pattern, limit = next((rule for rule in LIMITS if re.search(rule[0], name)), ("", None))
    if limit is None or (pattern.startswith("heads") and not rules.heads):
        return value
    return min(value, rules.width if limit == 32 else limit)


def shrunk_config(config, rules):
    changes, layers = {}, getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        if isinstance(value, hf.PreTrainedConfig):
            changes[name] = shrunk_config(value, rules)
        elif rules.depth and not rules.anew and type(value) is list and len(value) == layers:  # one for each layer
            changes[name] = shrink(name, value[:2], rules)
        elif type(value) in (int, list, tuple) and (small := shrink(name, value, rules)) != value:
            changes[name] = small
    if rules.anew:
        return type(config)(**changes)
    vars(config).update(changes)
    return config


def builder(cls, rules):
    if issubclass(cls, hf.PreTrainedModel):
        config = shrunk_config(cls.config_class(), rules)
        config.validate()
        return lambda: cls(config)
    arguments = {}
    for name, argument in inspect.signature(cls).parameters.items():
        if argument.default is not argument.empty:
            arguments[name] = shrink(name, argument.default, rules)
        elif argument.kind is argument.POSITIONAL_OR_KEYWORD:  # a guess
            arguments[name] = shrink(name, (32, 32) if "tuple" in str(argument.annotation).lower() else 32, rules)
        guessed = "sample_size|channels$|_dim$|patch_size" if rules.anew else "sample_size"
        if arguments.get(name) is None and re.search(guessed, name):
            arguments[name] = 2 if name == "patch_size" else 32
    return lambda: cls(**arguments)


def attempt(cls, rules):
    build = builder(cls, rules)
    with torch.device("meta"):
        empty = build()
    if (numbers := sum(tensor.numel() for tensor in (*empty.parameters(), *empty.buffers()))) > MOST_NUMBERS:
        raise ValueError(f"it still has {numbers:,} numbers")
    built = build().eval()
    for tensor in built.state_dict().values():  # so that a weight that is left out shows
        if tensor.is_floating_point():
            tensor.copy_(tensor.nan_to_num(0, 0, 0).clamp(-9, 9) + 0.05 * torch.rand_like(tensor))
    return built


def model(cls):
    """Raises what the last attempt did, if none works."""
    for rules in ATTEMPTS[:-1]:
        with contextlib.suppress(Exception):
            return attempt(cls, rules)
    return attempt(cls, ATTEMPTS[-1])


def _classes_in(hint):
    if isinstance(hint, types.UnionType) or typing.get_origin(hint) is typing.Union:
        return [kind for option in typing.get_args(hint) for kind in _classes_in(option)]
    return [hint] if isinstance(hint, type) else []


def component(name, hint):
    """None for what is neither a model, a scheduler nor a tokenizer. A load is then passed None for it."""
    kinds = [] if name == "safety_checker" else _classes_in(hint)  # which would need an image processor
    if "scheduler" in name:
        kind = next((kind for kind in kinds if issubclass(kind, diffusers.SchedulerMixin)), diffusers.SchedulerMixin)
        return diffusers.DDIMScheduler() if kind is diffusers.SchedulerMixin else kind()
    for kind in kinds:
        if issubclass(kind, hf.PreTrainedModel | diffusers.ModelMixin):
            return model(hf.T5EncoderModel if kind is hf.PreTrainedModel else kind)
    if "tokenizer" in name:
        return hf.CLIPTokenizer(vocab={"<|startoftext|>": 0, "<|endoftext|>": 1}, merges=[], model_max_length=8)
    return None


def pipeline(cls):
    hints, parts = typing.get_type_hints(cls.__init__), {}
    for name in cls._get_signature_keys(cls)[0]:
        try:
            parts[name] = component(name, hints.get(name))
        except Exception:  # the pipeline may do without this one
            parts[name] = None
    if not any(isinstance(part, torch.nn.Module) for part in parts.values()):
        raise ValueError("none of its models can be built")
    return cls(**parts)
