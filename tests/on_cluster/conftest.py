import os

import pytest
import ray

from testkit.cluster import call, results, started


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """A head and four nodes, which keep their roots from test to test."""
    with started(tmp_path_factory.mktemp("cluster")) as cluster:
        for number in range(4):
            cluster.add(f"node{number}", labels={"pool": "ab"[number // 2]}, resources={"slot": number + 1})
        yield cluster


@pytest.fixture(scope="session")
def ranks(cluster):
    """One process on each of the four nodes, for tests that do not kill it."""
    ranks = [node.start_rank() for node in cluster.nodes]
    results([call(rank, os.getpid) for rank in ranks])
    return ranks


@pytest.fixture
def start_rank():
    started = []

    def start(node):
        started.append(node.start_rank())
        results(call(started[-1], os.getpid))
        return started[-1]

    yield start
    for rank in started:
        ray.kill(rank)


@pytest.fixture
def add_node(cluster):
    added = []

    def add(**options):
        added.append(cluster.add(**options))
        return added[-1]

    yield add
    for node in added:
        if node in cluster.nodes:
            cluster.kill(node)


@pytest.fixture
def name(request):
    """Of this test's own artifacts."""
    return request.node.name
