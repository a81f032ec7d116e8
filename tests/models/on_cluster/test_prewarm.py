import json

import diffusers
import pytest
import torch

import raywei
from raywei.common.progress import listening
from testkit.cluster import call, results
from testkit.helpers import cli, published
from tests.models import adapters, test_pipelines, zoo
from tests.models.on_cluster.ranks import load, together


def prewarm(cluster, *arguments):
    done = cli("prewarm", "--address", cluster.address, "--json", *arguments)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, json.loads(done.stdout)


def outcomes(summary):
    return sorted(artifact["outcome"] for result in summary["results"] for artifact in result["artifacts"])


@pytest.mark.slow
def test_the_first_start_of_a_quantised_adapted_model_is_a_hit_on_every_node(cluster, ranks, saved, tmp_path, root):
    llama, lora = saved("llama", 10), adapters.save_peft(tmp_path / "lora")
    options = ["--dtype", "bf16", "--kwarg", "quantization_config=int8", "--kwarg", f"lora={lora}"]
    status, summary = prewarm(cluster, llama, "--for", "transformers", *options, "--kwarg", "lora_scale=0.5")
    assert (status, outcomes(summary), root.exists()) == (0, ["local_production", "remote_import"], False)
    ours = {"lora": lora, "lora_scale": 0.5}
    seen = results([call(rank, load, "llama", llama, ours=ours, **zoo.quantized("llama", "int8")) for rank in ranks])
    assert {(one.report.outcome, one.report.carrier) for one in seen} == {("local_hit", "plasma")}
    listed = cli("ls", "--root", cluster.nodes[1].root).stdout
    assert "bfloat16, Int8WeightOnlyConfig, lora" in listed


@pytest.mark.slow
@pytest.mark.parametrize(("name", "library"), [("llama", "transformers"), ("flux", "diffusers")])
def test_every_node_gets_every_tp_rank(cluster, ranks, saved, name, library):
    report = raywei.prewarm(saved(name, 11), for_=library, parallel=raywei.Parallel(2, ulysses_degree=2))
    assert (report.ok, [len(result.artifacts) for result in report.results]) == (True, [2, 2])
    for actors in (ranks[:2], ranks[1:]):
        seen = together(actors, name, saved(name, 11), "tp")
        assert [(one.report.outcome, one.same) for one in seen] == [("local_hit", True)] * 2


def load_pipeline(folder):
    mapping = {"unet": zoo.quantized("unet", "fp8")["quantization_config"]}
    quantization = diffusers.PipelineQuantizationConfig(quant_mapping=mapping)
    options = {"dtype": torch.bfloat16, "quantization_config": quantization}
    return test_pipelines.outcomes(raywei.from_pretrained(diffusers.StableDiffusionPipeline, folder, **options))


@pytest.mark.slow
def test_a_plan_warms_a_pipeline(cluster, ranks, tmp_path):
    test_pipelines.build(12).save_pretrained(tmp_path / "pipeline")
    kwargs = "{dtype: bfloat16, quantization_config: {unet: fp8}}"
    (tmp_path / "plan.yaml").write_text(f"models: [{{source: pipeline, for: diffusers, kwargs: {kwargs}}}]")
    status, summary = prewarm(cluster, "-f", tmp_path / "plan.yaml")
    assert (status, outcomes(summary)) == (0, ["local_production"] * 3 + ["remote_import"] * 3)
    seen = results([call(rank, load_pipeline, tmp_path / "pipeline") for rank in ranks])
    assert seen == [dict.fromkeys(test_pipelines.MODELS, "local_hit")] * 3


@pytest.mark.slow
def test_a_model_that_cannot_be_cached_fails_with_the_reason(cluster, saved):
    before = [published(node.root) for node in cluster.nodes]
    status, summary = prewarm(
        cluster, saved("llama"), "--for", "transformers", "--class", "LlamaForTokenClassification"
    )
    assert (status, [published(node.root) for node in cluster.nodes]) == (1, before)
    assert "nothing that fits score.bias" in summary["results"][0]["error"]["message"]


def test_a_loader_that_gets_no_gpu_says_so_by_the_deadline(cluster, saved, monkeypatch):
    monkeypatch.setenv("RAYWEI_TIMEOUT_SECONDS", "1")
    monkeypatch.setattr("raywei.prewarming.worker_pool._STARTUP_SECONDS", 1)
    shown = []
    with listening(lambda task: shown.append(task.label)):
        report = raywei.prewarm(saved("llama"), for_="transformers", kwargs={"device_map": "cuda"})
    assert "Starting, once a GPU is free" in shown
    assert "needs a free GPU for each rank, could not be started within 2 s" in report.results[0].failure.message
