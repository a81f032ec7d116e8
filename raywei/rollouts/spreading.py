"""Putting an engine's artifacts on the nodes of the replicas that will need them."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from raywei.cluster import ray_private
from raywei.cluster.nodes import alive_nodes
from raywei.integrations.vllm.replica import ReplicaStatus
from raywei.prewarming.results import NodeResult
from raywei.prewarming.tasks import PrewarmTask
from raywei.prewarming.worker_pool import WorkerPool
from raywei.settings import Settings
from raywei.transfer import directory

log = logging.getLogger("raywei")


def spread(keys: Sequence[str], replicas: Sequence[ReplicaStatus], is_made: bool) -> bool:
    """Prewarm their nodes, with their loaders' settings. Returns False if no engine has made the artifacts yet.

    A node that fails only makes its replicas' pauses longer.
    """
    if not (is_made or all(map(directory.keys_beginning, keys))):
        return False
    groups: dict[Settings, set[str]] = {}
    for replica in replicas:
        if not (replica.weights and replica.weights.keys == tuple(keys)):
            groups.setdefault(replica.config.settings, set()).update(replica.nodes)
    alive = alive_nodes()
    for settings, nodes in groups.items():
        with WorkerPool(settings, settings.root, ray_private.connected_node() or "") as pool:
            pool.run(PrewarmTask(None, tuple(keys)), [alive[node] for node in sorted(nodes & alive.keys())], _warn)
    return True


def _warn(result: NodeResult) -> None:
    if result.failure:
        log.warning("raywei could not put the weights on %s ahead of time: %s", result.host, result.failure.message)
