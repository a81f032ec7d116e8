"""Folders that the libraries accept are cached, and odd installations and interruptions do not stop that."""

import importlib.metadata
import json
import shutil
from unittest import mock

import diffusers
import pytest
import transformers as hf

import raywei
from raywei.integrations.producers import PretrainedProducer
from raywei.snapshot.storages import Block
from raywei.store import files
from testkit.helpers import published
from tests.models import zoo
from tests.models.pipelines import NO_TEXT
from tests.models.test_pretrained import LM, hit

MALFORMED = {
    "trailing comma": b'{"max_new_tokens": 2,}',
    "empty": b"",
    "latin-1": b'{"note": "caf\xe9"}',
    "LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
}


@pytest.fixture
def llama(saved, tmp_path):
    return shutil.copytree(saved("llama"), tmp_path / "llama")


@pytest.mark.parametrize("content", MALFORMED)
def test_a_malformed_generation_config_is_ignored_as_transformers_does(llama, hub, caplog, content):
    (llama / "generation_config.json").write_bytes(MALFORMED[content])
    hub.push("org/llama", llama)
    for source in ("org/llama", llama):
        assert hit(LM, source).generation_config == LM.from_pretrained(llama).generation_config
    assert "generation_config.json" in caplog.text


def test_a_malformed_generation_config_above_a_subfolder_hides_the_subfolders(llama, tmp_path):
    hf.GenerationConfig(max_new_tokens=7).save_pretrained(llama)
    (tmp_path / "generation_config.json").write_text("{,}")
    expected = LM.from_pretrained(tmp_path, subfolder="llama").generation_config
    assert hit(LM, tmp_path, subfolder="llama").generation_config == expected


def test_a_malformed_config_matters_only_if_none_is_passed(llama):
    config = hf.AutoConfig.from_pretrained(llama)
    (llama / "config.json").write_text("{,}")
    assert zoo.portrait(hit(LM, llama, config=config)) == zoo.portrait(LM.from_pretrained(llama, config=config))
    with pytest.raises(raywei.HostWeightError, match=r"config\.json cannot be read as JSON"):
        raywei.from_pretrained(LM, llama, mode="required")


def test_only_real_signs_of_other_weight_files_stop_the_cache(llama):
    (llama / "shard-notes.txt").touch()
    config = json.loads((llama / "config.json").read_text()) | {"transformers_weights": None}
    (llama / "config.json").write_text(json.dumps(config))
    assert zoo.portrait(hit(LM, llama)) == zoo.portrait(LM.from_pretrained(llama))
    (llama / "shard-00001-model-00001-of-00001.safetensors").touch()
    with pytest.raises(raywei.HostWeightError, match="not in the usual files"):
        raywei.from_pretrained(LM, llama, mode="required")


def test_a_variant_that_only_a_passed_in_model_has(saved_pipeline, tmp_path, hub):
    folder = shutil.copytree(saved_pipeline("flux"), tmp_path / "flux")
    (transformer := zoo.build("flux", 3)).save_pretrained(folder / "transformer", variant="fp16")
    hub.push("org/flux", folder)
    options = {"transformer": transformer, **NO_TEXT["flux"]}
    for source in (folder, "org/flux"):
        pipeline = hit(diffusers.FluxPipeline, source, variant="fp16", **options)
        assert (pipeline.transformer, zoo.portrait(pipeline.vae)) == (transformer, zoo.portrait(zoo.build("vae")))
    with pytest.raises(ValueError, match="no such modeling files"):
        raywei.from_pretrained(diffusers.FluxPipeline, folder, variant="ema", **options)


def test_a_raywei_that_is_importable_but_not_installed_produces(llama, monkeypatch):
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version(name.replace("raywei", "not-installed")))
    assert raywei.report(raywei.from_pretrained(LM, llama, mode="required")).outcome == "local_production"


def test_the_next_load_names_an_artifact_that_an_interrupted_one_left_nameless(llama, root):
    interrupt = mock.patch("raywei.integrations.huggingface.model_load.write_label", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        raywei.from_pretrained(LM, llama)
    (key,) = published(root)
    assert raywei.report(raywei.from_pretrained(LM, llama)).outcome == "local_hit"
    assert [str(llama) in path.read_text() for path in (root / "raywei/labels").glob(f"{key}*")] == [True]


def test_a_manifest_that_would_be_too_large_is_refused_early_and_once(llama, root, tmp_path, monkeypatch):
    key = raywei.report(raywei.from_pretrained(LM, llama)).identity.key
    manifest = (root / "artifacts" / key / "manifest.json").read_text()
    layout = json.dumps(json.loads(manifest)["format_metadata"], separators=(",", ":"))
    monkeypatch.setattr(files, "MAX_JSON_BYTES", len(manifest) - len(layout) // 2)  # the tensors alone would fit
    with (
        mock.patch.object(PretrainedProducer, "record", autospec=True, side_effect=PretrainedProducer.record) as record,
        mock.patch.object(Block, "write", autospec=True, side_effect=Block.write) as write,
    ):
        models = [raywei.from_pretrained(LM, llama, root=tmp_path / "small") for _ in range(3)]
    assert (record.call_count, write.call_count) == (1, 0)
    for model in models:
        assert "artifact_too_large" in raywei.report(model).reason
        assert zoo.portrait(model) == zoo.portrait(LM.from_pretrained(llama))
