"""`lora=` in diffusers' formats gives what diffusers' own load and fuse does, or an error."""

import diffusers
import pytest
import torch
from safetensors.torch import save_file

import raywei
from testkit.helpers import published
from tests.models import adapters, zoo
from tests.models.pipelines import CLASSES, NO_TEXT, weights
from tests.models.test_pipelines import SD, build
from tests.models.test_pretrained import LM, edit

FLUX_Q = "transformer.transformer_blocks.0.attn.to_q"
FLUX_NORM = "transformer.transformer_blocks.0.attn.norm_q.weight"
MODES = ("required", "required", "disabled")


def pair(name, inputs=32, outputs=32):
    return {f"{name}.lora_A.weight": zoo.noise(2, inputs), f"{name}.lora_B.weight": zoo.noise(outputs, 2)}


def saved_as(folder, tensors):
    save_file(tensors, path := folder / "lora.safetensors")
    return path


def models_of(pipeline):
    return {name: weights(part) for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}


def fused(name, folder, lora, components=("transformer",), **options):
    pipeline = CLASSES[name].from_pretrained(folder, **NO_TEXT[name])
    plain = models_of(pipeline)
    pipeline.load_lora_weights(lora, **options)
    pipeline.fuse_lora(components=list(components), lora_scale=0.5)
    assert [name for name, found in models_of(pipeline).items() if found != plain[name]] == list(components)
    return models_of(pipeline)


def load(name, folder, lora, **options):
    return raywei.from_pretrained(CLASSES[name], folder, lora=lora, lora_scale=0.5, **NO_TEXT[name], **options)


def test_an_adapters_full_weights_are_kept(saved_pipeline, tmp_path):
    lora = saved_as(tmp_path, pair(FLUX_Q) | {FLUX_NORM: torch.full([16], 3.0)})
    expected = fused("flux", saved_pipeline("flux"), lora)
    for mode in MODES:
        pipeline = load("flux", saved_pipeline("flux"), lora, mode=mode)
        assert models_of(pipeline) == expected
        pipeline.unload_lora_weights()  # which has nothing left to undo
        assert pipeline.transformer.transformer_blocks[0].attn.norm_q.weight.tolist() == [3.0] * 16


def test_an_adapter_that_widens_a_layer_is_fused_but_not_cached(saved_pipeline, tmp_path):
    lora = saved_as(tmp_path, pair("transformer.x_embedder", inputs=8))
    expected = fused("flux", saved_pipeline("flux"), lora)
    for _ in range(2):
        pipeline = load("flux", saved_pipeline("flux"), lora)
        assert (models_of(pipeline), pipeline.transformer.config.in_channels) == (expected, 8)
        assert raywei.report(pipeline.transformer).outcome == "canonical_fallback"


def test_an_adapter_can_go_into_either_of_wans_transformers(saved_pipeline, tmp_path):
    folder, lora = saved_pipeline("wan"), saved_as(tmp_path, pair("diffusion_model.blocks.0.self_attn.q", 24, 24))
    for name, options in (("transformer_2", {"load_into_transformer_2": True}), ("transformer", {})):
        expected = fused("wan", folder, lora, [name], **options)
        for mode in MODES:
            assert models_of(load("wan", folder, lora, mode=mode, **options)) == expected


@pytest.mark.parametrize("mode", ["preferred", "disabled"])
@pytest.mark.parametrize("whole", [True, False], ids=["pipeline", "model"])
@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (pair("transformer.transformer_blocks.7.attn.to_q"), "only one has transformer_blocks.7"),
        ({FLUX_NORM.replace("0", "7"): torch.ones(16)}, "only one has transformer_blocks.7"),
        ({f"{FLUX_Q[:-1]}v.lora_B.weight": zoo.noise(32, 2)}, "only one has transformer_blocks.0.attn.to_v.lora_A"),
        (pair(FLUX_Q.replace("transformer.", "transformer_2.")), "transformer_2"),
        (pair("transformer_blocks.0.attn.to_v"), "transformer_blocks"),
    ],
    ids=["absent layer", "absent norm", "half a pair", "another transformer", "no prefix"],
)
def test_an_adapter_that_fits_in_part_is_an_error(saved_pipeline, tmp_path, root, more, cause, whole, mode):
    folder, lora = saved_pipeline("flux"), saved_as(tmp_path, pair(FLUX_Q) | more)
    cls, options = (CLASSES["flux"], NO_TEXT["flux"]) if whole else (zoo.ZOO["flux"].cls, {"subfolder": "transformer"})
    raywei.from_pretrained(cls, folder, **options)
    before = published(root)
    with pytest.raises(ValueError, match=cause):
        raywei.from_pretrained(cls, folder, lora=lora, mode=mode, **options)
    assert published(root) == before


def test_a_text_encoders_part_must_fit_too(tmp_path):
    build().save_pretrained(tmp_path / "sd")
    lora = saved_as(
        tmp_path, {k: v for n in "07" for k, v in pair(f"text_encoder.encoder.layers.{n}.self_attn.q_proj").items()}
    )
    with pytest.raises(ValueError, match=r"does not fit this CLIPTextModel: only one has encoder\.layers\.7"):
        raywei.from_pretrained(SD, tmp_path / "sd", lora=lora)


def test_a_kohya_adapter_with_alphas_is_fused_as_diffusers_does(tmp_path):
    (expected := build()).save_pretrained(tmp_path / "sd")
    layers = {"lora_unet_mid_block_attentions_0_transformer_blocks_0_attn1_to_q": 16}
    layers["lora_te_text_model_encoder_layers_0_self_attn_out_proj"] = 32
    tensors = {}
    for layer, width in layers.items():
        tensors[f"{layer}.alpha"] = torch.tensor(1.0)
        tensors |= {f"{layer}.lora_down.weight": zoo.noise(2, width), f"{layer}.lora_up.weight": zoo.noise(width, 2)}
    expected.load_lora_weights(lora := saved_as(tmp_path, tensors))
    expected.fuse_lora()
    for mode in MODES:
        assert models_of(raywei.from_pretrained(SD, tmp_path / "sd", lora=lora, mode=mode)) == models_of(expected)


def test_a_pipeline_with_one_transformer_refuses_an_adapter_for_a_second(saved_pipeline, tmp_path):
    with pytest.raises(ValueError, match="has no transformer_2"):
        load("flux", saved_pipeline("flux"), saved_as(tmp_path, pair(FLUX_Q)), load_into_transformer_2=True)


def test_a_model_refuses_a_format_that_only_a_pipeline_converts(saved, tmp_path):
    lora = saved_as(tmp_path, pair("diffusion_model.blocks.0.self_attn.q", 24, 24))
    with pytest.raises(ValueError, match="Give it to the pipeline"):
        raywei.from_pretrained(diffusers.WanTransformer3DModel, saved("wan"), lora=lora)


def test_an_adapter_that_peft_loads_at_random_is_not_cached(saved, tmp_path, root):
    edit(adapters.save_peft(tmp_path / "lora") / "adapter_config.json", init_lora_weights="pissa_niter_1")
    model = raywei.from_pretrained(LM, saved("llama"), lora=tmp_path / "lora")
    assert ("at random" in raywei.report(model).reason, published(root)) == (True, [])
