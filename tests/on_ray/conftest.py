import pytest
import ray

from tests.on_ray.cluster import Rank, coordinators


@pytest.fixture(autouse=True)
def cluster(ray_address):
    """Each test has its own root and so its own coordinator, which must not keep plasma from the next."""
    yield ray_address
    for coordinator in coordinators():
        ray.kill(coordinator)


@pytest.fixture
def start_ranks(root):
    started = []

    def start(count):
        ranks = [Rank.remote(str(root)) for _ in range(count)]
        started.extend(ranks)
        ray.get([rank.pid.remote() for rank in ranks])
        return ranks

    yield start
    for rank in started:
        ray.kill(rank)
