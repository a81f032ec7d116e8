"""Tiny models of many kinds, with random weights."""

import copy
import hashlib
from typing import Any, NamedTuple

import diffusers
import torch
import transformers as hf
from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig

from testkit.tensors import plain_parts

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**SMALL, "vocab_size": 96, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
IDS = torch.arange(3, 11)[None]
QUANTIZATIONS = {"int8": Int8WeightOnlyConfig, "fp8": Float8WeightOnlyConfig}


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


class Animal(NamedTuple):
    cls: Any  # that loads it
    build: Any
    inputs: dict


def _hf(cls, config, **inputs):
    return Animal(cls, lambda: cls.from_config(copy.deepcopy(config)), inputs or {"input_ids": IDS})


def _diffusers(cls, config, **inputs):
    return Animal(cls, lambda: cls(**config), inputs)


BLOCKS = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
ZOO = {
    "llama": _hf(hf.AutoModelForCausalLM, hf.LlamaConfig(**TEXT, num_key_value_heads=2, tie_word_embeddings=True)),
    "gpt2": _hf(hf.AutoModelForCausalLM, hf.GPT2Config(n_embd=32, n_layer=2, n_head=4, vocab_size=96)),
    "gemma3": _hf(hf.AutoModelForCausalLM, hf.Gemma3TextConfig(**TEXT, num_key_value_heads=2, head_dim=8)),
    "mixtral": _hf(hf.AutoModelForCausalLM, hf.MixtralConfig(**TEXT, num_key_value_heads=2, num_local_experts=4)),
    "mamba": _hf(hf.AutoModelForCausalLM, hf.MambaConfig(vocab_size=96, hidden_size=32, num_hidden_layers=2)),
    "bert": _hf(hf.AutoModelForMaskedLM, hf.BertConfig(**TEXT)),
    "t5": _hf(
        hf.AutoModelForSeq2SeqLM,
        hf.T5Config(vocab_size=96, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4),
        input_ids=IDS,
        decoder_input_ids=IDS,
    ),
    "resnet": _hf(
        hf.AutoModelForImageClassification,
        hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]),
        pixel_values=noise(1, 3, 32, 32),
    ),
    "swin": _hf(
        hf.AutoModel,
        hf.SwinConfig(image_size=32, patch_size=2, embed_dim=16, depths=[1, 2], num_heads=[2, 2], window_size=4),
        pixel_values=noise(1, 3, 32, 32),
    ),
    "clip": _hf(
        hf.AutoModel,
        hf.CLIPConfig(text_config=TEXT, vision_config={**SMALL, "image_size": 16, "patch_size": 8}, projection_dim=8),
        input_ids=IDS,
        pixel_values=noise(1, 3, 16, 16),
    ),
    "whisper": _hf(
        hf.AutoModelForSpeechSeq2Seq,
        hf.WhisperConfig(
            vocab_size=96,
            pad_token_id=0,
            d_model=24,
            num_mel_bins=8,
            max_source_positions=16,
            **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in (("layers", 1), ("ffn_dim", 32))},
        ),
        input_features=noise(1, 8, 32),
        decoder_input_ids=IDS,
    ),
    "wav2vec2": _hf(  # with weight norm
        hf.AutoModelForCTC,
        hf.Wav2Vec2Config(**TEXT, conv_dim=(8, 8), conv_stride=(4, 4), conv_kernel=(8, 8), num_conv_pos_embeddings=8),
        input_values=noise(1, 256),
    ),
    "encodec": _hf(  # with an LSTM
        hf.AutoModel,
        hf.EncodecConfig(hidden_size=8, num_filters=4, upsampling_ratios=[4, 4], codebook_size=16),
        input_values=noise(1, 1, 256),
    ),
    "unet": _diffusers(
        diffusers.UNet2DConditionModel,
        BLOCKS
        | {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"), "cross_attention_dim": 32, "sample_size": 8}
        | {"up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"), "attention_head_dim": 2},
        sample=noise(1, 4, 8, 8),
        timestep=3,
        encoder_hidden_states=noise(1, 5, 32),
    ),
    "vae": _diffusers(
        diffusers.AutoencoderKL,
        BLOCKS | {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2},
        sample=noise(1, 3, 16, 16),
    ),
    "dit": _diffusers(
        diffusers.DiTTransformer2DModel,
        {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "sample_size": 8},
        hidden_states=noise(1, 4, 8, 8),
        timestep=torch.tensor([3]),
        class_labels=torch.tensor([1]),
    ),
    "flux": _diffusers(
        diffusers.FluxTransformer2DModel,
        {"in_channels": 4, "num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16}
        | {"num_attention_heads": 2, "joint_attention_dim": 32, "pooled_projection_dim": 32}
        | {"axes_dims_rope": (4, 4, 8)},
        hidden_states=noise(1, 16, 4),
        encoder_hidden_states=noise(1, 8, 32),
        pooled_projections=noise(1, 32),
        timestep=torch.tensor([0.5]),
        img_ids=noise(16, 3),
        txt_ids=noise(8, 3),
    ),
    "wan": _diffusers(
        diffusers.WanTransformer3DModel,
        {"num_attention_heads": 2, "attention_head_dim": 12, "in_channels": 4, "out_channels": 4, "text_dim": 16}
        | {"freq_dim": 16, "ffn_dim": 32, "num_layers": 2, "rope_max_seq_len": 32},
        hidden_states=noise(1, 4, 2, 8, 8),
        timestep=torch.tensor([3]),
        encoder_hidden_states=noise(1, 6, 16),
    ),
}


def build(name, seed=0):
    """Every weight differs from what a constructor gives it, so that one left out would show."""
    torch.manual_seed(seed)
    model = ZOO[name].build().eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.05 * torch.rand_like(tensor)
    return model


def quantized(name, kind):
    library = diffusers if issubclass(ZOO[name].cls, diffusers.ModelMixin) else hf
    return {"quantization_config": library.TorchAoConfig(QUANTIZATIONS[kind]()), "dtype": torch.bfloat16}


def output(name, model):
    dtype = next(model.parameters()).dtype
    dtype = torch.bfloat16 if any(p.dtype is torch.bfloat16 for p in model.parameters()) else dtype
    inputs = {
        key: value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value
        for key, value in ZOO[name].inputs.items()
    }
    with torch.no_grad():
        result = model(**inputs, return_dict=False)[0]
    assert result.float().isfinite().all()
    return result


def digest(tensor):
    return hashlib.sha256(tensor.detach().contiguous().flatten().view(torch.uint8).numpy()).hexdigest()[:16]


def portrait(model):
    """All that a restore must keep, in a form that can be compared across processes."""
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    first = {id(tensor): name for name, tensor in reversed(tensors)}
    return {
        "saved": list(model.state_dict()),
        "training": [module.training for module in model.modules()],
        **{
            name: [
                *(type(tensor).__name__, str(tensor.dtype), list(tensor.shape), list(tensor.stride())),
                *(
                    tensor.requires_grad,
                    first[id(tensor)],
                    str(getattr(tensor, "placements", "")),
                    [digest(part) for part in plain_parts(tensor)],
                ),
            ]
            for name, tensor in tensors
        },
    }


def places(model):
    """The file and the offset that each weight is mapped from. A private one has "" or "[heap]" for its file."""
    with open("/proc/self/maps") as maps:
        rows = [line.split(maxsplit=5) for line in maps]
    spans = [(*(int(n, 16) for n in (*row[0].split("-"), row[2])), "".join(row[5:]).strip()) for row in rows]
    addresses = [part.data_ptr() for tensor in model.parameters() for part in plain_parts(tensor) if part.numel()]
    return [next((path, at - a + offset) for a, b, offset, path in spans if a <= at < b) for at in addresses]


def backing(model):
    return {path for path, _ in places(model)}
