import os
from unittest import mock

import pytest
import ray

from raywei.cluster.connection import embedded_ray
from raywei.cluster.kv import ray_kv
from testkit.helpers import OBJECT_STORE_BYTES
from tests.on_ray.cluster import Rank, coordinators


@pytest.fixture(scope="package")
def ray_address(tmp_path_factory):
    """One real Ray for a package of tests. The tests outside it run with no Ray."""
    with (
        mock.patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache"))),  # the node's default root
        embedded_ray(num_cpus=2, object_store_memory=OBJECT_STORE_BYTES, log_to_driver=False) as address,
    ):
        yield address


@pytest.fixture(autouse=True)
def cluster(ray_address):
    """Each test has its own root and so its own coordinator, which must leave nothing to the next."""
    yield ray_address
    for coordinator in coordinators():
        ray.kill(coordinator)
    for key in ray_kv.items(""):  # or the next test would import from this one's root
        ray_kv.delete(key)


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
