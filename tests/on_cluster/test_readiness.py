"""Small files on nodes that cannot reach the Hub, and `--check` across nodes."""

import json
import os
from pathlib import Path
from unittest import mock

import pytest
import torch

import raywei
from raywei.cluster.nodes import alive_nodes
from testkit.cluster import values
from testkit.fake_hub import FakeHub
from testkit.helpers import cli, save


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Only the driver reaches it."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    with FakeHub() as hub, FakeHub.reached_at(hub.url):
        yield hub


def test_every_node_gets_the_small_files_from_one_download_and_the_check_names_one_that_lost_its_artifact(
    cluster, hub, tmp_path
):
    model, tokenizer = (
        save(tmp_path / "model", {"w": torch.rand(64)}, config={"model_type": "llama"}),
        os.urandom(2 << 20),
    )
    (model / "tokenizer.model").write_bytes(tokenizer)
    (model / "banner.png").write_bytes(b"No loader reads this.")
    commit, pool = hub.push("org/ready", model, "v2"), {"revision": "v2", "labels": {"pool": "a"}}
    report = raywei.prewarm("org/ready", **pool)
    assert [(result.failure, result.warning) for result in report.results] == [(None, None)] * 2
    assert sorted(hub.downloads) == ["config.json", "model.safetensors", "tokenizer.model"]
    for node in cluster.nodes[:2]:
        cache = Path(node.root.parent, "hub/hub/models--org--ready")
        assert (cache / "refs/v2").read_text() == commit
        assert (cache / "snapshots" / commit / "tokenizer.model").read_bytes() == tokenizer

    (key,) = (identity.key for identity in report.identities)
    assert cli("evict", key, "--address", cluster.address, "--node", cluster.nodes[1].id).returncode == 0
    flags = ["--revision=v2", "--label=pool=a", "--address", cluster.address, "--json", "--check"]
    done = cli("prewarm", "org/ready", *flags)  # which is offline, as the nodes are
    nodes = json.loads(done.stdout)["models"][0]["nodes"]
    assert (done.returncode, {node["node"]: (node["action"], node["reasons"][-1:]) for node in nodes}) == (
        1,
        {cluster.nodes[0].id: ("nothing", []), cluster.nodes[1].id: ("import", [f"It lacks the artifact {key[:12]}."])},
    )


def test_a_head_with_no_workers_is_not_ready(cluster, tmp_path, name, monkeypatch):
    model, head = save(tmp_path / "model", values(name)), {cluster.head.id: alive_nodes()[cluster.head.id]}
    for module in ("checking", "distribution"):
        monkeypatch.setattr(f"raywei.prewarming.{module}.alive_nodes", lambda: head)
    assert raywei.prewarm(model).ok
    (result,) = raywei.prewarm(model, check=True).results
    assert result.failure.message == "It has no CPU or GPU for a rank, and neither has any other node."


def test_a_nodes_own_scope_and_mode_count_before_the_drivers(add_node, tmp_path, name, monkeypatch):
    with mock.patch.dict(os.environ, RAYWEI_SCOPE="numa", RAYWEI_MODE="disabled"):
        node = add_node(labels={"pool": "own"})
    monkeypatch.setenv("RAYWEI_SCOPE", "node")
    monkeypatch.setenv("RAYWEI_MODE", "required")
    model = save(tmp_path / "model", values(name))
    (result,) = raywei.prewarm(model, labels={"pool": "own"}).results
    assert (result.failure, result.root) == (None, f"{node.root}/numa0")
    (result,) = raywei.prewarm(model, labels={"pool": "own"}, check=True).results
    assert (result.root, "RAYWEI_MODE" in result.failure.message) == (f"{node.root}/numa0", True)
