"""Prewarming for a library with no cluster."""

import shutil
import time
from unittest import mock

import pytest
import torch
import transformers as hf

import raywei
from testkit.helpers import cli
from testkit.tiny_llm import save_tokenizer


def test_with_no_ray_this_node_is_warmed_and_needs_no_hub_afterwards(hub, saved):
    hub.push("org/llama", saved("llama"))
    report = raywei.prewarm("org/llama", for_="transformers", dtype="fp16")
    assert [artifact.outcome for artifact in report.results[0].artifacts] == ["local_production"]
    hub.outage = 503
    model = raywei.from_pretrained(hf.AutoModelForCausalLM, "org/llama", dtype=torch.float16)
    assert (raywei.report(model).outcome, raywei.report(model).identity) == ("local_hit", *report.identities)


@pytest.mark.parametrize("offline", [True, False], ids=["HF_HUB_OFFLINE", "Hub down"])
def test_the_tokenizer_loads_without_the_hub_after_a_prewarm(hub, saved, tmp_path, monkeypatch, caplog, offline):
    save_tokenizer(model := shutil.copytree(saved("llama"), tmp_path / "model"))
    hub.push("org/llama", model)
    assert raywei.prewarm("org/llama", for_="transformers").ok
    assert raywei.prewarm("org/llama", for_="transformers", check=True).ok
    assert not raywei.prewarm("org/llama", for_="transformers", dtype="fp16", check=True).ok
    hub.shutdown(), hub.server_close()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
    with mock.patch("huggingface_hub.utils._http.time", wraps=time, sleep=mock.Mock()):
        assert hf.AutoTokenizer.from_pretrained("org/llama")("w3 w5").input_ids == [3, 5]
    assert "/resolve/" not in caplog.text  # it retries only its listings, and no file
    assert raywei.report(raywei.from_pretrained(hf.AutoModelForCausalLM, "org/llama")).outcome == "local_hit"
    hub.listen_again()


@pytest.mark.slow
def test_the_command_runs_tp_ranks_on_its_embedded_ray(saved, root):
    done = cli("prewarm", saved("llama"), "--for", "transformers", "--tp", 2)
    assert (done.returncode, done.stdout.count("produced")) == (0, 2), done.stderr
    assert len(list(root.glob("artifacts/*"))) == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"for_": "jax"}, "is for one of tensors, transformers, diffusers, vllm, not 'jax'"),
        ({"for_": "tensors", "kwargs": {}}, "kwargs go with a prewarm for one of transformers"),
        ({"cls": "NoSuchModel"}, "transformers has no class NoSuchModel"),
        ({"cls": "absent.Model"}, "cannot import absent"),
        ({"kwargs": {"quantization_config": "int3"}}, "must be int8, fp8 or a config object"),
        ({"kwargs": {"distributed_config": {}}}, "sets distributed_config itself"),
        ({"dtype": "bf16", "kwargs": {"dtype": "fp16"}}, "dtype is given twice"),
        ({"parallel": raywei.Parallel(pipeline_parallel_size=2)}, "cannot serve pipeline_parallel_size=2"),
        ({"tp_size": 2}, "needs a process for each TP rank"),
    ],
)
def test_bad_input_is_named(saved, options, cause):
    with pytest.raises(ValueError, match=cause):
        raywei.prewarm(saved("llama"), **{"for_": "transformers"} | options)


def test_a_miss_names_its_own_model_and_no_other_of_that_architecture(hub, saved, caplog):
    def miss(repo):
        model = raywei.from_pretrained(hf.AutoModelForCausalLM, repo)
        return (failure := raywei.report(model).attempts[0].failure) and failure.message

    old = hub.push("org/llama", saved("llama"))
    raywei.prewarm("org/llama")
    assert miss("org/llama").endswith("for tensors; transformers needs `--for transformers`.")
    hub.push("org/tuned", saved("llama", 1))
    assert miss("org/tuned") is None
    new = hub.push("org/llama", saved("llama", 2))
    assert f"main moved from {old[:7]} to {new[:7]}" in miss("org/llama")
    assert caplog.text.count("raywei has to produce") == 2
