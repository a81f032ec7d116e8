"""What a prewarm reads from Serve's YAML, and from engine arguments. None of it needs vLLM."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import raywei
from raywei.prewarming.options import PrewarmOptions
from raywei.prewarming.serve_config import loaders_of, read_serve_config
from raywei.prewarming.worker_pool import WorkerPool
from raywei.settings import read_settings


def model(name, **more):
    return {"model_loading_config": {"model_id": name}, "engine_kwargs": {"load_format": "raywei"}, **more}


def write(path, *configs, **application):
    path.write_text(yaml.safe_dump({"applications": [{"args": {"llm_configs": list(configs)}, **application}]}))
    return str(path)


def test_each_model_that_uses_raywei_gets_its_accelerator_and_environment(tmp_path, caplog):
    (tmp_path / "apart.yaml").write_text(yaml.safe_dump(model("org/apart", accelerator_config={"kind": "cpu"})))
    large = model("org/large", accelerator_type="H100", runtime_env={"env_vars": {"B": "inner"}})
    outer = {"pip": ["raywei"], "env_vars": {"A": "outer", "B": "outer"}}
    path = write(tmp_path / "serve.yaml", large, model("org/plain", engine_kwargs={}), "apart.yaml", runtime_env=outer)
    assert [(found.source, found.gpus, found.accelerator, found.runtime_env) for found in read_serve_config(path)] == [
        ("org/large", 1, "H100", {"pip": ["raywei"], "env_vars": {"A": "outer", "B": "inner"}}),
        ("org/apart", 0, None, outer),
    ]
    assert "leaves out 1 of the models" in caplog.text


@pytest.mark.parametrize(
    ("group", "gpus", "variables"),
    [
        ({"bundles": [{"CPU": 4}]}, 0, {}),
        ({"bundles": [{"CPU": 1}, {"GPU": 2}]}, 1, {}),
        ({"bundle_per_worker": {"GPU": 0.5}}, 0.5, {"VLLM_RAY_PER_WORKER_GPUS": "0.5"}),
    ],
)
def test_a_placement_group_config_decides_the_gpus(tmp_path, group, gpus, variables):
    (found,) = read_serve_config(write(tmp_path / "serve.yaml", model("org/model", placement_group_config=group)))
    assert (found.gpus, found.runtime_env["env_vars"]) == (gpus, variables)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (model("org/plain", engine_kwargs={}), "No model .* has `load_format: raywei`"),
        (model("x", model_loading_config={}), "not a config of Serve LLM.*model_id"),
        (model("x", engine_kwargs={"load_format": "raywei", "tensor_parallel_size": "two"}), "tensor_parallel_size"),
        (model("x", engine_kwargs={"load_format": "raywei", "revision": 1.1}), "revision must be text.*quotes"),
        (model("x", runtime_env={"env_vars": {"VLLM_MLA_DISABLE": 1}}), "value of VLLM_MLA_DISABLE in quotes"),
        (7, "not a config of Serve LLM"),
        ("absent.yaml", "absent.yaml"),
    ],
)
def test_a_bad_config_is_an_error_that_names_the_cause(tmp_path, config, cause):
    with pytest.raises(ValueError, match=cause):
        raywei.prewarm(serve_config=write(tmp_path / "serve.yaml", config))


@pytest.mark.parametrize("source", ["s3://me:hunter22@bucket/m", {"bucket_uri": "pyarrow-s3://me:hunter22@bucket/m/"}])
def test_a_bucket_mirror_is_the_source(tmp_path, source):
    config = model("x", model_loading_config={"model_id": "x", "model_source": source})
    (found,) = read_serve_config(write(tmp_path / "serve.yaml", config))
    assert (found.name, found.source.whole, "hunter22" in repr(found)) == ("x", "s3://me:hunter22@bucket/m", False)


def test_the_example_config_is_valid():
    (found,) = read_serve_config(str(Path(__file__).parents[2] / "examples/serve.yaml"))
    assert (found.source, found.gpus) == ("HuggingFaceTB/SmolLM2-135M-Instruct", 1)


def test_flags_become_engine_arguments():
    wanted = PrewarmOptions("bf16", 2, revision="v1", for_="vllm", kwargs={"quantization": "fp8"})
    assert wanted.task("org/model", "secret").loader.arguments == {
        "dtype": "bfloat16",
        "tensor_parallel_size": 2,
        "revision": "v1",
        "quantization": "fp8",
        "hf_token": "secret",
    }


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"variant": "fp16"}, "vLLM takes no variant"),
        ({"tp_size": 2, "kwargs": {"tensor_parallel_size": 4}}, "tensor_parallel_size is given twice"),
        ({"kwargs": {"model_loader_extra_config": "x"}}, "must be a mapping"),
        ({"kwargs": {"pipeline_parallel_size": 10**9}}, "pipeline_parallel_size must be from 1 to 1,024"),
        ({"serve_config": "serve.yaml"}, "Give one of these"),
    ],
)
def test_bad_arguments_are_errors(options, cause):
    with pytest.raises(ValueError, match=cause):
        raywei.prewarm("org/model", for_="vllm", **options)


def test_the_helper_takes_only_an_llm_config():
    with pytest.raises(ValueError, match=r"takes a ray\.serve\.llm\.LLMConfig"):
        raywei.for_serve(model("org/model"))
    with pytest.raises(raywei.HostWeightError, match=r"what ray\.data\.llm\.build_processor makes"):
        raywei.for_data(model("org/model"))


def test_a_token_reaches_each_engine_that_has_none_of_its_own(tmp_path, monkeypatch):
    configs = model("org/bare"), model("org/own", runtime_env={"env_vars": {"HF_TOKEN": "own"}})
    path = write(tmp_path / "serve.yaml", *configs)
    assert [loader.token for loader in read_serve_config(path, "given")] == ["given", None]
    monkeypatch.setenv("HF_TOKEN", "driver's")
    unset = dict.fromkeys(["runtime_env", "accelerator_type", "accelerator_config", "placement_group_config"])
    assert [loader.token for loader in loaders_of(SimpleNamespace(**unset, **configs[0]), None)] == ["driver's"]


def test_a_runtime_env_that_ray_refuses_is_bad_input():
    pool = WorkerPool(read_settings(), None, "node")
    with pytest.raises(ValueError, match=r"Ray refuses the model's runtime_env.*pip"):
        pool.group(1, {"runtime_env": {"pip": 3}}, "The engine").__enter__()


def test_an_llm_config_alone_is_not_taken_for_a_serve_config_without_raywei(tmp_path):
    (path := tmp_path / "llm.yaml").write_text(yaml.safe_dump(model("org/model")))
    with pytest.raises(ValueError, match="has no `applications:`"):
        raywei.prewarm(serve_config=path)
