import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import ray
import torch

import raywei
from raywei.admin.status import describe_domain
from raywei.store import locks
from testkit.cluster import call, results
from testkit.fake_hub import FakeHub
from testkit.helpers import assert_same, cli, eventually, leftovers, published, save
from tests.checkpoint.test_tensor_parallel import llama_shard
from tests.on_cluster.test_peers import load, unique_llama


@pytest.fixture
def model(tmp_path, name):
    tensors, config = unique_llama(name)
    return save(tmp_path / "model", tensors, config=config)


def prewarm(cluster, *arguments, **options):
    done = cli("prewarm", "--address", cluster.address, "--json", *arguments, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done, json.loads(done.stdout).get("results")


def start_prewarm(cluster, *arguments):
    command = [sys.executable, "-m", "raywei.cli", "prewarm", "--address", cluster.address, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def artifact_on(node, key):
    return next((a for a in describe_domain(str(node.root))["artifacts"] if a["key"] == key), {})


def test_every_node_is_warmed_in_its_own_root_and_a_broken_one_stops_no_other(cluster, ranks, add_node, model, root):
    broken = add_node(root="/proc/none")
    done, nodes = prewarm(cluster, model.name, "--tp", 2, cwd=model.parent)
    by_node = {result["node"]: result for result in nodes}
    assert (done.returncode, by_node.pop(broken.id)["error"]["code"]) == (1, "domain_unavailable")
    assert {node: result["root"] for node, result in by_node.items()} == {n.id: str(n.root) for n in cluster.nodes[:4]}
    outcomes = sorted({(a["outcome"], a["carrier"]) for a in result["artifacts"]}.pop() for result in by_node.values())
    assert outcomes == [("local_production", "plasma")] + [("remote_import", "plasma")] * 3
    assert (done.stderr.count("is warm after"), done.stderr.count("failed: ")) == (4, 1)
    assert not root.exists()
    seen = results([call(rank, load, model, tp_size=2, tp_rank=1) for rank in ranks])
    assert {found[:2] for found in seen} == {("local_hit", "plasma")}

    status = json.loads(cli("status", "--address", cluster.address, "--json").stdout)
    key = nodes[-1]["artifacts"][0]["key"] if nodes[-1]["artifacts"] else nodes[0]["artifacts"][0]["key"]
    named = {d["root"] for d in status["domains"] for a in d["artifacts"] if (a["key"], a["name"]) == (key, str(model))}
    assert (named, status["problems"]) == ({str(node.root) for node in cluster.nodes[:4]}, [])


def test_a_plan_chooses_nodes_and_a_key_needs_no_checkpoint(cluster, model, tmp_path):
    other = save(tmp_path / "other", {"w": torch.rand(10)})
    (tmp_path / "plan.yaml").write_text(
        "models:\n"
        "- {source: model, dtype: bf16, nodes: {labels: {pool: a}, resources: {slot: 2}}}\n"
        "- {source: other, nodes: {resources: {slot: 4}}}\n"
        "- {source: other, nodes: {labels: {pool: none}}}\n"
    )
    done, found = prewarm(cluster, "-f", tmp_path / "plan.yaml")
    assert [(r["model"], r["node"]) for r in found] == [
        (str(model), cluster.nodes[1].id),
        (str(other), cluster.nodes[3].id),
        (str(other), None),
    ]
    assert (done.returncode, found[2]["error"]["message"]) == (1, "No node has the label pool=none.")

    shutil.rmtree(model)
    key = found[0]["artifacts"][0]["key"]
    text = cli("prewarm", "--address", cluster.address, "--key", key[:12], "--label", "pool=b", "--resource", "slot=4")
    assert (text.returncode, "imported" in text.stdout, "1 model on 1 node" in text.stdout) == (0, True, True)
    assert artifact_on(cluster.nodes[3], key)["name"] == str(model)


def test_nodes_that_cannot_reach_the_hub_are_warmed_through_the_driver_and_then_load_offline(
    cluster, ranks, model, tmp_path, name, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    with FakeHub() as hub, FakeHub.reached_at(hub.url):
        hub.push("org/gated", model)
        hub.gated.add("org/gated")
        report = raywei.prewarm("org/gated", tp_size=2, token="secret", labels={"pool": "b"})
        hub.shutdown()
    assert (report.ok, len(report.results), hub.downloads.count("model.safetensors")) == (True, 2, 1)
    outcome, _, shard = results(call(ranks[3], load, "org/gated", tp_size=2, tp_rank=1))
    assert outcome == "local_hit"
    assert_same(shard, llama_shard(unique_llama(name)[0], 2, 1, kv_heads=8))


@pytest.mark.slow
def test_a_pin_outlasts_pressure_and_down_keeps_the_files(cluster, ranks, tmp_path):
    node, only = cluster.nodes[3], {"resources": {"slot": 4}}
    big, other = (save(tmp_path / folder, {"w": torch.rand(30 << 18)}) for folder in "ab")  # two do not fit
    (identity,) = raywei.prewarm(big, pin=True, **only).identities
    assert results(call(ranks[3], load, other))[1] == "file"
    refused = raywei.prewarm(other, pin=True, **only)
    assert (refused.ok, "cannot be pinned" in refused.results[0].failure.message) == (False, True)

    before = published(node.root)
    assert json.loads(cli("down", "--address", cluster.address, "--json").stdout)["ended"]
    eventually(lambda: not any(describe_domain(str(n.root))["coordinators"] for n in cluster.nodes))
    status = json.loads(cli("status", "--address", cluster.address, "--json").stdout)
    (domain,) = [domain for domain in status["domains"] if domain["nodes"] == [node.id]]
    assert (domain["coordinators"], published(node.root)) == ([], before)

    node.ask_coordinator("sent")  # the next coordinator stages what is pinned, unasked
    eventually(lambda: artifact_on(node, identity.key)["in_plasma"])
    assert raywei.prewarm(keys=[identity.key], pin=False, **only).ok
    assert results(call(ranks[3], load, other))[1] == "plasma"


@pytest.mark.slow
def test_watch_warms_nodes_as_they_join(cluster, add_node, model):
    watching = start_prewarm(cluster, model, "--watch", "--label", "pool=late")
    try:
        for _ in range(2):
            node = add_node(labels={"pool": "late"})
            eventually(lambda: "is warm after" in watching.stderr.readline() or watching.poll() is not None)
            assert len(published(node.root)) == 1
            shutil.rmtree(model, ignore_errors=True)
    finally:
        watching.send_signal(signal.SIGTERM)
        printed = watching.communicate(timeout=60)[0]
    assert (watching.returncode, "1 model on 2 nodes" in printed, "imported" in printed) == (0, True, True)


@pytest.mark.slow
def test_an_interrupted_prewarm_leaves_nothing_and_can_be_run_again(cluster, ranks, model, tmp_path):
    node, only = cluster.nodes[3], ("--resource", "slot=4")
    code = f"import raywei; print(raywei.load({str(model)!r}, root={str(tmp_path / 'x')!r}).identity.key)"
    key = subprocess.check_output([sys.executable, "-c", code], text=True).strip()
    results(call(ranks[3], load, save(tmp_path / "first", {"w": torch.rand(1)})))
    with locks.acquire(f"{node.root}/locks/{key}.build.lock", exclusive=True, timeout=0):
        process = start_prewarm(cluster, model, *only)

        def candidates():
            return [c["pid"] for c in describe_domain(str(node.root))["candidates"] if c.get("key") == key]

        (pid,) = eventually(candidates)
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=60) and process.returncode) == 130
        eventually(lambda: not os.path.exists(f"/proc/{pid}"))
    assert (key in published(node.root), leftovers(node.root)) == (False, [])
    done, (result,) = prewarm(cluster, model, *only)
    assert (done.returncode, result["artifacts"][0]["outcome"]) == (0, "local_production")


def test_a_node_that_dies_during_a_prewarm_is_reported(cluster, add_node, model):
    node = add_node(labels={"pool": "doomed"})

    @ray.remote(num_cpus=0)
    def prewarm_there():
        return raywei.prewarm(model, labels={"pool": "doomed"})

    (node.root / "locks").mkdir(0o700, parents=True)
    with locks.acquire(f"{node.root}/locks/domain-init.lock", exclusive=True, timeout=0):
        running = prewarm_there.options(resources={"slot": 4}).remote()
        eventually((node.root / "raywei").exists)
        cluster.kill(node)
        (result,) = results(running).results
    assert (result.node, result.failure.code) == (node.id, "domain_unavailable")


def test_a_pin_moves_to_a_new_commit_where_both_do_not_fit_and_importers_know_the_commit(
    cluster, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    keys, nodes, pool = [], cluster.nodes[:2], {"labels": {"pool": "a"}}
    with FakeHub() as hub, FakeHub.reached_at(hub.url):
        for _ in range(2):
            commit = hub.push("org/nightly", save(tmp_path / "model", {"w": torch.rand(30 << 18)}), "dev")
            report = raywei.prewarm("org/nightly", revision="dev", pin=True, **pool)
            assert report.ok, report
            keys.append(report.identities[0].key)
        hub.shutdown()
    seen = [[artifact_on(node, key) for key in keys] for node in nodes]
    assert raywei.prewarm(keys=keys[1:], pin=False, **pool).ok
    assert [[a.outcome for a in result.artifacts] for result in report.results] == [["remote_import"]] * 2
    for old, new in seen:
        assert [(a["pinned"], a["in_plasma"], a["current"]) for a in (old, new)] == [(False,) * 3, (True,) * 3]
        assert (new["revision"], new["branches"]) == (commit, ["dev"])

    with pytest.raises(ValueError, match="No node has the label pool=c"):
        raywei.prewarm(keys=keys, labels={"pool": "c"})
    assert "The nodes have pool=a, pool=b" in caplog.text
