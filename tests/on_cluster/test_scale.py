"""What the whole cluster asks of the Hub, and the tasks that it starts, when all nodes want the same at once."""

import contextlib
import os
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from huggingface_hub import constants

import raywei
from raywei.cluster import autoscaler, ray_private
from raywei.cluster.kv import ray_kv
from raywei.cluster.turns import TURNS, turn
from raywei.sources import hub_api, hub_sharing
from raywei.sources.hub_api import Access
from raywei.store.domain import read_domain
from raywei.transfer import directory
from testkit.cluster import call, key_of, resolve, results
from testkit.fake_hub import FakeHub
from testkit.helpers import assert_same, eventually, runtime, save, save_sharded


@pytest.fixture
def hub():
    with FakeHub() as server:
        yield server
        server.shutdown()


def load(url, repo, trusted=3600, **options):
    """`trusted` is long, so that no test depends on how quickly the ranks come."""
    with (
        FakeHub.reached_at(url),
        mock.patch.multiple(hub_sharing, BRANCH_SECONDS=trusted, _WAIT_SECONDS=60, _GCS_SECONDS=60),
        raywei.load(repo, mode="required", **options) as lease,
    ):
        return {name: tensor.clone() for name, tensor in lease.tensors.items()}


def unique():
    return {name: torch.rand(8) for name in "abcd"}


def test_all_ranks_together_ask_the_hub_what_one_would(hub, ranks, tmp_path):
    commit = hub.push("org/shared", save_sharded(tmp_path / "model", tensors := unique()))
    for found in results([call(rank, load, hub.url, "org/shared") for rank in ranks]):
        assert_same(found, tensors)
    assert (hub.requests["revision"], hub.requests["tree"], len(hub.downloads)) == (1, 1, len({*hub.downloads}))

    def cached_index():
        from huggingface_hub import hf_hub_download

        name = "model.safetensors.index.json"
        path = Path(hf_hub_download("org/shared", name, revision=commit, local_files_only=True))
        return constants.HF_HUB_CACHE, path.is_symlink(), path.read_bytes() == (tmp_path / "model" / name).read_bytes()

    caches = results([call(rank, cached_index) for rank in ranks])
    assert (len({*caches}), {found[1:] for found in caches}) == (len(ranks), {(True, True)})
    hub.requests.clear()
    results([call(rank, load, hub.url, "org/shared") for rank in ranks])
    assert hub.requests == {"revision": 1}


def test_a_push_is_seen_at_once_by_a_process_that_loads_again_and_soon_by_all(hub, ranks, tmp_path):
    hub.push("org/moving", save(tmp_path / "old", unique()))
    results([call(rank, load, hub.url, "org/moving") for rank in ranks[:2]])
    hub.push("org/moving", save(tmp_path / "new", new := unique()))
    assert_same(results(call(ranks[1], load, hub.url, "org/moving")), new)
    hub.push("org/moving", save(tmp_path / "newest", newest := unique()))
    time.sleep(hub_sharing.BRANCH_SECONDS)
    assert_same(results(call(ranks[2], load, hub.url, "org/moving", hub_sharing.BRANCH_SECONDS)), newest)


def test_an_answer_that_took_long_is_not_trusted_as_a_recent_one(cluster, name, monkeypatch):
    monkeypatch.setattr(hub_sharing, "BRANCH_SECONDS", 0.5)
    shared = hub_sharing.SharedRequests(name, Access(), mock.Mock(reaches_cluster=True))
    monkeypatch.setattr(hub_api, "offline_reason", lambda _: None)
    assert shared.commit("main", lambda: time.sleep(0.5) or "old") == "old"
    hub_sharing._used.clear()  # as in another process
    assert shared.commit("main", lambda: "new") == "new"


def test_neither_an_answer_nor_a_refusal_reaches_a_process_with_another_token(hub, ranks, tmp_path):
    hub.push("org/closed", save(tmp_path / "model", tensors := unique()))
    hub.gated = {"org/closed"}
    for stranger, owner in (ranks[:2], ranks[2:]):
        with pytest.raises(Exception, match="org/closed is gated"):
            results(call(stranger, load, hub.url, "org/closed", token="wrong"))
        assert_same(results(call(owner, load, hub.url, "org/closed", token="secret")), tensors)


def test_a_process_whose_request_failed_leaves_the_others_to_ask(hub, ranks, tmp_path):
    hub.push("org/flaky", save(tmp_path / "model", tensors := unique()))
    hub.outage = 403
    with pytest.raises(Exception, match="HTTP 403"):
        results(call(ranks[0], load, hub.url, "org/flaky"))
    hub.outage = None
    for found in results([call(rank, load, hub.url, "org/flaky") for rank in ranks]):
        assert_same(found, tensors)
    assert hub.requests["revision"] == 1


def test_a_turn_whose_holder_died_is_waited_out(cluster, name):
    ray_kv.put(TURNS + name, "of a dead process")
    with turn(ray_kv, name, 0.1) as is_mine:
        assert not is_mine


def test_nodes_that_all_scan_start_one_task_on_each(cluster, ranks, name):
    def scan():
        runtime(root := os.environ["RAYWEI_ROOT"])
        with mock.patch.object(directory, "on_nodes", wraps=directory.on_nodes) as started:
            directory.scan_nodes(read_domain(root), ray_private.connected_node(), 60, again_for=name)
        return [node for one in started.call_args_list for node in one.args[1]]

    asked = [node for nodes in results([call(rank, scan) for rank in ranks]) for node in nodes]
    assert sorted(asked) == sorted(node.id for node in (cluster.head, *cluster.nodes))
    assert results([call(rank, scan) for rank in ranks]) == [[]] * len(ranks)


def test_the_one_live_holder_is_found_among_many_dead_ones(cluster, ranks, name):
    results(call(ranks[0], resolve, name))
    (holder,) = directory.holders(key := key_of(name))
    with contextlib.ExitStack() as stack:
        stack.callback(directory.forget_dead_nodes)
        for node in (f"{number:056}" for number in range(100)):
            ray_kv.put(f"holder/{key}/place.{node}", holder._replace(node=node)._asdict())
        assert [len(sample) for sample in directory.sample_holders(key, "any")] == [8, 32, 61]
        assert results(call(ranks[1], resolve, name, scope=None))[:2] == ("remote_import", True)


def test_the_autoscaler_that_only_reports_is_not_taken_for_a_real_one(cluster):
    eventually(lambda: b"node_" in (ray_private.gcs().internal_kv_get(b"__autoscaling_status", None) or b""))
    assert (autoscaler.is_autoscaled(cluster.nodes[0].id), autoscaler.idle_nodes()) == (False, set())
