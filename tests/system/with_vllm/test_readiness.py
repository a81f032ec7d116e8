"""Two nodes that share no cache are prewarmed for vLLM. Engines then start without the Hub, and `--check` follows."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import requests
import torch
import yaml
from safetensors.torch import load_file, save_file

import raywei
from testkit.cluster import started
from testkit.fake_hub import FakeHub
from testkit.helpers import cli
from testkit.tiny_llm import save_fine_tune
from testkit.vllm_engine import ARGUMENTS
from testkit.vllm_process import SERVE_VERSION, environment, import_from_here

pytestmark = [pytest.mark.timeout(900), pytest.mark.slow("without the Hub")]

REPO = "org/tiny"
ENGINE = ARGUMENTS | {"load_format": "raywei", "worker_extension_cls": "testkit.vllm_hashes.RecordingHashes"}
ENGINE |= {"max_model_len": 4096}  # or vLLM would cut the default batch size down to it
REQUEST = {"model": REPO, "prompt": "w1 w2 w3", "temperature": 0, "max_tokens": 6, "ignore_eos": True}


def save_model(folder, seed):
    """Like the small Qwen3 models, it says that its embeddings are tied and has a head. vLLM asks the Hub for that."""
    save_fine_tune(folder, seed, tie_word_embeddings=True)
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = torch.randn_like(tensors["model.embed_tokens.weight"])
    save_file(tensors, folder / "model.safetensors")
    return folder


def llm_config(**changes):
    config = {"model_loading_config": {"model_id": REPO}, "accelerator_config": {"kind": "cpu"}}
    return config | {"engine_kwargs": ENGINE, "log_engine_metrics": False} | changes


class Site(NamedTuple):
    folder: Path
    cluster: object
    hub: FakeHub

    def variables_of(self, name):
        (home := self.folder / name).mkdir(exist_ok=True)
        own = {"XDG_CACHE_HOME": f"{home}/cache", "HF_HOME": f"{home}/hub", "RAYWEI_ROOT": f"{home}/store"}
        return environment(SERVE_VERSION, home) | own

    def prewarm(self, *arguments, **changes):
        application = {"args": {"llm_configs": [llm_config(**changes)]}}
        (path := self.folder / "serve.yaml").write_text(yaml.safe_dump({"applications": [application]}))
        done = cli("prewarm", "--serve-config", path, "--address", self.cluster.address, "--json", *arguments)
        assert "Traceback" not in done.stderr, done.stderr
        return done.returncode, json.loads(done.stdout)

    def check(self, **changes):
        """Returns the exit code, and each node's reasons."""
        code, result = self.prewarm("--check", **changes)
        return code, {Path(node["root"]).parent.name: node["reasons"] for node in result["models"][0]["nodes"]}

    def engines(self):
        return [json.loads(path.read_text()) for path in sorted((self.folder / "hashes").iterdir())]

    @contextlib.contextmanager
    def hub_stopped(self):
        """Connections to its port are refused."""
        self.hub.shutdown()
        self.hub.server_close()
        try:
            yield
        finally:
            self.hub.listen_again()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("site")).joinpath("hashes").mkdir()
    with FakeHub() as hub, pytest.MonkeyPatch.context() as patch:
        hub.push(REPO, save_model(folder / "first", 1))
        site = Site(folder, None, hub)
        import_from_here(patch)
        shared = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HASHES": f"{folder}/hashes"}
        with mock.patch.dict(os.environ, site.variables_of("head") | shared), started(folder) as cluster:
            for name in "ab":
                with mock.patch.dict(os.environ, site.variables_of(name)):
                    (kernel := Path(os.environ["TRITON_CACHE_DIR"], name)).parent.mkdir()
                    kernel.write_text("An eager engine compiles nothing.")
                    cluster.add(name, num_cpus=2, resources={f"on_{name}": 1})
            yield site._replace(cluster=cluster)


@pytest.fixture(scope="module")
def importer(site):
    """The name of the node that has never had the checkpoint."""
    code, result = site.prewarm()
    assert code == 0, json.dumps(result)
    by_outcome = {one["artifacts"][0]["outcome"]: Path(one["root"]).parent.name for one in result["results"]}
    assert by_outcome.keys() == {"local_production", "remote_import"}
    assert not [*(site.folder / by_outcome["remote_import"] / "hub").rglob("*.safetensors")]
    return by_outcome["remote_import"]


def require_hit(site, importer, answer):
    made, *_, last = site.engines()
    assert (last["outcome"], last["root"]) == ("local_hit", f"{site.folder}/{importer}/store")
    assert (last["factors"], last["batch"]) == (made["factors"], 2048)
    assert (made["path"], last["path"].startswith(f"{site.folder}/{importer}/hub")) == (REPO, True)
    assert sorted(os.listdir(site.folder / importer / "triton")) == ["a", "b"]
    assert len(answer["choices"][0]["text"].split()) == 6, answer


@pytest.mark.parametrize("offline", ["0", "1"])
def test_vllm_serve_answers_without_the_hub_on_the_node_that_imported(site, importer, offline):
    from testkit.serve_llm import eventually

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = [f"--{name}={json.dumps(one) if isinstance(one, dict) else one}" for name, one in ENGINE.items()]
    flags = [flag.removesuffix("=True") for flag in flags]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", REPO, "--host=127.0.0.1", f"--port={port}"]
    env, log = os.environ | site.variables_of(importer) | {"HF_HUB_OFFLINE": offline}, site.folder / "serve.log"

    def ask():
        assert server.poll() is None, log.read_text()[-8000:]
        with contextlib.suppress(requests.ConnectionError):
            body = {name: value for name, value in REQUEST.items() if name != "model"}
            return requests.post(f"http://127.0.0.1:{port}/v1/completions", json=body, timeout=120).json()

    with (
        site.hub_stopped(),
        log.open("w") as out,
        subprocess.Popen([*command, *flags], env=env, stdout=out, stderr=out) as server,
    ):
        try:
            require_hit(site, importer, eventually(ask, "vllm serve"))
        finally:
            server.terminate()


@pytest.mark.parametrize("offline", ["0", "1"])
def test_a_serve_replica_answers_without_the_hub_on_the_node_that_imported(site, importer, offline):
    from ray import serve
    from ray.serve.llm import LLMConfig, build_openai_app

    from testkit.serve_llm import serving

    there = {"bundles": [{"CPU": 1, f"on_{importer}": 0.1}]}
    variables = {"env_vars": {"HF_HUB_OFFLINE": offline}}
    config = raywei.for_serve(LLMConfig(**llm_config(placement_group_config=there, runtime_env=variables)))
    ingress = {"ray_actor_options": {"num_cpus": 0}, "autoscaling_config": {"min_replicas": 1, "initial_replicas": 1}}
    with site.hub_stopped(), serving(site.folder, site.cluster.address) as application:
        serve.run(build_openai_app({"llm_configs": [config], "ingress_deployment_config": ingress}))
        require_hit(site, importer, requests.post(application._url, json=REQUEST, timeout=120).json())
        assert raywei.prewarm(config, check=True).ok


def test_the_check_follows_an_eviction_and_a_branch_and_a_second_prewarm_starts_no_engine(site, importer):
    from ray.serve.llm import LLMConfig

    config, other = LLMConfig(**llm_config()), "b" if importer == "a" else "a"
    engines = len(site.engines())
    assert site.check() == (0, {"a": [], "b": []})

    (row,) = [
        row
        for row in json.loads(cli("ls", "--root", site.folder / importer / "store", "--json").stdout)["artifacts"]
        if row["name"] == REPO
    ]
    assert cli("evict", row["key"], "--local", "--root", site.folder / importer / "store").returncode == 0
    assert site.check() == (1, {other: [], importer: [f"It lacks the artifact {row['key'][:12]}."]})
    report = raywei.prewarm(config)
    assert sorted(result.artifacts[0].outcome for result in report.results) == ["local_hit", "remote_import"]
    assert (len(site.engines()), raywei.prewarm(config, check=True).ok) == (engines, True)

    old, new = site.hub.refs[REPO, "main"], site.hub.push(REPO, save_model(site.folder / "second", 2))
    try:
        moved = [f"main of {REPO} moved from {old[:7]} to {new[:7]}."]
        assert site.check() == (1, {"a": moved, "b": moved})
    finally:
        site.hub.refs[REPO, "main"] = old


def test_the_check_fails_with_the_head_down(site, importer):
    """It ends the cluster, so it comes last."""
    site.cluster.head.raylet.kill_gcs_server()
    code, result = site.prewarm("--check")
    assert (code, f"Cannot join the Ray cluster at {site.cluster.address}" in result["error"]["message"]) == (1, True)
