"""Ray's own autoscaler, with RAYWEI_IDLE_SECONDS unset."""

import os
import time

import pytest
import ray
import torch

import raywei
from raywei.admin.status import describe_domains
from raywei.cluster import autoscaler, ray_private
from raywei.cluster.nodes import alive_nodes
from testkit.autoscaled import autoscaled
from testkit.cluster import Rank, call, results
from testkit.helpers import eventually, published, save, weights
from tests.on_cluster.test_prewarm import start_prewarm

pytestmark = pytest.mark.slow

RAY_IDLE_SECONDS = 10


def start_ranks(count):
    """Each has a node to itself, which the autoscaler starts if need be."""
    ranks = [Rank.options(num_cpus=0, resources={"worker": 1}).remote() for _ in range(count)]
    return ranks, results([call(rank, ray_private.connected_node) for rank in ranks])


def load(source):
    with raywei.load(source, mode="required") as lease:
        return lease.report.outcome, sorted(lease.tensors)


@pytest.mark.timeout(480)
def test_idle_nodes_go_while_status_is_polled_but_for_a_versions_last_copy_and_new_ones_are_warmed(tmp_path, root):
    model = save(tmp_path / "model", weights())
    with autoscaled(tmp_path, RAY_IDLE_SECONDS) as cluster:
        ranks, nodes = start_ranks(2)
        results(call(ranks[0], lambda: raywei.publish("policy", {"w": torch.ones(4)}).number))
        results([call(rank, load, source) for source in (model, "raywei://policy") for rank in ranks])
        for rank in ranks:
            ray.kill(rank)
        seen = {}

        def poll_status():
            domains, problems = describe_domains(str(root))
            seen.update({(*domain["nodes"], domain["reported_by"]): domain for domain in domains if not problems})
            time.sleep(1)
            return {*nodes} - alive_nodes().keys()

        (gone,) = eventually(poll_status, 180)
        assert str(model) in [artifact["name"] for artifact in seen[gone, "record"]["artifacts"]]

        watching = start_prewarm(cluster, model, "--watch")
        try:
            time.sleep(RAY_IDLE_SECONDS)  # in which the other would have gone too
            ranks, later = start_ranks(2)
            assert {*later} & {*nodes} == {*nodes} - {gone}
            (new,) = [rank for rank, node in zip(ranks, later, strict=True) if node not in nodes]
            eventually(lambda: published(tmp_path / "node3/store"), 120)
        finally:
            watching.terminate()
            watching.communicate(timeout=60)
        assert results(call(new, os.getenv, "RAYWEI_ROOT")) == str(tmp_path / "node3/store")
        assert results(call(new, load, model))[0] == "local_hit"
        assert results(call(new, load, "raywei://policy"))[1] == ["w"]


def test_the_first_autoscaler_is_recognised_too(tmp_path):
    with autoscaled(tmp_path, 600, version=1) as cluster:
        (rank,), (node,) = start_ranks(1)
        eventually(lambda: autoscaler.is_autoscaled(node))
        assert (autoscaler.is_autoscaled(cluster.head.id), autoscaler.idle_nodes()) == (False, set())
        ray.kill(rank)
        eventually(lambda: autoscaler.idle_nodes() == {node})
