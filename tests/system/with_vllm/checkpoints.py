"""Tiny random checkpoints. Each function returns the engine's arguments for it."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file


def save_llama(folder, seed, fp8=False, **config):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(**shape | {"vocab_size": 5000, "initializer_range": 0.2} | config)).save_pretrained(
        folder
    )
    if fp8:
        weights = load_file(folder / "model.safetensors")
        for name in [name for name in weights if name.endswith("proj.weight")]:
            scale = weights[name].abs().amax(1, keepdim=True) / 448
            weights[name], weights[f"{name}_scale"] = (weights[name] / scale).to(torch.float8_e4m3fn), scale
        save_file(weights, folder / "model.safetensors")
        scheme = {"num_bits": 8, "type": "float", "symmetric": True}
        group = {"targets": ["Linear"], "weights": scheme | {"strategy": "channel", "dynamic": False}}
        group["input_activations"] = scheme | {"strategy": "token", "dynamic": True}
        quantization = {"quant_method": "compressed-tensors", "format": "float-quantized", "ignore": ["lm_head"]}
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] = quantization | {"config_groups": {"group_0": group}}
        (folder / "config.json").write_text(json.dumps(config))
    return {"model": folder, "skip_tokenizer_init": True}


def save_qwen3(folder, seed):
    """vLLM builds it faster than a Llama, for which it uses transformers."""
    from transformers import Qwen3Config, Qwen3ForCausalLM

    torch.manual_seed(seed)
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 64}
    attention = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64, "attention_bias": True}
    Qwen3ForCausalLM(Qwen3Config(**shape, **attention)).save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    weights = {name: torch.randn_like(weight) for name, weight in weights.items() if not name.endswith("o_proj.bias")}
    save_file(weights, folder / "model.safetensors")
    return {"model": folder, "skip_tokenizer_init": True}


def save_mtp(folder, seed):
    """A MiMo, which is a Qwen2 whose checkpoint also holds one layer for multi-token prediction."""
    from transformers import Qwen2Config, Qwen2ForCausalLM

    torch.manual_seed(seed)
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = Qwen2Config(**shape, num_hidden_layers=2, vocab_size=5000, num_nextn_predict_layers=1)
    weights = Qwen2ForCausalLM(config).state_dict()
    layer = {name.removeprefix("model.layers.0."): w for name, w in weights.items() if ".layers.0." in name}
    layer |= {f"{name}_layernorm.weight": torch.empty(128) for name in ("token", "hidden", "final")}
    layer["input_proj.weight"] = torch.empty(128, 256)
    weights |= {f"model.mtp_layers.0.{name}": weight for name, weight in layer.items()}
    config.architectures = ["MiMoForCausalLM"]
    _save_random(folder, config, weights)
    speculation = {"method": "mtp", "num_speculative_tokens": 1}
    return {"model": folder, "skip_tokenizer_init": True, "speculative_config": speculation}


def save_eagle(folder, seed, embedding=False):
    """An EAGLE head for `save_qwen3`. Most have no embedding, and use their target's. Returns a speculative config."""
    from transformers import LlamaConfig, LlamaModel

    torch.manual_seed(seed)
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = LlamaConfig(**shape, num_hidden_layers=1, vocab_size=64, architectures=["LlamaForCausalLM"])
    weights = LlamaModel(config).state_dict() | {"fc.weight": torch.empty(128, 256)}
    for name in ("norm", "layers.0.input_layernorm", *(() if embedding else ("embed_tokens",))):
        del weights[f"{name}.weight"]
    _save_random(folder, config, weights)
    return {"method": "eagle", "model": str(folder), "num_speculative_tokens": 1}


def save_dflash(folder, seed):
    """A DFlash draft for `save_qwen3`. Returns a speculative config."""
    from transformers import Qwen3Config, Qwen3Model

    torch.manual_seed(seed)
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 64}
    attention = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
    config = Qwen3Config(**shape, **attention, architectures=["DFlashDraftModel"])
    config.dflash_config = {"mask_token_id": 3, "target_layer_ids": [0], "causal": True}
    weights = Qwen3Model(config).state_dict() | {"fc.weight": torch.empty(128, 128)}
    weights["hidden_norm.weight"] = weights.pop("embed_tokens.weight")[0]
    _save_random(folder, config, weights)
    return {"method": "dflash", "model": str(folder), "num_speculative_tokens": 1}


def _save_random(folder, config, like):
    config.save_pretrained(folder)
    save_file({name: torch.randn_like(weight) / 5 for name, weight in like.items()}, folder / "model.safetensors")


def save_moe(folder, **config):
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    torch.manual_seed(0)
    shape = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    config = shape | experts | {"head_dim": 64, "vocab_size": 5000, "initializer_range": 0.2} | config
    Qwen3MoeForCausalLM(Qwen3MoeConfig(**config)).save_pretrained(folder)
    return {"model": folder, "skip_tokenizer_init": True}


def save_lfm2(folder):
    """vLLM makes the head of this backbone a module of the model, whereas it keeps most others in a plain dict."""
    from transformers import Lfm2Config, Lfm2Model

    torch.manual_seed(0)
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
    shape |= {"block_dim": 128, "conv_dim": 128}
    Lfm2Model(Lfm2Config(**shape, num_hidden_layers=1, vocab_size=64)).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text()) | {"architectures": ["Lfm2BidirectionalModel"]}
    (folder / "config.json").write_text(json.dumps(config))
    return {"model": folder, "skip_tokenizer_init": True}


def save_embedder(folder, backbone, seed):
    """A sentence-transformers model: a copy of `backbone`, and a head of its own."""
    shutil.copytree(backbone, folder)
    width = json.loads((folder / "config.json").read_text())["hidden_size"]
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense"}
    files = {
        "modules.json": [{"path": path, "type": f"sentence_transformers.models.{k}"} for k, path in paths.items()],
        "1_Pooling/config.json": {"word_embedding_dimension": width, "pooling_mode_mean_tokens": True},
        "2_Dense/config.json": {"in_features": width, "out_features": 16, "bias": False},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    head = torch.randn(16, width, generator=torch.Generator().manual_seed(seed))
    save_file({"linear.weight": head}, folder / "2_Dense/model.safetensors")
    return {"model": folder, "skip_tokenizer_init": True, "runner": "pooling", "convert": "embed"}


def save_tokenizer(folder, letters):
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel
    from transformers import PreTrainedTokenizerFast

    model = WordLevel({letter: number for number, letter in enumerate(letters)}, unk_token=letters[0])
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(model)).save_pretrained(folder)
