"""What `from_pretrained` returns is what it reports."""

import json
import shutil
import sys
import types

import diffusers
import pytest
import torch
import transformers as hf

import raywei
from testkit.helpers import published
from tests.models import adapters, zoo
from tests.models.pipelines import NO_TEXT, weights

BASE, WAN = diffusers.DiffusionPipeline, diffusers.WanPipeline


def is_shared(model, root):
    return all(path.startswith(f"{root}/artifacts/") for path in zoo.backing(model))


@pytest.mark.parametrize("cls", [BASE, WAN])
def test_optional_components_are_the_cached_ones(saved_pipeline, tmp_path, root, cls):
    folder = shutil.copytree(saved_pipeline("wan"), tmp_path / "wan")
    zoo.build("wan", 7).save_pretrained(folder / "transformer", variant="ema")
    options = {"variant": "ema", "dtype": torch.bfloat16, **NO_TEXT["wan"]}
    ordinary = cls.from_pretrained(folder, **options)
    for outcome in ("local_production", "local_hit"):
        pipeline = raywei.from_pretrained(cls, folder, mode="required", **options)
        for name in ("transformer", "transformer_2", "vae"):
            model = getattr(pipeline, name)
            assert zoo.portrait(model) == zoo.portrait(getattr(ordinary, name))
            assert (raywei.report(model).outcome, is_shared(model, root)) == (outcome, True)


def test_a_lora_through_the_base_class_is_merged_also_for_later_callers(saved_pipeline, tmp_path):
    folder, lora = saved_pipeline("wan"), tmp_path / "lora.safetensors"
    expected = WAN.from_pretrained(folder, **NO_TEXT["wan"])
    expected.load_lora_weights(adapters.save_diffusers(lora, transformer=expected.transformer))
    expected.fuse_lora()
    for cls in (BASE, BASE, WAN):
        pipeline = raywei.from_pretrained(cls, folder, lora=lora, mode="required", **NO_TEXT["wan"])
        assert weights(pipeline.transformer) == weights(expected.transformer) != weights(zoo.build("wan"))


@pytest.mark.parametrize("mode", ["required", "disabled"])
def test_the_base_class_keeps_an_optional_component_that_is_passed_in(saved_pipeline, mode):
    given = {"transformer": zoo.build("wan", 7), "transformer_2": None, **NO_TEXT["wan"]}
    pipeline = raywei.from_pretrained(BASE, saved_pipeline("wan"), mode=mode, **given)
    assert (pipeline.transformer, pipeline.transformer_2) == (given["transformer"], None)


def test_a_component_of_a_custom_class_gets_its_variant(saved_pipeline, tmp_path, monkeypatch):
    folder = shutil.copytree(saved_pipeline("flux"), tmp_path / "flux")
    for name, kind in (("transformer", "flux"), ("vae", "vae")):
        zoo.build(kind, 7).save_pretrained(folder / name, variant="ema")
    monkeypatch.setitem(sys.modules, "own_models", module := types.ModuleType("own_models"))
    module.AutoencoderKL, module.ModelMixin = diffusers.AutoencoderKL, diffusers.ModelMixin
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | {"vae": ["own_models", "AutoencoderKL"]}))
    pipeline = raywei.from_pretrained(diffusers.FluxPipeline, folder, variant="ema", **NO_TEXT["flux"])
    assert weights(pipeline.vae) == weights(zoo.build("vae", 7))


class Replacing(diffusers.DiffusionPipeline):
    def __init__(self, vae):
        self.register_modules(vae=zoo.build("vae", 9))


class Casting(diffusers.DiffusionPipeline):
    def __init__(self, vae, transformer):
        self.register_modules(vae=vae.to(torch.float64), transformer=transformer)


def test_a_pipeline_that_drops_a_cached_model_does_not_report_a_hit(saved_pipeline):
    report = raywei.report(raywei.from_pretrained(Replacing, saved_pipeline("flux")))
    assert (report.outcome, report.carrier) == ("canonical_fallback", "private")
    assert "Replacing does not keep the vae" in report.reason


def test_a_model_that_its_pipeline_copies_is_reported_as_private(saved_pipeline, root):
    pipeline = raywei.from_pretrained(Casting, saved_pipeline("flux"))
    reports = raywei.report(pipeline).components
    assert {name: (report.carrier, is_shared(getattr(pipeline, name), root)) for name, report in reports.items()} == {
        "transformer": ("file", True),
        "vae": ("private", False),
    }
    with pytest.raises(raywei.HostWeightError, match="is replaced by a copy"):
        raywei.from_pretrained(Casting, saved_pipeline("flux"), mode="required")


class CastWhenFinished(hf.LlamaForCausalLM):
    def eval(self):
        return super().eval().double()


def test_a_model_that_its_loader_copies_at_the_end_is_reported_as_private(saved):
    for _ in range(2):
        model = raywei.from_pretrained(CastWhenFinished, saved("llama"))
        assert zoo.portrait(model) == zoo.portrait(CastWhenFinished.from_pretrained(saved("llama")))
        assert (raywei.report(model).outcome, raywei.report(model).carrier) == ("canonical_fallback", "private")


def test_a_subclass_that_merges_in_its_own_way_publishes_nothing_under_the_loras_key(saved_pipeline, tmp_path, root):
    class WanPipeline(WAN):
        def fuse_lora(self, components, lora_scale):
            super().fuse_lora(components, 2 * lora_scale)

    lora = adapters.save_diffusers(tmp_path / "lora.safetensors", transformer=zoo.build("wan"))
    own = raywei.from_pretrained(WanPipeline, saved_pipeline("wan"), lora=lora, **NO_TEXT["wan"])
    assert published(root) == []
    doubled = raywei.from_pretrained(WAN, saved_pipeline("wan"), lora=lora, lora_scale=2, **NO_TEXT["wan"])
    assert weights(own.transformer) == weights(doubled.transformer)
