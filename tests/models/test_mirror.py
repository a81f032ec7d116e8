"""`from_pretrained` on a URI."""

import shutil

import pytest
import torch
import transformers as hf

import raywei
from tests.models import adapters, zoo
from tests.models.test_pipelines import SD, build, picture
from tests.sources.test_mirror import downloads  # noqa: F401

LM = hf.AutoModelForCausalLM


def test_a_model_is_downloaded_once_and_has_the_key_of_its_folder(saved, downloads):  # noqa: F811
    uri, ordinary = saved("llama").as_uri(), zoo.portrait(LM.from_pretrained(saved("llama")))
    for source, outcome in ((uri, "local_production"), (uri, "local_hit"), (str(saved("llama")), "local_hit")):
        model = raywei.from_pretrained(LM, source, mode="required")
        assert (raywei.report(model).outcome, model.name_or_path, zoo.portrait(model)) == (outcome, source, ordinary)
        assert (downloads, downloads.kept()) == (["model.safetensors"], [])


def test_a_bom_and_crlf_change_nothing(saved, tmp_path):
    (ordinary := LM.from_pretrained(saved("llama"))).save_pretrained(folder := tmp_path / "m", max_shard_size="10KB")
    plain = shutil.copytree(folder, tmp_path / "plain")
    assert (folder / "model.safetensors.index.json").exists()
    for path in folder.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    for source, outcome in ((folder, "local_production"), (folder.as_uri(), "local_hit"), (plain, "local_hit")):
        model = raywei.from_pretrained(LM, source, mode="required")
        assert raywei.report(model).outcome == outcome
        assert torch.equal(zoo.output("llama", model), zoo.output("llama", ordinary))


@pytest.mark.parametrize("mode", ["required", "disabled"])
def test_an_adapter_at_a_uri_is_merged(saved, tmp_path, downloads, mode):  # noqa: F811
    lora = adapters.save_peft(tmp_path / "lora")
    model = raywei.from_pretrained(LM, saved("llama").as_uri(), lora=lora.as_uri(), mode=mode)
    by_hand = adapters.merge_peft(LM.from_pretrained(saved("llama")), lora)
    assert torch.equal(zoo.output("llama", model), zoo.output("llama", by_hand))
    assert (len(downloads), downloads.kept()) == (2, [])


def test_a_pipeline_is_prewarmed_and_loaded_with_or_without_the_cache(tmp_path, downloads):  # noqa: F811
    build().save_pretrained(folder := tmp_path / "pipeline")
    expected = picture(SD.from_pretrained(folder))
    assert raywei.prewarm(folder.as_uri(), for_="diffusers").ok
    for mode, outcome, count in (("required", "local_hit", 3), ("disabled", "canonical_direct", 6)):
        pipeline = raywei.from_pretrained(SD, folder.as_uri(), mode=mode)
        assert (raywei.report(pipeline).outcome, len(downloads), downloads.kept()) == (outcome, count, [])
        assert torch.equal(picture(pipeline), expected)
