"""One place in the cluster: a small disk, the Ray node that now has it, and that node's ranks."""

import contextlib
import logging
import multiprocessing
import os
import subprocess
import time
from unittest import mock

import psutil
import ray

from raywei.cluster import ray_private
from raywei.cluster.nodes import alive_nodes
from raywei.runtime.stores import domain_from
from raywei.settings import read_settings
from raywei.store.domain import change_policy
from raywei.store.liveness import live_records
from testkit.helpers import MIB
from tests.chaos import work

RANKS = 3
INODES = 8000
# Room for all that a site's ranks, a prewarm and a repair can hold or write at once, and no more.
_DISK = "32m"

# Ranks are forks of a process that has imported torch, and each joins Ray as a job of its own.
forks = multiprocessing.get_context("forkserver")
_IMPORTED = [
    "raywei.checkpoint.load",
    *(f"raywei.integrations.{name}" for name in ("prewarm", "pretrained", "transformers")),
]
forks.set_forkserver_preload([__name__, "tests.chaos.preload", "transformers.models.llama.modeling_llama", *_IMPORTED])


def serve(pipe, address, node, root, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    os.dup2(2, 1)
    logging.basicConfig(format="%(asctime)s %(process)d %(message)s")
    os.environ["RAYWEI_ROOT"] = root
    with ray_private.loopback_only_start(), mock.patch("ray._private.services.find_node_ids", return_value={node}):
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    while True:
        pipe.send((work.do(*pipe.recv()), time.monotonic()))


class Rank:
    def __init__(self, site, address):
        self.site, (self.pipe, theirs) = site, forks.Pipe()
        arguments = theirs, address, site.node.id, str(site.root), f"{site.disk}.log"
        self.process = forks.Process(target=serve, args=arguments, daemon=True)
        self.process.start()
        theirs.close()
        self.pid = self.process.pid
        self.job = None  # what it is doing
        self.keeps = False  # whether it is to keep that job's lease
        self.kept = None  # the job whose lease it holds
        self.first_descriptors = None
        self.doomed = False

    def __str__(self):
        return f"{self.site.name}/{self.pid}"


class Site:
    def __init__(self, cluster, name):
        self._cluster, self.name, self.disk = cluster, name, cluster.folder / name
        self.root = self.disk / "store"
        self.disk.mkdir()
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", f"size={_DISK},nr_inodes={INODES}", "tmpfs", self.disk], check=True
        )
        domain = domain_from(read_settings(root=self.root))
        self.paths = change_policy(domain, {"scrub_bytes_per_second": 2 * MIB}).paths
        self._start()

    def _start(self):
        self.node = self._cluster.add(self.name, self.root, labels={"site": self.name})
        self.raylet = psutil.Process(self.node.raylet.all_processes["raylet"][0].process.pid)
        self.ranks = []

    def top_up(self):
        """The ranks that were started, in the place of dead ones."""
        new = [Rank(self, self._cluster.address) for _ in range(RANKS - len(self.ranks))]
        self.ranks += new
        return new

    @property
    def is_lost(self):
        return not is_running(self.raylet.pid)

    def has_recovered(self):
        """It has a live node and a coordinator, and Ray has given up on any node that it had before."""
        if self.is_lost or self.node.id not in [one["node"] for one in self.holders(self.paths.coordinators)]:
            return False
        return [node.id for node in alive_nodes().values() if node.labels.get("site") == self.name] == [self.node.id]

    def pids(self):
        ours = [self.raylet, *self.raylet.children(recursive=True)] if not self.is_lost else []
        return [process.pid for process in (*ours, *self.ranks)]

    def replace_node(self):
        """Another node takes the root over, with all that the old one left there."""
        self._cluster.kill(self.node)
        self._start()

    def holders(self, folder):
        """The facts of those in one of the root's ledgers who live."""
        return [entry.facts | {"name": entry.name} for entry in live_records(folder, sweep=False)]

    def writers(self):
        """The tickets of those who are writing an artifact, each with its key."""
        keys = {name.partition(".")[2]: name.partition(".")[0] for name in self.listed(self.paths.staging)}
        return [one | {"key": keys[one["name"]]} for one in self.holders(self.paths.sessions) if one["name"] in keys]

    def listed(self, folder):
        with contextlib.suppress(FileNotFoundError):
            return sorted(os.listdir(folder))
        return []


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def signal_all(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
