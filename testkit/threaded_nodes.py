"""The blocking code that all nodes run at once, with a thread for each node and a dictionary for the GCS."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

from raywei.cluster import ray_private
from raywei.cluster.kv import KVStore
from raywei.settings import read_settings
from raywei.sources import hub_api, hub_sharing
from raywei.store.metadata_cache import MetadataCache
from raywei.store.paths import StorePaths
from raywei.store.roots import root_of
from raywei.transfer import directory

_REMOTE_SECONDS = 0.2  # that the Hub takes to answer, and a task to run


class Gcs(KVStore):
    name = "the simulated GCS"

    def __init__(self):
        self.values, self.calls = {}, Counter()

    def _ask(self, call):
        self.calls[threading.get_ident()] += 1
        return call()

    def _read(self, keys):
        return [self.values.get(key) for key in keys]

    def _put(self, key, data, overwrite):
        (self.values.__setitem__ if overwrite else self.values.setdefault)(key, data)

    def _delete(self, key):
        self.values.pop(key, None)

    def _keys(self, prefix):
        return [key for key in [*self.values] if key.startswith(prefix)]


class PerThread(threading.local):
    """Stands for a dictionary that each process has."""

    def get(self, key):
        return vars(self).get(key)

    def __setitem__(self, key, value):
        vars(self)[key] = value


def resolve_branch(nodes):
    """Return the requests that reached the Hub, and each node's calls to the GCS."""
    gcs, requests = Gcs(), []
    shared = hub_sharing.SharedRequests("org/model", hub_api.Access(), MetadataCache(None, 0, mock.Mock()))

    def ask():
        requests.append(time.sleep(_REMOTE_SECONDS))
        return "commit"

    with (
        mock.patch.multiple(hub_sharing, _kv=gcs, _used=PerThread()),
        mock.patch.multiple(hub_api, identity=lambda _: (), offline_reason=lambda _: None),
        mock.patch.object(ray_private, "connected_node", return_value="node"),
    ):
        assert {*_together(nodes, lambda _: shared.commit("main", ask))} == {"commit"}
    return len(requests), gcs.calls


def scan(nodes):
    """Return the tasks that were started when all looked for an unknown key, and each node's calls to the GCS."""
    gcs, tasks, table = Gcs(), [], dict.fromkeys(map(str, range(nodes)))
    domain = SimpleNamespace(paths=StorePaths(root_of(read_settings())), instance_id="")

    def on_nodes(_, arguments, __):
        tasks.extend(arguments)
        time.sleep(_REMOTE_SECONDS)
        return {}, {}

    with mock.patch.multiple(directory, ray_kv=gcs, on_nodes=on_nodes, alive_nodes=lambda: gcs._ask(lambda: table)):
        _together(nodes, lambda number: directory.scan_nodes(domain, str(number), 600))
    assert {*tasks} == {*table}
    return len(tasks), gcs.calls


def _together(nodes, work):
    barrier = threading.Barrier(nodes)

    def run(number):
        barrier.wait()
        return work(number)

    with ThreadPoolExecutor(nodes) as pool:
        return [*pool.map(run, range(nodes))]
