"""`raywei.update` in one process: what the model has afterwards, and what is refused."""

import gc
import os
import shutil
import weakref
from pathlib import Path

import diffusers
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import raywei
from raywei.integrations.updating import swap, twins
from testkit.helpers import assert_same
from testkit.tensors import plain_parts
from tests.device.fake_stream import linked
from tests.models import adapters, test_pipelines, zoo
from tests.models.test_pipelines import SD, picture
from tests.models.test_pretrained import LM, edit
from tests.models.test_sleep import leases


def addresses(model):
    return [part.data_ptr() for weight in model.parameters() for part in plain_parts(weight)]


def assert_is(name, model, expected):
    assert zoo.portrait(model) == zoo.portrait(expected)
    assert torch.equal(zoo.output(name, model), zoo.output(name, expected))


def save_tokenizer(folder, *words):
    vocabulary = {word: number for number, word in enumerate(["<|endoftext|>", "<|startoftext|>", *words])}
    hf.CLIPTokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)


@pytest.fixture
def copies(saved, tmp_path):
    return [shutil.copytree(saved("llama", seed), tmp_path / f"v{seed}") for seed in (0, 1)]


@pytest.fixture
def no_loads(monkeypatch):
    return lambda: monkeypatch.setattr(twins, "load_whole", None)


ALWAYS = ("llama", "resnet", "wan")


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in ALWAYS else pytest.mark.slow) for n in zoo.ZOO])
def test_a_model_equals_a_fresh_load_and_stays_shared(saved, root, name):
    cls, new = zoo.ZOO[name].cls, saved(name, 1)
    model = raywei.from_pretrained(cls, saved(name), mode="required")
    parameters, before = [*model.parameters()], zoo.output(name, model)
    gc.disable()  # the old lease must end at once
    try:
        report = raywei.update(model, new)
        assert leases(root) == 1
        assert name not in ("llama", "wan") or str(new) not in Path("/proc/self/maps").read_text()
    finally:
        gc.enable()
    assert_is(name, model, cls.from_pretrained(new))
    assert not torch.equal(zoo.output(name, model), before)
    assert [*map(id, model.parameters())] == [*map(id, parameters)]
    fresh = raywei.from_pretrained(cls, new)
    assert (raywei.report(fresh).outcome, zoo.places(fresh)) == ("local_hit", zoo.places(model))
    assert (report, report.identity) == (raywei.report(model), raywei.report(fresh).identity)
    assert (report.source, model.config._name_or_path) == (str(new), fresh.config._name_or_path)
    gone = weakref.ref(model)
    del model, fresh, parameters
    gc.collect()
    assert (gone(), leases(root)) == (None, 0)


def test_the_arguments_of_the_load_are_repeated(saved, tmp_path):
    lora, old, new = adapters.save_peft(tmp_path / "lora"), saved("llama"), saved("llama", 1)
    for options in (
        lambda: {"dtype": torch.float16, "rms_norm_eps": 0.5},
        lambda: zoo.quantized("llama", "int8"),
        lambda: {"lora": lora, "lora_scale": 0.5},
    ):
        model = raywei.from_pretrained(LM, old, mode="required", **options())
        report = raywei.update(model, new)
        assert_is("llama", model, fresh := raywei.from_pretrained(LM, new, **options()))
        assert (report.identity, zoo.places(model)) == (raywei.report(fresh).identity, zoo.places(fresh))


def test_a_model_keeps_its_dtype_and_memory_format(saved, tmp_path):
    zoo.build("llama").to(torch.bfloat16).save_pretrained(tmp_path / "bf16")
    raywei.update(model := raywei.from_pretrained(LM, tmp_path / "bf16"), saved("llama", 1))
    assert_is("llama", model, LM.from_pretrained(saved("llama", 1), dtype=torch.bfloat16))
    cls, form = zoo.ZOO["resnet"].cls, {"dtype": torch.float64, "memory_format": torch.channels_last}
    raywei.update(model := raywei.from_pretrained(cls, saved("resnet")).to(**form), saved("resnet", 1))
    assert_is("resnet", model, cls.from_pretrained(saved("resnet", 1)).to(**form))


def test_views_follow_and_what_was_computed_from_the_old_weights_goes(saved, root, tmp_path):
    model = raywei.from_pretrained(LM, saved("llama"))
    model.columns = model.lm_head.weight.detach()[2:5].T
    with torch.autocast("cpu"):
        model(zoo.IDS)
        raywei.update(model, saved("llama", 1))
        assert torch.equal(model(zoo.IDS).logits, LM.from_pretrained(saved("llama", 1))(zoo.IDS).logits)
    assert model.columns.data_ptr() == model.lm_head.weight[2].data_ptr()
    assert (model.columns.shape, leases(root)) == ((32, 3), 1)

    sizes = {"hidden_sizes": [16, 16, 16], "depths": [1, 1, 1], "num_attention_heads": [1, 1, 1], "key_dim": [4] * 3}
    for seed in (0, 1):  # LeViT keeps its attention biases from one forward pass to the next
        levit = hf.LevitModel(hf.LevitConfig(image_size=64, **sizes))
        for weight in levit.parameters():
            torch.nn.init.normal_(weight)
        levit.save_pretrained(tmp_path / f"levit{seed}")
    model, pixels = raywei.from_pretrained(hf.LevitModel, tmp_path / "levit0"), zoo.noise(1, 3, 64, 64)
    model(pixels)
    raywei.update(model, tmp_path / "levit1")
    assert torch.equal(model(pixels)[0], hf.LevitModel.from_pretrained(tmp_path / "levit1")(pixels)[0])


@pytest.mark.parametrize("how", ["plainly", "disabled", "enabled", "from a config"])
def test_a_model_that_was_loaded_in_another_way(saved, how):
    if how == "enabled":
        with raywei.enable():
            model = LM.from_pretrained(saved("llama"))
    elif how == "disabled":
        model = raywei.from_pretrained(LM, saved("llama"), mode="disabled")
    else:
        model = LM.from_pretrained(saved("llama")) if how == "plainly" else zoo.build("llama")
    for seed in (1, 0):
        report = raywei.update(model, saved("llama", seed))
        assert_is("llama", model, LM.from_pretrained(saved("llama", seed)))
        assert (report.carrier, report.source) == (
            "private" if how == "disabled" else "file",
            str(saved("llama", seed)),
        )


def test_following_a_branch_loads_only_what_is_new(saved, hub, no_loads):
    first = hub.push("org/model", saved("llama"))
    model = raywei.from_pretrained(LM, "org/model")
    assert (raywei.report(model).source, raywei.report(model).revision) == ("org/model", first)
    second = hub.push("org/model", saved("llama", 1))
    assert raywei.update(model, "org/model").revision == second
    assert_is("llama", model, LM.from_pretrained(saved("llama", 1)))
    assert raywei.update(model, "org/model", revision=first).revision == first
    assert_is("llama", model, LM.from_pretrained(saved("llama")))
    no_loads()
    with raywei.prepare_update(model, "org/model", revision=first) as prepared:
        assert (prepared.is_needed, prepared.commit().revision) == (False, first)


def test_following_a_name(root, copies, no_loads):
    trained = zoo.build("llama")
    save_tokenizer(copies[0], "a</w>"), save_tokenizer(copies[1], "b</w>")
    raywei.publish("policy", trained, keep=2, config_from=copies[0])
    model, usage = raywei.from_pretrained(LM, "raywei://policy"), []
    for number in range(2, 7):
        trained.model.norm.weight.data += 1
        raywei.publish("policy", trained, config_from=copies[0])
        report = raywei.update(model, "raywei://policy")
        assert (report.source, report.revision) == (f"raywei://policy@{number}", str(number))
        assert_same(model.state_dict(), trained.state_dict())
        assert leases(root) == 1
        gc.collect()
        usage.append((len(os.listdir("/proc/self/fd")), len(weakref.finalize._registry)))
    assert usage[-1] == usage[1]
    raywei.publish("policy", trained, config_from=copies[1], keep=8)
    for source, cause in [("polciy", "polciy"), ("policy@99", "99"), ("policy", "another tokenizer")]:
        with pytest.raises(ValueError, match=cause):
            raywei.update(model, f"raywei://{source}")
    raywei.promote("policy", 5)
    assert raywei.update(model, "raywei://policy").revision == "5"
    assert not torch.equal(model.model.norm.weight, trained.model.norm.weight)
    no_loads()
    assert not raywei.prepare_update(model, "raywei://policy@5").is_needed


def test_following_a_folder_that_is_overwritten(copies, no_loads):
    folder, other = copies
    model = raywei.from_pretrained(LM, folder)
    shutil.copy(other / "model.safetensors", folder)
    raywei.update(model, folder)
    with torch.no_grad():
        model.lm_head.weight += 1
    raywei.update(model, folder)
    assert_is("llama", model, LM.from_pretrained(other))
    no_loads()
    assert not raywei.prepare_update(model, folder).is_needed


def test_prepare_ahead_and_commit_or_close_later(saved, root):
    model = raywei.from_pretrained(LM, saved("llama"))
    first, second, third = (raywei.prepare_update(model, saved("llama", seed)) for seed in (1, 2, 3))
    assert (leases(root), raywei.report(model).source) == (4, str(saved("llama")))
    assert_is("llama", model, LM.from_pretrained(saved("llama")))
    third.close()
    first.commit()
    with pytest.raises(ValueError, match="has been updated since"):
        second.commit()
    for spent in (first, second, third):
        with pytest.raises(ValueError, match="committed or closed"):
            spent.commit()
    assert_is("llama", model, LM.from_pretrained(saved("llama", 1)))
    assert leases(root) == 1


def drop_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, folder / "model.safetensors")


def change_weights(**changes):
    return lambda folder: save_file(load_file(folder / "model.safetensors") | changes, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, "v1 does not exist"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors"),
        (lambda folder: edit(folder / "config.json", hidden_size=64), "hidden_size is 64, not 32"),
        (lambda folder: edit(folder / "config.json", rms_norm_eps=0.1), "rms_norm_eps is 0.1"),
        (lambda folder: edit(folder / "config.json", model_type="mistral"), "another architecture"),
        (lambda folder: save_tokenizer(folder, "b</w>", "a</w>"), "another tokenizer"),
        (drop_a_weight, "nothing that fits model.norm.weight"),
        (change_weights(**{"model.norm.weight": torch.ones(3)}), "cannot be loaded"),
        (change_weights(**{"lm_head.weight": torch.ones(96, 32)}), "lm_head.weight is tied to"),
    ],
)
def test_a_bad_source_is_refused_before_anything_changes(copies, root, damage, cause):
    old, new = copies
    save_tokenizer(old, "a</w>", "b</w>")
    model = raywei.from_pretrained(LM, old)
    report, places = raywei.report(model), zoo.places(model)
    damage(new)
    with pytest.raises(ValueError, match=cause):
        raywei.update(model, new)
    assert (raywei.report(model), zoo.places(model)) == (report, places)
    assert_is("llama", model, LM.from_pretrained(old))
    gc.collect()
    assert leases(root) == 1


def test_the_config_and_tokenizer_that_count_are_those_of_the_load(copies):
    old, new = copies
    save_tokenizer(old, "a</w>")
    with raywei.enable():  # whose Auto class passes on the config that it has read
        model = LM.from_pretrained(old)
    model.config.pad_token_id = 5
    shutil.copy(old / "tokenizer.json", new), shutil.copy(old / "tokenizer_config.json", new)
    save_tokenizer(old, "b</w>")
    shutil.copy(new / "model.safetensors", old)
    with pytest.raises(ValueError, match="another tokenizer"):
        raywei.update(model, old)
    raywei.update(model, new)
    edit(new / "config.json", rms_norm_eps=0.1)
    with pytest.raises(ValueError, match="rms_norm_eps"):
        raywei.update(model, new)


def test_what_cannot_be_updated_is_refused_by_name(saved):
    old, new = saved("llama"), saved("llama", 1)
    fused = raywei.from_pretrained(LM, old)
    fused.extra = torch.nn.Linear(2, 2)
    for model, source, options, cause in [
        (torch.nn.Linear(2, 2), new, {}, "Linear is not a model or pipeline"),
        ("a model", new, {}, "model must be"),
        (raywei.from_pretrained(LM, old), None, {}, "source must be"),
        (raywei.from_pretrained(LM, old), new, {"mode": "sometimes"}, "mode"),
        (fused, new, {}, "the model has extra.bias, which it lacks"),
        (LM.from_pretrained(old, **zoo.quantized("llama", "int8")), new, {}, "from_pretrained did not load it"),
        (
            raywei.from_pretrained(LM, old, quantization_config=hf.BitsAndBytesConfig(load_in_8bit=True)),
            *(new, {}, "quantised by bitsandbytes"),
        ),
    ]:
        with pytest.raises(ValueError, match=cause):
            raywei.update(model, source, **options)


def test_sleep_and_offload(saved, root):
    model, expected = raywei.from_pretrained(LM, saved("llama")), LM.from_pretrained(saved("llama", 1))
    prepared = raywei.prepare_update(model, saved("llama", 1))
    raywei.sleep(model)
    for attempt in (prepared.commit, lambda: raywei.update(model, saved("llama", 1))):
        with pytest.raises(ValueError, match="is asleep"):
            attempt()
    raywei.wake(model)
    raywei.update(model, saved("llama", 1))
    assert raywei.sleep(model, 2).kept_bytes == 0
    shutil.rmtree(root)  # so that waking has to load the new source again
    assert raywei.wake(model).status == "SUCCESS"
    assert_is("llama", model, expected)
    raywei.update(offloaded := raywei.offload(raywei.from_pretrained(LM, saved("llama")), "cpu"), saved("llama", 1))
    assert_is("llama", offloaded, expected)
    with linked(), pytest.raises(ValueError, match="is offloaded"):
        raywei.update(raywei.offload(raywei.from_pretrained(LM, saved("llama")), "cpu"), saved("llama", 1))


def test_on_a_device_a_failed_copy_is_undone(saved, root, monkeypatch):
    fill, failures = swap._fill, []

    def failing(pairs):
        fill(pairs[: len(pairs) // 2 if failures else None])
        if failures:
            raise RuntimeError(failures.pop())

    monkeypatch.setattr(swap, "_fill", failing)
    expected = LM.from_pretrained(saved("llama"))
    with linked(), torch.no_grad():
        raywei.from_pretrained(LM, saved("llama"), device_map="cpu")
        model = raywei.from_pretrained(LM, saved("llama"), device_map="cpu")
        for one in (model, expected):
            one.model.norm.weight.data += 1  # which the old artifact lacks
        where, prepared = addresses(model), raywei.prepare_update(model, saved("llama", 1))
        assert leases(root) == 2
        failures.append("the link is down")
        with pytest.raises(raywei.HostWeightError, match="the link is down"):
            prepared.commit()
        assert_is("llama", model, expected)
        failures += ["it is still down", "the link is down"]
        with pytest.raises(raywei.HostWeightError, match="the link is down"):
            raywei.update(model, saved("llama", 1))
        with pytest.raises(raywei.HostWeightError, match=r"could not be restored \(it is still down"):
            model(zoo.IDS)
        raywei.update(model, saved("llama"))
        assert_is("llama", model, LM.from_pretrained(saved("llama")))
        gc.collect()
        assert (addresses(model), leases(root)) == (where, 0)


@pytest.fixture(scope="module")
def pipelines(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("pipeline") for _ in range(2)]
    for seed, folder in enumerate(folders):
        test_pipelines.build(seed).save_pretrained(folder)
    return folders


def test_a_pipeline(pipelines, root, hub, no_loads):
    old, new = pipelines
    pipeline = raywei.from_pretrained(SD, old)
    encoder, commit = addresses(pipeline.text_encoder), hub.push("org/tuned", new)
    report = raywei.update(pipeline, "org/tuned")
    assert torch.equal(picture(pipeline), picture(SD.from_pretrained(new)))
    assert (report.source, report.revision, report.components["unet"].source) == ("org/tuned", commit, "org/tuned/unet")
    assert (addresses(pipeline.text_encoder), leases(root)) == (encoder, 3)
    raywei.update(pipeline.unet, old)
    assert torch.equal(picture(pipeline), picture(SD.from_pretrained(old)))
    assert (raywei.report(pipeline).source, raywei.report(pipeline).components["unet"].source) == (None, f"{old}/unet")
    assert raywei.update(pipeline, "org/tuned").revision == commit
    assert torch.equal(picture(pipeline), picture(SD.from_pretrained(new)))
    no_loads()
    assert not raywei.prepare_update(pipeline, "org/tuned").is_needed


@pytest.mark.slow
def test_pipelines_that_were_loaded_in_other_ways(pipelines, saved, tmp_path, caplog):
    old, new = pipelines
    lora = adapters.save_diffusers(tmp_path / "lora.safetensors", unet=zoo.build("unet"))
    for mode in ("required", "disabled"):
        pipeline = raywei.from_pretrained(SD, old, lora=lora, mode=mode)
        with pytest.raises(ValueError, match="Update the pipeline"):
            raywei.update(pipeline.unet, new)
        raywei.update(pipeline, new)
        assert torch.equal(picture(pipeline), picture(raywei.from_pretrained(SD, new, lora=lora)))
    raywei.update(pipeline := SD.from_pretrained(old), new)
    assert torch.equal(picture(pipeline), picture(SD.from_pretrained(new)))
    vae = diffusers.AutoencoderKL.from_pretrained(saved("vae", 1))
    unet = raywei.from_pretrained(diffusers.UNet2DConditionModel, old, subfolder="unet")
    raywei.update(pipeline := raywei.from_pretrained(SD, old, vae=vae, unet=unet), new)
    assert torch.equal(picture(pipeline), picture(SD.from_pretrained(new, vae=vae)))
    assert (raywei.report(unet).source, "left the pipeline's vae" in caplog.text) == (f"{new}/unet", True)


def test_a_pipeline_that_differs_in_more_than_weights_is_refused(pipelines, tmp_path):
    pipeline = raywei.from_pretrained(SD, pipelines[0])
    before = picture(pipeline)
    for damage, cause in [
        (lambda at: edit(at / "scheduler/scheduler_config.json", prediction_type="sample"), "prediction_type"),
        (lambda at: save_tokenizer(at / "tokenizer", "c</w>"), "another tokenizer"),
        (lambda at: edit(at / "vae/config.json", scaling_factor=2.0), "scaling_factor"),  # after the unet was loaded
        (lambda at: shutil.rmtree(at / "vae"), "has no folder vae"),
        (lambda at: (at / "model_index.json").unlink(), "not a pipeline"),
    ]:
        shutil.rmtree(tmp_path / "new", ignore_errors=True)
        damage(shutil.copytree(pipelines[1], tmp_path / "new"))
        with pytest.raises(ValueError, match=cause):
            raywei.update(pipeline, tmp_path / "new")
    assert torch.equal(picture(pipeline), before)
