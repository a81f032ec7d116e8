"""The nodes of the connected cluster, and running a function on each."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

from raywei.cluster import ray_private
from raywei.cluster.calls import ask_gcs
from raywei.cluster.kv import KVError
from raywei.common.deadline import await_all
from raywei.contracts.failures import HostWeightError, HostWeightFailure, unavailable

T = TypeVar("T")


class Node(NamedTuple):
    id: str
    host: str
    labels: dict[str, str]
    resources: dict[str, float]

    def __str__(self) -> str:
        return f"{self.host} ({self.id[:8]})"


def alive_nodes() -> dict[str, Node]:
    import ray

    table = ask_ray(ray.nodes)
    return {
        entry["NodeID"]: Node(entry["NodeID"], entry["NodeManagerHostname"], entry["Labels"], entry["Resources"])
        for entry in table
        if entry["Alive"]
    }


def alive_among(nodes: Collection[str]) -> dict[str, Node]:
    """Like `alive_nodes`, at a cost that does not grow with the cluster."""
    infos = ask_ray(lambda: ray_private.live_node_infos(nodes)) if nodes else []
    found = (Node(i.node_id.hex(), i.node_manager_hostname, dict(i.labels), dict(i.resources_total)) for i in infos)
    return {node.id: node for node in found}


def placed_on(node: str) -> dict[str, Any]:
    """Return the options that run a task or an actor on one node, however busy it is."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def on_nodes(
    function: Callable[[Any], T], arguments: Mapping[str, Any], seconds: float
) -> tuple[dict[str, T], dict[str, HostWeightFailure]]:
    """Run `function` as a task on each node, with that node's argument. Returns the results and the failures."""
    import ray

    def submit() -> dict[str, Any]:
        task = ray.remote(function)
        return {node: task.options(max_retries=0, **placed_on(node)).remote(one) for node, one in arguments.items()}

    refs = ask_ray(submit)
    futures = {node: ref.future() for node, ref in refs.items()}
    await_all(futures.values(), seconds)
    results, failures = {}, {}
    for node, future in futures.items():
        if not future.done():
            ray.cancel(refs[node])
            failures[node] = unavailable(f"no answer within {seconds:g} s").failure
        elif fault := future.exception():
            failures[node] = remote_failure(fault) or unavailable(last_line(fault)).failure
        else:
            results[node] = future.result()
    return results, failures


def remote_failure(fault: BaseException) -> HostWeightFailure | None:
    """The failure that a task or an actor raised, if Ray's error wraps a HostWeightError."""
    return cause.failure if isinstance(cause := getattr(fault, "cause", None), HostWeightError) else None


def ask_ray(call: Callable[[], T]) -> T:
    try:
        return ask_gcs(call)
    except Exception as fault:
        raise KVError(f"Ray failed: {last_line(fault)}") from fault


def last_line(fault: BaseException) -> str:
    """Return the cause in one of Ray's errors, which begin with a traceback."""
    return (str(fault).strip() or repr(fault)).splitlines()[-1]
