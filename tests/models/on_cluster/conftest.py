import pytest

from testkit.cluster import started


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    """A head that runs nothing, and two nodes."""
    with started(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add("node0"), cluster.add("node1")
        yield cluster


@pytest.fixture(scope="package")
def ranks(cluster):
    """One process on each node, and then a second on the first node."""
    return [cluster.nodes[number].start_rank() for number in (0, 1, 0)]
