"""Which nodes Ray's autoscaler may remove, and which of those it now counts as idle."""

from __future__ import annotations

from collections.abc import Callable

from raywei.cluster import ray_private
from raywei.cluster.nodes import ask_ray

# When RAYWEI_IDLE_SECONDS is unset on such a node. Ray does not tell its own idle time, whose shortest default is 60 s.
IDLE_SECONDS = 45.0


def is_autoscaled(node: str) -> bool:
    infos = ask_ray(lambda: ray_private.live_node_infos([node]))
    return any(not info.is_head_node and _manages()(info.node_type_name) for info in infos)


def idle_nodes() -> set[str]:
    """Return the autoscaled nodes that have no task, actor or object. Any task there restarts Ray's idle clock."""
    manages = _manages()
    return {node for node, node_type in ask_ray(ray_private.idle_workers).items() if manages(node_type)}


def _manages() -> Callable[[str], bool]:
    """Return a test of a worker's node type. Without an autoscaler, Ray runs one that only reports."""
    if ask_ray(ray_private.has_autoscaler_v2):
        return bool  # it gives a type to each node that it starts
    has_v1 = ask_ray(ray_private.has_launching_autoscaler_v1)
    return lambda _: has_v1
