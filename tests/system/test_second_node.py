"""What one node compiled, or vLLM-Omni published there, reaches another."""

import os

import pytest
import torch

import raywei
from testkit.cluster import call, results, started
from testkit.helpers import assert_same, runtime, variables_under, weights
from testkit.peer import DictProducer, identity_of, vllm_omni
from tests.on_cluster.test_prewarm import prewarm


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with started(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add("first"), cluster.add("second")
        yield cluster


def compile_in(folder):
    from torch._dynamo.utils import counters

    os.environ.update(variables_under(folder))
    with raywei.compile_cache("gelu") as cache:
        result = torch.compile(lambda x: torch.nn.functional.gelu(x) * 2)(torch.arange(8.0))
    hits, misses = (counters["inductor"][f"fxgraph_cache_{name}"] for name in ("hit", "miss"))
    libraries = {str(path.relative_to(folder)): path.stat().st_mtime_ns for path in folder.rglob("*.so")}
    return (hits, misses, cache.generation), result.tolist(), libraries


def test_a_second_node_compiles_nothing(cluster, tmp_path):
    ranks = [node.start_rank() for node in cluster.nodes]
    first, second = (results(call(rank, compile_in, tmp_path / str(n))) for n, rank in enumerate(ranks))
    assert (first[0], second[0]) == ((0, 1, 1), (1, 0, 1))
    assert first[1:] == second[1:]
    assert first[2]


@pytest.mark.parametrize("how", ["--key", "--all"])
def test_what_vllm_omni_published_on_one_node_is_its_hit_on_another(cluster, how):
    omni, (first, second) = vllm_omni(), cluster.nodes
    assert prewarm(cluster, "--key", "0" * 12)[0].returncode == 1  # all roots have been asked
    identity = identity_of(omni, f"spread by {how}")
    runtime(first.root, api=omni).resolve(identity, producer=DictProducer(omni, identity, weights())).lease.close()

    done, nodes = prewarm(cluster, how, *[identity.key[:12]] * (how == "--key"))
    assert done.returncode == 0, done.stderr
    assert {result["node"] for result in nodes} == {first.id, second.id}
    found = runtime(second.root, api=omni).resolve(identity)
    assert found.report.outcome.value == "local_hit"
    assert_same(found.lease.tensors, weights())
