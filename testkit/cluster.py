"""A real Ray cluster of several raylets on this machine, each with a root of its own. The benchmarks use it too."""

import contextlib
import logging
import os
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import ray
import ray.cluster_utils
import torch

import raywei
from raywei.cluster import ray_private
from raywei.cluster.coordinator_client import CoordinatorClient
from raywei.cluster.nodes import placed_on
from raywei.store.domain import read_domain
from testkit.helpers import MIB, producer, runtime
from testkit.peer import identity_of

# Ray's own take 20 s and more to give a node up.
QUICK_HEALTH_CHECKS = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 1000}


@ray.remote(max_concurrency=16)
class Rank:
    def call(self, function, *arguments, **options):
        return function(*arguments, **options)


class Node(NamedTuple):
    id: str
    root: Path
    raylet: object

    def start_rank(self):
        return Rank.options(**placed_on(self.id)).remote()

    def ask_coordinator(self, method, *arguments):
        client = CoordinatorClient(self.id, str(self.root), read_domain(str(self.root)).instance_id, 1800)
        return client.call(method, *arguments, timeout=30)


class Cluster:
    def __init__(self, folder, store_bytes, **head):
        self.folder, self._store_bytes, self.nodes = Path(folder), store_bytes, []
        self._ray = ray.cluster_utils.Cluster()
        head = {"num_cpus": 0, "include_dashboard": False, "_system_config": QUICK_HEALTH_CHECKS, **head}
        self.head = self._start("head", **head)
        self.address = self._ray.address

    def add(self, name=None, root=None, **options):
        self.nodes.append(self._start(name or f"node{time.monotonic_ns()}", root, **{"num_cpus": 1, **options}))
        return self.nodes[-1]

    def kill(self, node):
        self._ray.remove_node(node.raylet, allow_graceful=False)
        self.nodes.remove(node)

    def shutdown(self):
        ray.shutdown()
        self._ray.shutdown()

    def _start(self, name, root=None, **options):
        root = root or self.folder / name / "store"
        own = {"RAYWEI_ROOT": str(root), "HF_HOME": str(self.folder / name / "hub"), "RAY_enable_worker_prestart": "0"}
        with mock.patch.dict(os.environ, own), ray_private.loopback_only_start():
            raylet = self._ray.add_node(object_store_memory=self._store_bytes, **options)
        return Node(raylet.node_id, root, raylet)


@contextlib.contextmanager
def started(folder, store_bytes=100 * MIB, **head):
    """A head that runs nothing, with this process as its driver."""
    cluster = Cluster(folder, store_bytes, **head)
    try:
        with ray_private.loopback_only_start():
            ray.init(cluster.address, log_to_driver=False, logging_level=logging.ERROR)
        yield cluster
    finally:
        cluster.shutdown()


def call(rank, function, *arguments, **options):
    return rank.call.remote(function, *arguments, **options)


def results(calls):
    return ray.get(calls, timeout=120)


def values(name, rank=0, mebibytes=0):
    start = sum(name.encode()) + rank
    return {"w": torch.arange(start, start + max(1024, mebibytes * MIB // 4), dtype=torch.int32)}


class Seen(NamedTuple):
    """A resolution, as it can leave its process."""

    outcome: str
    right: bool | None  # whether its tensors are those that it asked for
    failure: raywei.HostWeightFailure | None
    produced: bool
    provider: str | None = None


def resolve(name, rank=0, *, size=1, scope="single_process", cohort=None, timeout=60, mebibytes=0, during=None):
    """Resolve on this node's own root. With `scope` None there is no producer. `during` runs inside the producer."""
    identities = [identity_of(raywei, name, number, size) for number in range(size)]
    made = producer(identity=identities[rank])

    def write(writer):
        if during:
            during()
        for number in range(size) if scope == "artifact_bundle" else [rank]:
            producer(values(name, number, mebibytes)).write(writer.output(identities[number]))

    if scope:
        mode, made.write = raywei.ProductionSourceMode.FINALIZED_MODEL, write
        made.spec = raywei.WeightProductionSpec(
            "test.producer", tuple(identities), mode, raywei.CoordinationScope(scope)
        )
    own = runtime(os.environ["RAYWEI_ROOT"], wait=raywei.WaitPolicy(timeout), carrier="file")
    found = own.resolve(identities[rank], producer=made if scope else None, cohort=cohort)
    lease, report = found.lease, found.report
    if lease is None:
        return Seen(report.outcome, None, report.attempts[-1].failure, bool(made.runs))
    right = torch.equal(lease.tensors["w"], values(name, rank, mebibytes)["w"])
    return Seen(report.outcome, right, None, bool(made.runs), lease.provenance.provider_id)


def key_of(name, rank=0, size=1):
    return identity_of(raywei, name, rank, size).key


def gate(path):
    """For `during`: leave this process's id in `path`, and wait until that file is removed."""

    def wait():
        Path(f"{path}.new").write_text(str(os.getpid()))
        os.rename(f"{path}.new", path)
        while os.path.exists(path):
            time.sleep(0.05)

    return wait
