"""`--dry-run` and `--check` for tensors, on this node alone."""

import os

import pytest
import torch

import raywei
from testkit.helpers import llama, published, save
from tests.commands import command
from tests.prewarming.conftest import save_model
from tests.terminal import invoke, snapshot


def check(*arguments, code):
    (node,) = command("prewarm", "--check", *arguments, code=code)["models"][0]["nodes"]
    return node["reasons"]


def test_a_dry_run_shows_sizes_and_actions_and_changes_nothing(hub, model, tmp_path, root):
    commit = hub.push("org/model", model)
    (plan := tmp_path / "plan.yaml").write_text("models: [org/model, {source: model, dtype: bf16}]")
    before, size = snapshot(tmp_path), (model / "model.safetensors").stat().st_size
    cold = command("prewarm", "-f", plan, "--dry-run")
    assert (cold["ok"], cold["ready"], snapshot(tmp_path), hub.downloads) == (True, False, before, [])
    seen = [(one["commit"], one["source_bytes"], one["nodes"][0]["action"]) for one in cold["models"]]
    assert seen == [(commit, size, "produce"), (None, size, "produce")]
    said = command("prewarm", "-f", plan, "--dry-run", "--text")
    assert f"org/model, at {commit[:7]}, {size} B of weights: One node would read it" in said

    assert raywei.prewarm(plan=plan).ok
    warm = command("prewarm", "-f", plan, "--dry-run")
    assert [one["nodes"][0]["action"] for one in warm["models"]] == ["nothing"] * 2
    assert sorted(key for one in warm["models"] for key in one["nodes"][0]["keys"]) == published(root)

    hub.push("org/model", save_model(model, 2.0))
    before = snapshot(tmp_path)
    moved = command("prewarm", "-f", plan, "--dry-run")
    assert ([one["nodes"][0]["action"] for one in moved["models"]], snapshot(tmp_path)) == (["produce"] * 2, before)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["org/absent"], "neither a local path nor a model on the Hub"),
        (["org/llama", "--revision", "v9"], "has no branch, tag or commit 'v9'"),
        (["org/llama", "--tp", "7"], "7"),
        (["org/bare", "--for", "vllm"], "has no config.json"),
        (["raywei://absent"], "Nothing is published"),
    ],
)
def test_a_dry_run_refuses_what_a_prewarm_would(hub, tmp_path, arguments, cause):
    tensors, config = llama()
    hub.push("org/llama", save(tmp_path / "llama", tensors, config=config))
    hub.push("org/bare", save(tmp_path / "bare", {"w": torch.ones(1)}))
    assert cause in command("prewarm", *arguments, "--dry-run", code=2)["models"][0]["error"]["message"]


@pytest.mark.parametrize("places", [["."], ["unet"], ["unet", "."]])
def test_a_pipelines_weights_are_in_its_subfolders_or_else_beside_its_index(hub, tmp_path, places):
    for number, place in enumerate(places):
        save(tmp_path / "pipeline" / place, {"w": torch.ones(8 + 100 * number)})
    (tmp_path / "pipeline/model_index.json").write_text('{"_class_name": "DDPMPipeline"}')
    hub.push("org/pipeline", tmp_path / "pipeline")
    (found,) = command("prewarm", "org/pipeline", "--for", "diffusers", "--dry-run")["models"]
    assert found["source_bytes"] == (tmp_path / "pipeline" / places[0] / "model.safetensors").stat().st_size


def test_the_check_refuses_an_ambiguous_key(model, root):
    (key,) = (identity.key for identity in raywei.prewarm(model).identities)
    (root / "artifacts" / (key[:8] + "f" * 56)).mkdir()
    assert "begins 2 keys" in command("prewarm", "--check", "--key", key[:8], code=2)["error"]["message"]
    assert check("--key", key, code=0) == []


def test_the_check_names_what_is_missing(hub, model, root, tmp_path):
    old = hub.push("org/model", model)
    (key,) = (identity.key for identity in raywei.prewarm("org/model").identities)
    assert check("org/model", code=0) == check("--key", key[:8], code=0) == check("--all", code=0) == []
    assert check("org/model", "--pin", code=1) == [f"It has not pinned the artifact {key[:12]}."]
    assert "It lacks the artifact" in check("org/model", "--dtype", "bf16", code=1)[0]
    assert check("--key", "0123abcd", code=1) == ["It lacks the artifact 0123abcd."]

    (cache := tmp_path / "hub-cache/models--org--model").joinpath("refs/main").unlink()
    assert check("org/model", code=1) == [f"Its Hub cache does not have main of org/model at {old[:7]}."]
    (cache / "snapshots" / old / "tokenizer.json").unlink()
    assert check("org/model", code=1) == ["It lacks tokenizer.json of org/model."]
    assert raywei.prewarm("org/model").ok

    os.chmod(payload := next(root.glob("artifacts/*/*.safetensors")), 0o600)
    os.truncate(payload, 10)
    assert "is not usable" in check("org/model", code=1)[0]


def test_a_version_is_checked_by_its_current_number(model):
    raywei.publish("policy", model)
    assert raywei.prewarm("raywei://policy", dtype="bf16").ok
    assert check("raywei://policy", "--dtype", "bf16", code=0) == []
    raywei.publish("policy", save_model(model, 2.0))
    assert "It lacks the artifact" in check("raywei://policy", "--dtype", "bf16", code=1)[0]


def test_the_check_fails_with_no_cluster_though_this_node_is_warm(model, monkeypatch):
    assert raywei.prewarm(model).ok
    for head, cause in ((None, "No Ray cluster was found"), ("127.0.0.1:1", "head at 127.0.0.1:1 does not answer")):
        monkeypatch.setattr("raywei.cluster.ray_private.default_address", lambda head=head: head)
        done = invoke("prewarm", model, "--check")
        assert (done.exit_code, cause in done.stderr) == (1, True)


@pytest.mark.parametrize("flags", [["--check", "--dry-run"], ["--dry-run", "--watch"]])
def test_flags_that_contradict_each_other_are_refused(model, flags):
    assert "alone" in command("prewarm", model, *flags, code=2)["error"]["message"]


def test_small_files_that_cannot_be_had_are_a_warning_and_fail_the_check(hub, model, caplog, monkeypatch):
    hub.push("org/model", model)
    raywei.load("org/model").close()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (result,) = raywei.prewarm("org/model").results
    assert (result.failure, "lacks the config and tokenizer of org/model" in caplog.text) == (None, True)
    assert "tokenizer.json" in check("org/model", code=1)[0]


def test_a_branch_that_moves_to_a_commit_without_weights_fails_the_check(hub, model):
    old = hub.push("org/model", model)
    assert raywei.prewarm("org/model").ok
    (model / "model.safetensors").unlink()
    new = hub.push("org/model", model)
    assert check("org/model", code=2) == [f"main of org/model moved from {old[:7]} to {new[:7]}."]


def test_a_check_of_all_artifacts_means_those_of_the_nodes_and_fails_with_none(model, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYWEI_REMOTE", str(tmp_path / "remote"))
    assert raywei.prewarm(model, dtype="bf16", push=True, root=tmp_path / "another").ok
    assert "No node has any artifact" in command("prewarm", "--all", "--check", "--text", code=1)
    assert raywei.prewarm(model).ok
    assert check("--all", code=0) == []


def test_a_check_in_python_does_not_take_this_node_for_the_cluster_in_ray_address(model, monkeypatch):
    assert raywei.prewarm(model).ok
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    with pytest.raises(raywei.HostWeightError, match="has not joined"):
        raywei.prewarm(model, check=True)


@pytest.mark.parametrize("revision", ["1.10", "2025-01-09", "0123456"])
def test_a_revision_in_a_kwarg_stays_text(hub, model, revision):
    commit = hub.push("org/model", model, revision)
    found = command("prewarm", "org/model", "--for=vllm", f"--kwarg=revision={revision}", "--dry-run")
    assert found["models"][0]["commit"] == commit


def test_a_check_that_may_not_ask_the_hub_says_that_the_branch_may_have_moved(hub, model, caplog, monkeypatch):
    commit = hub.push("org/model", model)
    assert raywei.prewarm("org/model").ok
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert (raywei.prewarm("org/model", revision=commit, check=True).results[0].failure, caplog.text) == (None, "")
    assert raywei.prewarm("org/model", check=True).ok
    assert "HF_HUB_OFFLINE is set, so each node is judged by the commit of org/model" in caplog.text
