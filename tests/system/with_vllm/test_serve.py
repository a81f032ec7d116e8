"""The real `ray.serve.llm` and `ray.data.llm` on a bucket mirror, and prewarms that start engines in Ray actors."""

import json
import os
import re
import shutil
import socket
from pathlib import Path
from unittest import mock

import pytest
import ray
import requests
import yaml
from huggingface_hub import hf_hub_download

import raywei
from examples.batch_inference import QUESTIONS, answer
from raywei.cluster.connection import embedded_ray
from raywei.cluster.kv import RayKVStore
from testkit.helpers import SMOLLM, cli
from testkit.s3 import BUCKET
from testkit.vllm_engine import ARGUMENTS
from testkit.vllm_process import RAYWEI, SERVE_VERSION, environment, import_from_here, run_engines
from tests.system.with_vllm.checkpoints import save_eagle, save_moe

pytestmark = pytest.mark.timeout(900)

CACHED = f"models--{SMOLLM.replace('/', '--')}"


@pytest.fixture
def address(tmp_path, root, monkeypatch, s3):
    s3.upload(os.path.dirname(hf_hub_download(SMOLLM, "config.json")), "smol")
    variables = environment(SERVE_VERSION, tmp_path) | s3.variables
    shutil.copytree(Path(hf_hub_download(SMOLLM, "config.json")).parents[2], tmp_path / "hub" / CACHED, symlinks=True)
    variables |= {"HF_HUB_CACHE": f"{tmp_path}/hub", "XDG_CACHE_HOME": f"{tmp_path}/cache"}
    import_from_here(monkeypatch)
    with mock.patch.dict(os.environ, variables), embedded_ray(num_cpus=8, object_store_memory=2 << 30) as address:
        yield address


def test_a_deployment_of_a_mirror_answers_from_a_plasma_hit_after_a_prewarm_of_its_original(address, tmp_path, root):
    from ray import serve
    from ray.serve.llm import LLMConfig, build_openai_app

    config = {
        "model_loading_config": {"model_id": "smol", "model_source": SMOLLM},
        "accelerator_config": {"kind": "cpu"},
        "engine_kwargs": ARGUMENTS,
        "log_engine_metrics": False,
    }
    application = {"import_path": "ray.serve.llm:build_openai_app"}
    application["args"] = {"llm_configs": [config | {"engine_kwargs": ARGUMENTS | RAYWEI}]}
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump({"applications": [application]}))
    done = cli("prewarm", "--serve-config", tmp_path / "serve.yaml", "--address", address, "--json")
    assert done.returncode == 0, done.stderr
    (weights,) = json.loads(done.stdout)["results"][0]["artifacts"]
    assert (weights["outcome"], weights["carrier"]) == ("local_production", "plasma")
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}
    assert not RayKVStore().items("engine/")

    # Without the prefix, Serve's own client is boto3.
    config["model_loading_config"]["model_source"] = {"bucket_uri": f"pyarrow-s3://{BUCKET}/smol"}
    named = {"callback_class": "raywei.integrations.vllm.mirror.MirrorCallback"}  # as a YAML config has it
    assert raywei.for_serve(LLMConfig(**config, callback_config=named)).callback_config.callback_class in named.values()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    try:
        serve.run(build_openai_app({"llm_configs": [raywei.for_serve(LLMConfig(**config), mode="required")]}))
        question = [{"role": "user", "content": "What is the capital of France?"}]
        body = {"model": "smol", "messages": question, "temperature": 0, "max_tokens": 8}
        reply = requests.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=body, timeout=120).json()
        assert "Paris" in reply["choices"][0]["message"]["content"]
        (domain,) = json.loads(cli("status", "--address", address, "--json").stdout)["domains"]
    finally:
        serve.shutdown()
    assert [artifact["key"] for artifact in domain["artifacts"]] == [weights["key"]]
    assert [(lease["key"], lease["carrier"]) for lease in domain["leases"]] == [(weights["key"], "plasma")]
    assert list(tmp_path.glob("hub/models--smol/snapshots/*/config.json"))
    assert [*tmp_path.glob("hub/models--smol/**/*.safetensors"), *tmp_path.glob("cache/**/*.safetensors")] == []


@pytest.mark.slow
def test_a_batch_job_keeps_no_copy_of_a_buckets_weights_and_the_next_one_hits(address, tmp_path, monkeypatch):
    def outcomes_after(model, **arguments):
        on_cpu = {"placement_group_config": {"bundles": [{"CPU": 1, "GPU": 0}]}, "log_engine_metrics": False}
        france, japan = map(answer(QUESTIONS, model, engine_kwargs=ARGUMENTS | arguments, **on_cpu).get, QUESTIONS)
        assert ("Paris" in france, "Tokyo" in japan) == (True, True)
        logs = Path(os.environ["RAY_TMPDIR"]).glob("ray/session_latest/logs/worker-*.out")
        return sorted(found for log in logs for found in re.findall(r"raywei: (\w+ on \w+)", log.read_text()))

    assert outcomes_after(f"pyarrow-s3://{BUCKET}/smol") == ["local_production on plasma"]
    monkeypatch.setattr(raywei, "for_data", lambda processor: processor)  # a Hub id needs only the load format
    assert outcomes_after(SMOLLM, **RAYWEI) == ["local_hit on plasma", "local_production on plasma"]
    assert list(tmp_path.glob("hub/models--pyarrow*/snapshots/*/tokenizer.json"))
    assert [*tmp_path.glob("hub/models--pyarrow*/**/*.safetensors"), *tmp_path.glob("cache/**/*.safetensors")] == []


@pytest.mark.slow
@pytest.mark.parametrize("has_ep", [True, False], ids=["EP and a draft", "experts split by TP"])
def test_every_dp_rank_of_a_moe_replica_hits_after_a_prewarm(address, tmp_path, has_ep):
    split = save_moe(tmp_path / "moe", vocab_size=64) | {"data_parallel_size": 2}
    if has_ep:
        split |= {"enable_expert_parallel": True, "speculative_config": save_eagle(tmp_path / "eagle", 0)}
    arguments = {name: value for name, value in (ARGUMENTS | split).items() if name != "model"}
    (result,) = raywei.prewarm(split["model"], for_="vllm", kwargs=arguments).results
    assert result.failure is None
    assert [artifact.outcome for artifact in result.artifacts] == ["local_production"] * (4 if has_ep else 2)
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}

    seen = run_engines(SERVE_VERSION, tmp_path, {"default": split, "warm": split | RAYWEI})
    default, warm = (seen[name]["ranks"] + seen[name]["drafts"] for name in ("default", "warm"))
    assert {(model["outcome"], model["key"]) for model in warm} == {
        ("local_hit", one.identity.key) for one in result.artifacts
    }
    assert [model["weights"] for model in warm] == [model["weights"] for model in default]
    assert default[0]["weights"] != default[1]["weights"]
