"""Publishing the libraries' models and pipelines."""

import copy
import shutil
from unittest import mock

import diffusers
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import raywei
from raywei.integrations.huggingface.model_load import CachedLoad
from raywei.publishing import modules
from raywei.publishing.assembly import Assembler
from testkit.helpers import SMOLLM, assert_same
from tests.models import pipelines
from tests.models.layouts import named


def saved(model, folder):
    model.save_pretrained(folder)
    return load_file(next(folder.glob("*.safetensors")))


@pytest.mark.parametrize("name", named.NAMES)
def test_a_version_is_the_checkpoint_that_save_pretrained_writes(tmp_path, name):
    version = raywei.publish("policy", model := named.build(name))
    assert_same(raywei.load(version.uri, mode="required").tensors, saved(model, tmp_path / "saved"))
    restored = raywei.from_pretrained(type(model), version.uri, mode="required")
    torch.testing.assert_close(named.output(name, restored), named.output(name, model))


def test_conversions_that_are_no_views_run_on_the_whole_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(modules, "_views", lambda *_: None)
    raywei.publish("policy", model := named.build("qwen3_moe"))
    assert_same(raywei.load("raywei://policy").tensors, saved(model, tmp_path / "saved"))


def test_wrappers_leave_no_trace(tmp_path):
    expected = saved(model := named.build("phi"), tmp_path / "saved")
    model.model.layers[0] = torch.compile(model.model.layers[0])
    raywei.publish("policy", torch.compile(model))
    assert_same(raywei.load("raywei://policy").tensors, expected)
    with pytest.raises(ValueError, match="has peft adapters"):
        raywei.publish("policy", peft.get_peft_model(named.build("gemma"), peft.LoraConfig(target_modules=["q_proj"])))


def test_a_model_brings_the_tokenizer_of_where_it_was_loaded_from(tmp_path):
    def tokenizer_of(uri):
        with mock.patch.object(Assembler, "write", side_effect=AssertionError):
            return raywei.from_pretrained(transformers.AutoTokenizer, uri, mode="disabled")

    (tokenizer := transformers.AutoTokenizer.from_pretrained(SMOLLM, local_files_only=True)).save_pretrained(
        tmp_path / "m"
    )
    named.build("phi").save_pretrained(tmp_path / "m")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "m")
    assert tokenizer_of(raywei.publish("policy", model).uri).get_vocab() == tokenizer.get_vocab()
    tokenizer.add_tokens(["<new>"])
    assert "<new>" in tokenizer_of(raywei.publish("policy", model, tokenizer=tokenizer).uri).get_vocab()
    shutil.rmtree(tmp_path / "m")  # as a trainer does with the checkpoint that it resumed from
    assert len(tokenizer_of(raywei.publish("policy", model).uri)) == len(tokenizer) - 1


@pytest.mark.parametrize("kind", ["object", "folder"])
@pytest.mark.parametrize("mode", ["required", "disabled"])
def test_a_pipeline(tmp_path, kind, mode):
    (pipeline := pipelines.build("flux")).save_pretrained(tmp_path / "saved")
    root = tmp_path / "named"
    raywei.publish("flux", pipeline if kind == "object" else tmp_path / "saved", root=root)
    absent = pipelines.NO_TEXT["flux"]
    restored = raywei.from_pretrained(diffusers.DiffusionPipeline, "raywei://flux", mode=mode, root=root, **absent)
    for name in ("transformer", "vae"):
        assert_same(getattr(restored, name).state_dict(), getattr(pipeline, name).state_dict())
    assert raywei.report(restored).carrier == ("file" if mode == "required" else "private")


@pytest.mark.parametrize("mode", ["required", "disabled"])
def test_a_lora_from_a_version(tmp_path, mode):
    named.build("gemma").save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(target_modules=["q_proj"], lora_alpha=32, init_lora_weights=False)
    (adapted := peft.get_peft_model(named.build("gemma"), config)).save_pretrained(tmp_path / "lora")
    for name in ("base", "lora"):
        raywei.publish(name, tmp_path / name, root=tmp_path / "named")
    options = {"lora": "raywei://lora", "mode": mode, "root": tmp_path / "named"}
    merged = raywei.from_pretrained(transformers.AutoModelForCausalLM, "raywei://base", **options)
    assert_same(merged.state_dict(), adapted.merge_and_unload().state_dict())


def test_a_pipeline_comes_from_one_version_though_the_name_moves(monkeypatch):
    raywei.publish("flux", first := pipelines.build("flux"))
    second, run = copy.deepcopy(first), CachedLoad.run
    for parameter in (*second.transformer.parameters(), *second.vae.parameters()):
        parameter.detach().add_(1)
    monkeypatch.setattr(CachedLoad, "run", lambda load: (raywei.publish("flux", second), run(load))[1])
    with raywei.enable(mode="required"):
        restored = diffusers.DiffusionPipeline.from_pretrained("raywei://flux", **pipelines.NO_TEXT["flux"])
    assert len(raywei.versions("flux")) == 3
    for name in ("transformer", "vae"):
        assert_same(getattr(restored, name).state_dict(), getattr(first, name).state_dict())
