import codecs
import json
import shutil
from pathlib import Path

import pytest
import transformers
from huggingface_hub import hf_hub_download

from raywei.contracts.failures import BadInputError
from raywei.integrations.compatibility import require_same_config, require_same_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def original():
    return Path(hf_hub_download(SMOL, "config.json", local_files_only=True)).parent


def test_a_tokenizer_that_was_saved_again_is_the_same(original, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(original)
    tokenizer(["a", "b c"], padding=True, truncation=True, max_length=8)  # which stay set in tokenizer.json
    tokenizer.save_pretrained(tmp_path)
    assert (tmp_path / "tokenizer.json").read_bytes() != (original / "tokenizer.json").read_bytes()
    (tmp_path / "tokenizer.json").write_bytes(codecs.BOM_UTF8 + (tmp_path / "tokenizer.json").read_bytes())
    require_same_tokenizer(str(original), str(tmp_path), "new")


def test_whitespace_and_a_missing_tokenizer_pass_without_transformers(original, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", None)
    require_same_tokenizer(str(original), str(tmp_path), "new")
    require_same_tokenizer(str(tmp_path), str(original), "new")
    shutil.copytree(original, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((path := tmp_path / "tokenizer_config.json").read_text())
    path.write_bytes(codecs.BOM_UTF8 + json.dumps(config, indent=7).replace("\n", "\r\n").encode())
    require_same_tokenizer(str(original), str(tmp_path), "new")
    path.write_text(json.dumps(config | {"eos_token": "a"}))
    with pytest.raises(BadInputError, match=r"its tokenizer_config\.json differs"):
        require_same_tokenizer(str(original), str(tmp_path), "new")


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("vocabulary", lambda tokenizer: tokenizer.add_tokens(["<tool>"])),
        ("chat template", lambda tokenizer: setattr(tokenizer, "chat_template", "{{ messages }}")),
    ],
)
def test_another_tokenizer_is_refused(original, tmp_path, part, change):
    change(tokenizer := transformers.AutoTokenizer.from_pretrained(original))
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(BadInputError, match=f"org/new has another tokenizer .* its {part} differs"):
        require_same_tokenizer(str(original), str(tmp_path), "org/new")


def test_configs(original, tmp_path):
    running = json.loads((original / "config.json").read_text())
    config = transformers.AutoConfig.from_pretrained(original, use_cache=False, dtype="float32")
    config.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert saved.keys() != running.keys()
    for same in (saved, config.to_dict()):
        require_same_config(running, same, "new")
    for change, cause in [
        ({"num_hidden_layers": 2}, "another config .* num_hidden_layers is 2, not 30"),
        ({"rope_parameters": {"rope_theta": 5, "rope_type": "default"}}, r"rope_parameters\.rope_theta is 5"),
        ({"model_type": "mistral"}, "another architecture .* model_type is 'mistral', not 'llama'"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
    ]:
        with pytest.raises(BadInputError, match=cause):
            require_same_config(running, saved | change, "new")
    unet = {"_class_name": "UNet2DModel", "_diffusers_version": "0.1", "block_out_channels": (8, 16)}
    require_same_config(unet, unet | {"_diffusers_version": "0.43", "block_out_channels": [8, 16]}, "new")
    with pytest.raises(BadInputError, match="another architecture"):
        require_same_config(unet, unet | {"_class_name": "UNet1DModel"}, "new")
