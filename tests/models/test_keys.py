"""A key changes with the bytes, and with nothing else."""

import shutil
import sys

import diffusers
import pytest
import torch
import transformers as hf
from torchao.quantization import Int8WeightOnlyConfig, PerGroup

import raywei
from raywei.integrations import keys
from tests.models import zoo
from tests.models.test_pretrained import edit

LM = hf.AutoModelForCausalLM


def key(cls, source, **options):
    return raywei.report(raywei.from_pretrained(cls, source, mode="required", **options)).identity.key


def test_what_leaves_the_bytes_alone_leaves_the_key_alone(saved, tmp_path):
    llama, moved = saved("llama"), shutil.copytree(saved("llama"), tmp_path / "moved")
    edit(moved / "config.json", transformers_version="4.0.0", _name_or_path="elsewhere")
    edit(moved / "generation_config.json", max_new_tokens=3)
    same = [
        {"token": "secret", "cache_dir": tmp_path, "local_files_only": True, "revision": "main"},
        {"dtype": "auto", "low_cpu_mem_usage": True, "use_safetensors": True, "trust_remote_code": True},
        {"torch_dtype": "float32", "device_map": "cpu", "adapter_kwargs": {}},
        {"attn_implementation": "eager", "use_cache": False, "output_hidden_states": True},
        {"config": hf.AutoConfig.from_pretrained(llama), "generation_config": hf.GenerationConfig(max_length=3)},
    ]
    found = {key(LM, llama, **options) for options in same} | {key(hf.LlamaForCausalLM, moved)}
    assert found == {key(LM, llama)}


def test_what_changes_the_bytes_changes_the_key(saved, tmp_path, monkeypatch):
    llama, edited = saved("llama"), shutil.copytree(saved("llama"), tmp_path / "edited")
    edit(edited / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 50.0})

    def int8(config=None, **options):
        return {"quantization_config": hf.TorchAoConfig(config or Int8WeightOnlyConfig(), **options)}

    differing = [
        {},
        {"dtype": torch.bfloat16},
        {"num_hidden_layers": 1},
        {"disable_mmap": True},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 99.0}},
        {"key_mapping": {"layers.0": "layers.0"}},
        int8(),
        int8(modules_to_not_convert=["lm_head", "q_proj"]),
        int8(Int8WeightOnlyConfig(granularity=PerGroup(16))),
        zoo.quantized("llama", "fp8"),
    ]
    found = [key(LM, llama, **options) for options in differing]
    found += [key(LM, edited), key(LM, saved("llama", 1)), key(hf.AutoModel, llama)]
    monkeypatch.setattr(hf.LlamaForCausalLM, "_keep_in_fp32_modules_strict", ["norm"])
    found.append(key(LM, llama, dtype=torch.bfloat16))
    torch.set_default_dtype(torch.bfloat16)
    try:
        found.append(key(LM, llama))
    finally:
        torch.set_default_dtype(torch.float32)
    for package in (hf, torch):
        monkeypatch.setattr(keys, "_version", lambda name, package=package: "1" if name == package.__name__ else "2")
        found.append(key(LM, llama))
    assert len(set(found)) == len(found)


def test_a_constructors_argument_is_in_the_key(saved, tmp_path):
    hf.BertModel(zoo.build("bert").config).save_pretrained(tmp_path / "bert")
    assert key(hf.BertModel, tmp_path / "bert") != key(hf.BertModel, tmp_path / "bert", add_pooling_layer=False)


def test_diffusers_keys(saved):
    wan, config = diffusers.WanTransformer3DModel, zoo.quantized("wan", "int8")
    assert key(wan, saved("wan")) == key(diffusers.AutoModel, str(saved("wan")), token="secret")
    assert key(wan, saved("wan"), **config) == key(wan, saved("wan"), **config)
    differing = [{}, {"dtype": torch.bfloat16}, {"rope_max_seq_len": 64}, config]
    assert len({key(wan, saved("wan"), **options) for options in differing}) == len(differing)


def test_a_users_class_is_keyed_by_its_code(saved, tmp_path, monkeypatch):
    found = set()
    for version in "12":
        (folder := tmp_path / version).mkdir()
        code = f"import transformers\nclass Mine(transformers.LlamaForCausalLM):\n    version = {version}\n"
        (folder / "mine.py").write_text(code)
        with monkeypatch.context() as patch:
            patch.syspath_prepend(folder)
            found.add(key(__import__("mine").Mine, saved("llama")))
            del sys.modules["mine"]
    assert len(found) == 2

    class Local(hf.LlamaForCausalLM):
        pass

    with pytest.raises(raywei.HostWeightError, match="the code of Local is in no file"):
        key(Local, saved("llama"))
