import shutil

import pytest
import torch
import transformers as hf

import raywei
from testkit.helpers import FULL, published, runtime
from tests.models import adapters, zoo
from tests.models.test_pretrained import edit

LM = hf.AutoModelForCausalLM


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    return adapters.save_peft(tmp_path_factory.mktemp("lora"))


def identity(source, **options):
    return raywei.report(raywei.from_pretrained(LM, source, mode="required", **options)).identity


def test_a_merge_has_its_own_artifact_and_the_base_stays_as_it_was(saved, lora, root):
    llama, plain = saved("llama"), zoo.portrait(LM.from_pretrained(saved("llama")))
    adapted = identity(llama, lora=lora)
    base = raywei.from_pretrained(LM, llama)
    assert (raywei.report(base).outcome, zoo.portrait(base)) == ("local_hit", plain)
    assert (adapted.adaptation.kind, adapted.source) == ("lora", raywei.report(base).identity.source)

    by_hand = adapters.merge_peft(raywei.from_pretrained(LM, llama), lora)
    assert torch.equal(zoo.output("llama", by_hand), zoo.output("llama", raywei.from_pretrained(LM, llama, lora=lora)))
    assert zoo.portrait(base) == zoo.portrait(raywei.from_pretrained(LM, llama)) == plain
    checked = runtime(root, integrity=raywei.IntegrityPolicy(FULL)).resolve(raywei.report(base).identity)
    assert (checked.report.outcome, len(published(root))) == ("local_hit", 2)


def test_an_adapter_is_keyed_by_its_weights_config_and_scale(saved, lora, tmp_path, hub):
    llama, moved, stronger = saved("llama"), *(shutil.copytree(lora, tmp_path / name) for name in "ab")
    edit(
        moved / "adapter_config.json",
        base_model_name_or_path="org/other",
        target_modules=["v_proj", "q_proj", "down_proj"],
    )
    edit(stronger / "adapter_config.json", lora_alpha=8)
    hub.push("org/lora", lora)
    same = [lora, moved, lora / "adapter_model.safetensors", "org/lora", "org/lora/adapter_model.safetensors"]
    assert len({identity(llama, lora=name, lora_scale=1).key for name in same}) == 1
    assert hub.downloads == ["adapter_config.json"]
    others = [{"lora": lora}, {"lora": lora, "lora_scale": 0.5}, {"lora": stronger}]
    others.append({"lora": adapters.save_peft(tmp_path / "c", seed=2)})
    assert len({identity(llama, **options).key for options in others}) == 4


@pytest.mark.parametrize(
    "options", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"targets": ["embed_tokens"]}]
)
def test_pefts_other_features_merge_as_peft_does(saved, tmp_path, options):
    lora = adapters.save_peft(tmp_path / "lora", **options)
    expected = adapters.merge_peft(LM.from_pretrained(saved("llama")), lora, 0.5)
    model = raywei.from_pretrained(LM, saved("llama"), lora=lora, lora_scale=0.5, mode="required")
    assert (zoo.portrait(model), model.config) == (zoo.portrait(expected), expected.config)


def test_an_adapter_is_merged_also_where_nothing_is_cached(saved, lora, tmp_path):
    expected = zoo.portrait(adapters.merge_peft(LM.from_pretrained(saved("llama")), lora, 2))
    (tmp_path / "file").touch()
    for options in ({"mode": "disabled"}, {"root": tmp_path / "file/store"}):
        assert zoo.portrait(raywei.from_pretrained(LM, saved("llama"), lora=lora, lora_scale=2, **options)) == expected


def test_an_adapter_on_a_base_that_cannot_be_cached_warns_once(saved, tmp_path, root, caplog):
    lora, cls = adapters.save_peft(tmp_path / "lora"), hf.AutoModelForSequenceClassification
    model = raywei.from_pretrained(cls, saved("llama"), lora=lora)
    assert "score.weight" in raywei.report(model).reason
    expected = adapters.merge_peft(cls.from_pretrained(saved("llama")), lora)
    assert zoo.portrait(model.model) == zoo.portrait(expected.model)
    assert (published(root), caplog.text.count("without its cache")) == ([], 1)


def test_bad_adapters_are_errors(saved, lora, tmp_path):
    flux = adapters.save_diffusers(tmp_path / "flux.safetensors", transformer=zoo.build("flux"))
    for cls, name, options, cause in [
        (LM, "llama", {"lora": lora, "num_hidden_layers": 1}, "does not fit this LlamaForCausalLM"),
        (LM, "llama", {"lora": tmp_path / "absent"}, "absent does not exist"),
        (LM, "llama", {"lora": flux}, r"has no adapter_config\.json"),
        (LM, "llama", {"lora": lora, "lora_scale": float("nan")}, "lora_scale must be a finite number"),
        (LM, "llama", {"lora_scale": 2}, "lora_scale goes with lora"),
        (zoo.ZOO["unet"].cls, "unet", {"lora": flux}, "No modules were targeted|not found|no weights for"),
    ]:
        with pytest.raises(ValueError, match=cause):
            raywei.from_pretrained(cls, saved(name), **options)
