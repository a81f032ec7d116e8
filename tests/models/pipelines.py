"""Tiny Wan and Flux pipelines, with no text encoder."""

import diffusers

from tests.models import zoo

NO_TEXT = {
    "wan": dict.fromkeys(["tokenizer", "text_encoder"]),
    "flux": dict.fromkeys(["tokenizer", "text_encoder", "tokenizer_2", "text_encoder_2"]),
}
CLASSES = {"wan": diffusers.WanPipeline, "flux": diffusers.FluxPipeline}


def build(name):
    parts = {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler(), "transformer": zoo.build(name), **NO_TEXT[name]}
    if name == "flux":
        return diffusers.FluxPipeline(vae=zoo.build("vae"), **parts)
    vae = diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    return diffusers.WanPipeline(vae=vae, transformer_2=zoo.build("wan", 1), boundary_ratio=0.5, **parts)


def weights(model):
    """Digests by name. A fused model that still has its LoRA layers gives the same as one that has none."""
    tensors = {name.replace(".base_layer", ""): tensor for name, tensor in model.state_dict().items()}
    return {name: zoo.digest(tensor) for name, tensor in tensors.items() if ".lora_" not in name}
