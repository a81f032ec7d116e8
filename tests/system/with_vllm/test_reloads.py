"""Reloads in real engines, by `collective_rpc`. `without_engine/check_reloads.py` has the cases of one rank."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

import pytest
import requests
from safetensors.torch import load_file, save_file

import raywei
from raywei.cluster.connection import embedded_ray
from testkit.helpers import OBJECT_STORE_BYTES, eventually
from testkit.s3 import BUCKET, Relay
from testkit.vllm_engine import ARGUMENTS
from testkit.vllm_process import RAYWEI, environment, run_engines
from tests.system.with_vllm.checkpoints import save_moe, save_qwen3, save_tokenizer

pytestmark = pytest.mark.timeout(1000)

SLOW = pytest.mark.slow
LAYOUTS = [
    pytest.param(("0.35", "processed"), id="0.35, processed"),
    pytest.param(("0.35", "raw"), id="0.35, raw", marks=SLOW("reloads, raw")),
    pytest.param(("0.34", "processed"), id="0.34, processed", marks=SLOW("reloads, 0.34")),
    pytest.param(("0.34", "raw"), id="0.34, raw", marks=SLOW("reloads, 0.34, raw")),
]


def ours(**options):
    return RAYWEI | {"model_loader_extra_config": {"compile_cache": False} | options}


def reload_engines(version, scratch, engines, **variables):
    return run_engines(version, scratch, engines, module="testkit.vllm_reloads", **variables)


def resave(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors")


@pytest.fixture(scope="module", params=LAYOUTS)
def split(request, tmp_path_factory):
    """Engines with TP=2. The `raw` ones are MoE models, with expert parallelism."""
    (version, stage), scratch = request.param, tmp_path_factory.mktemp("split")
    if stage == "raw":
        old, new, bad = (save_moe(scratch / name) | {"enable_expert_parallel": True} for name in ("old", "new", "bad"))
        resave(new["model"], lambda tensors: {name: tensor.flip(0) for name, tensor in tensors.items()})
    else:
        old, new, bad = (save_qwen3(scratch / name, seed) for seed, name in enumerate(("old", "new", "bad")))
    lacking = "experts.3.down_proj" if stage == "raw" else "layers.1.mlp.down_proj"  # the first only on rank 1
    resave(bad["model"], lambda tensors: {name: tensor for name, tensor in tensors.items() if lacking not in name})
    steps = {
        "miss": {"source": new["model"]},
        "spoilt": {"spoilt": True},
        "lacking": {"source": bad["model"]},
        "absent": {"source": scratch / "absent"},
        "undone": {"source": old["model"], "failing": [0, 1]},
        "hit": {"source": old["model"]},
        "lost": {"source": new["model"], "failing": [1, 2]},
    }
    split = {"tensor_parallel_size": 2}
    engines = {"fresh": new | split | ours(root=scratch / "fresh"), "old": old | split | ours() | {"steps": steps}}
    seen = reload_engines(version, scratch, engines)
    return seen["old"] | {"fresh": seen["fresh"]["start"], "scratch": scratch, "stage": stage}


def of_ranks(step, name):
    return [rank[name] for rank in step["ranks"]]


def assert_serves(step, fresh, outcome):
    assert (step["tokens"], of_ranks(step, "weights")) == (fresh["tokens"], of_ranks(fresh, "weights"))
    assert [rank["key"] for rank in step["serving"]] == of_ranks(step, "key") == of_ranks(fresh, "key")
    assert set(of_ranks(step, "outcome")) == {outcome}
    assert of_ranks(step, "shared") == of_ranks(fresh, "shared")


def digests(root):
    return {
        path.parent.name: json.loads(path.read_text())["artifact_content_sha256"]
        for path in root.glob("artifacts/*/manifest.json")
    }


def test_a_miss_publishes_the_artifacts_of_a_fresh_start_and_nothing_else(split):
    assert_serves(split["miss"], split["fresh"], "local_production")
    assert split["miss"]["tokens"] != split["start"]["tokens"]
    assert set(of_ranks(split["miss"], "stage")) == {split["stage"]}
    stored, fresh = (digests(split["scratch"] / name) for name in ("store", "fresh"))
    assert (len(fresh), len(stored), fresh.items() <= stored.items()) == (2, 4, True)


def test_a_check_gives_each_ranks_key(split):
    for name, is_cached in (("miss", False), ("hit", True)):
        served = [{"source": r["source"], "key": r["key"], "cached": is_cached} for r in split[name]["serving"]]
        assert split[name]["checked"] == served


def test_hits_bring_back_spoilt_weights_and_earlier_ones(split):
    assert_serves(split["spoilt"], split["fresh"], "local_hit")
    assert_serves(split["hit"], split["start"], "local_hit")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("lacking", "lacks all or part"), ("absent", "does not exist"), ("undone", "lost. The old weights are back")],
)
def test_after_a_failure_the_caller_has_its_cause_and_all_ranks_serve_what_they_did(split, name, cause):
    assert cause in split[name]["error"]
    assert_serves(split[name], split["fresh"], "local_hit")


def test_an_engine_whose_rank_cannot_go_back_gives_no_answer(split):
    assert "The engine ends" in split["lost"]["error"]
    assert "A reload failed" in split["lost"]["tokens"]
    assert [rank["source"] for rank in split["lost"]["serving"]] == [None, None]


def test_on_ray_an_engine_starts_from_a_name_and_downloads_a_bucket_once(tmp_path, s3):
    old, new = save_qwen3(tmp_path / "old", 0), save_qwen3(tmp_path / "new", 1)
    s3.upload(new["model"], "reloaded")
    with Relay(s3) as relay, embedded_ray(num_cpus=1, object_store_memory=OBJECT_STORE_BYTES) as address:
        uri = s3.uri("reloaded", port=relay.port)
        for checkpoint in (new, old):
            raywei.publish("policy", str(checkpoint["model"]))
        steps = {"miss": {"source": uri}, "version": {"source": "raywei://policy@1"}, "hit": {"source": uri}}
        engines = {"named": old | {"model": "raywei://policy", "steps": steps} | ours()}
        variables = s3.variables | {"XDG_CACHE_HOME": f"{tmp_path}/cache", "RAYWEI_ENGINE_ADDRESS": address}
        seen = reload_engines("0.35", tmp_path, engines, **variables)["named"]
    assert [step["connected"] for step in seen.values()] == [[False], [True], [True], [True]]
    sources = [step["serving"][0]["source"] for step in seen.values()]
    assert sources == ["raywei://policy@2", f"s3://{BUCKET}/reloaded", "raywei://policy@1", f"s3://{BUCKET}/reloaded"]
    assert seen["start"]["tokens"] != seen["miss"]["tokens"] == seen["version"]["tokens"]
    assert_serves(seen["hit"], seen["miss"], "local_hit")
    assert {(step["ranks"][0]["carrier"], step["ranks"][0]["shared"]) for step in seen.values()} == {("plasma", 1)}
    assert 1 <= relay.sent / (new["model"] / "model.safetensors").stat().st_size < 1.1
    assert not [*tmp_path.glob("cache/**/*.safetensors")]


@pytest.mark.slow
def test_vllm_serve_starts_from_a_name_with_its_tokenizer_and_reloads_over_http(tmp_path):
    for seed in (0, 1):
        save_tokenizer(save_qwen3(tmp_path / str(seed), seed)["model"], [f"w{number}" for number in range(64)])
        raywei.publish("policy", str(tmp_path / str(seed)))
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{(port := free.getsockname()[1])}"

    def post(path, **body):
        return requests.post(f"{url}/{path}", json=body, timeout=120).json()

    def text():
        requests.post(f"{url}/reset_prefix_cache", timeout=120).raise_for_status()
        return post("v1/completions", model="raywei://policy", prompt="w7", temperature=0)["choices"][0]["text"]

    def is_up():
        assert server.poll() is None
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(f"{url}/health", timeout=120).ok

    flags = [f"--{name}={json.dumps(value).strip(chr(34))}" for name, value in ARGUMENTS.items() if value is not True]
    flags += ["--enforce-eager", "--load-format=raywei", "--host=127.0.0.1", f"--port={port}"]
    variables = environment("0.35", tmp_path) | {"VLLM_SERVER_DEV_MODE": "1", "XDG_CACHE_HOME": f"{tmp_path}/cache"}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", "raywei://policy", *flags]
    with subprocess.Popen(command, env=os.environ | variables, start_new_session=True) as server:
        try:
            eventually(is_up, 600)
            assert post("collective_rpc", method="raywei_serving")["results"][0]["source"] == "raywei://policy@2"
            texts = [text()]
            for number in (1, 2):
                body = {"method": "reload_weights", "kwargs": {"weights_path": f"raywei://policy@{number}"}}
                requests.post(f"{url}/collective_rpc", json=body, timeout=120).raise_for_status()
                texts.append(text())
        finally:
            os.killpg(server.pid, signal.SIGKILL)
    assert texts[0] == texts[2] != texts[1]
