import shutil

import diffusers
import pytest
import torch
import transformers as hf
from torchao.quantization import Int8WeightOnlyConfig

import raywei
from testkit.helpers import published
from tests.models import adapters, zoo

MODELS = ("text_encoder", "unet", "vae")
SD = diffusers.StableDiffusionPipeline


def build(seed=0):
    torch.manual_seed(0)
    encoder = hf.CLIPTextModel(hf.CLIPTextConfig(**zoo.TEXT))
    vocabulary = {word: number for number, word in enumerate(["<|endoftext|>", "<|startoftext|>", "a</w>", "b</w>"])}
    tokenizer = hf.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=8)
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    return SD(zoo.build("vae"), encoder, tokenizer, zoo.build("unet", seed), scheduler, None, None, None, False)


def picture(pipeline):
    return pipeline("a b", num_inference_steps=2, output_type="pt", generator=torch.manual_seed(0)).images


def outcomes(pipeline):
    return {name: part.outcome for name, part in raywei.report(pipeline).components.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    build().save_pretrained(folder := tmp_path_factory.mktemp("pipeline"))
    return str(folder)


@pytest.mark.parametrize("cls", [SD, diffusers.DiffusionPipeline, diffusers.AutoPipelineForText2Image])
def test_a_pipeline_paints_what_the_ordinary_one_does(folder, root, cls):
    ordinary = cls.from_pretrained(folder)
    for outcome in ("local_production", "local_hit"):
        pipeline = raywei.from_pretrained(cls, folder, mode="required")
        assert (raywei.report(pipeline).outcome, outcomes(pipeline)) == (outcome, dict.fromkeys(MODELS, outcome))
        assert (type(pipeline), pipeline.config) == (SD, ordinary.config)
        assert (pipeline.unet.config, pipeline.text_encoder.name_or_path) == (
            ordinary.unet.config,
            f"{folder}/text_encoder",
        )
        assert torch.equal(picture(pipeline), picture(ordinary))
    assert (raywei.report(pipeline.vae).outcome, len(published(root))) == ("local_hit", 3)


def test_pipelines_and_single_models_share_what_they_have_in_common(folder, tmp_path, hub):
    raywei.from_pretrained(SD, folder)
    build(seed=1).save_pretrained(tmp_path / "tuned")
    hub.push("org/tuned", tmp_path / "tuned")
    tuned = raywei.from_pretrained(diffusers.DiffusionPipeline, "org/tuned")
    assert outcomes(tuned) == {"text_encoder": "local_hit", "unet": "local_production", "vae": "local_hit"}
    assert [path for path in hub.downloads if not path.endswith(".json")] == [
        "unet/diffusion_pytorch_model.safetensors"
    ]
    assert torch.equal(picture(tuned), picture(SD.from_pretrained(tmp_path / "tuned")))
    assert tuned.name_or_path == "org/tuned"
    vae = raywei.from_pretrained(diffusers.AutoencoderKL, folder, subfolder="vae")
    assert raywei.report(vae).outcome == "local_hit"


def test_dtypes_variants_quantisation_and_given_parts_reach_the_right_models(folder, tmp_path):
    folder = shutil.copytree(folder, tmp_path / "copy")
    zoo.build("unet", 5).save_pretrained(folder / "unet", variant="fp16")

    def options():
        mapping = {"unet": diffusers.TorchAoConfig(Int8WeightOnlyConfig())}
        quantization = diffusers.PipelineQuantizationConfig(quant_mapping=mapping)
        return {"dtype": {"unet": torch.bfloat16, "default": torch.float16}, "quantization_config": quantization}

    vae = zoo.build("vae")
    pipeline = raywei.from_pretrained(SD, folder, variant="fp16", vae=vae, mode="required", **options())
    ordinary = SD.from_pretrained(folder, variant="fp16", vae=vae, **options())
    assert (pipeline.vae, sorted(outcomes(pipeline))) == (vae, ["text_encoder", "unet"])
    for name in MODELS:
        assert zoo.portrait(getattr(pipeline, name)) == zoo.portrait(getattr(ordinary, name))


@pytest.mark.parametrize("adapted", [("unet",), ("text_encoder", "unet")])
def test_a_pipelines_lora_is_merged_only_into_the_models_that_it_has_weights_for(folder, tmp_path, root, adapted):
    ordinary = SD.from_pretrained(folder)
    plain = picture(ordinary)
    lora = adapters.save_diffusers(tmp_path / "lora.safetensors", **{name: getattr(ordinary, name) for name in adapted})
    ordinary.load_lora_weights(lora)
    ordinary.fuse_lora(lora_scale=0.5)
    ordinary.unload_lora_weights()
    assert not torch.equal(picture(ordinary), plain)
    for mode in ("required", "required", "disabled"):
        pipeline = raywei.from_pretrained(SD, folder, lora=lora, lora_scale=0.5, mode=mode)
        assert torch.equal(picture(pipeline), picture(ordinary))
    assert len(published(root)) == 3 + len(adapted)
    base = raywei.from_pretrained(SD, folder)
    assert (raywei.report(base).outcome, torch.equal(picture(base), plain)) == ("local_hit", True)


def test_one_model_that_cannot_be_cached_leaves_the_others_cached(folder, tmp_path):
    folder = shutil.copytree(folder, tmp_path / "copy")
    hf.CLIPTextConfig(**zoo.TEXT | {"num_hidden_layers": 3}).save_pretrained(folder / "text_encoder")
    pipeline = raywei.from_pretrained(SD, folder)
    assert outcomes(pipeline) == {"text_encoder": "canonical_fallback"} | dict.fromkeys(MODELS[1:], "local_production")
    assert raywei.report(pipeline).reason.startswith("text_encoder: It cannot be cached")


def test_a_folder_that_is_no_pipeline_raises_diffusers_own_error(saved):
    with pytest.raises(OSError, match=r"model_index\.json"):
        raywei.from_pretrained(SD, saved("llama"))
