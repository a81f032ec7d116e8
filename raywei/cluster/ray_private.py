"""Every use of Ray's private API. tests/on_ray/test_ray_private.py fails when one of them moves."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from raywei.metrics import is_fork

CALL_SECONDS = 600.0  # a call to the GCS goes on after its caller has given up, to see the outage end


def _worker() -> Any:
    return sys.modules["ray"]._private.worker.global_worker


def connected_node() -> str | None:
    """The id of this process's Ray node, if it has a connection that it can use. It never imports Ray."""
    if "ray" not in sys.modules or not _worker().connected or _inherited():
        return None
    return str(_worker().core_worker.get_current_node_id().hex())


def is_client() -> bool:
    """Whether this process is connected by Ray Client (`ray://`), and so is not on one of the cluster's nodes."""
    return "ray" in sys.modules and bool(sys.modules["ray"].util.client.ray.is_connected())


def _inherited() -> bool:
    """Whether this is a forked child, which sees its parent's connection but lacks the threads that serve it."""
    return is_fork() and not _has_core_worker("self")


def _has_core_worker(pid: int | str) -> bool:
    for thread in os.listdir(f"/proc/{pid}/task"):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/comm") as name:
            if name.read().strip() == "worker.io":
                return True
    return False


def gcs() -> Any:
    """The client of Ray's key-value store. `ray.experimental.internal_kv` has no time-outs and no batched read."""
    return _worker().gcs_client


def live_node_infos(nodes: Iterable[str]) -> list[Any]:
    """Return the `GcsNodeInfo` of those nodes that are alive. `ray.nodes()` would send all that ever were."""
    selector, alive = _messages("gcs_service").GetAllNodeInfoRequest.NodeSelector, _messages("gcs").GcsNodeInfo.ALIVE
    selectors = [selector(node_id=bytes.fromhex(node)) for node in nodes]
    return [*gcs().get_all_node_info(timeout=CALL_SECONDS, node_selectors=selectors, state_filter=alive).values()]


def idle_workers() -> dict[str, str]:
    """Return the node type of each node but the head that Ray reports to its autoscaler as idle."""
    messages, answer = _messages("autoscaler"), gcs().get_cluster_resource_state(timeout_s=CALL_SECONDS)
    return {
        state.node_id.hex(): state.ray_node_type_name
        for state in messages.GetClusterResourceStateReply.FromString(answer).cluster_resource_state.node_states
        if state.status == messages.NodeStatus.IDLE and "node:__internal_head__" not in state.total_resources
    }


def has_autoscaler_v2() -> bool:
    names = sys.modules["ray"]._raylet
    key, namespace = names.GCS_AUTOSCALER_V2_ENABLED_KEY.encode(), names.GCS_AUTOSCALER_STATE_NAMESPACE.encode()
    return bool(gcs().internal_kv_get(key, namespace, CALL_SECONDS) == b"1")


def has_launching_autoscaler_v1() -> bool:
    """The one that only reports makes up a type for each node, from its id."""
    status = json.loads(gcs().internal_kv_get(b"__autoscaling_status", None, CALL_SECONDS) or b"{}")
    types = status.get("autoscaler_report", {}).get("active_nodes", {})
    return any(not re.fullmatch(r"node_[0-9a-f]{56}", name) for name in types)


def _messages(name: str) -> Any:
    return importlib.import_module(f"ray.core.generated.{name}_pb2")


def plasma_socket_path() -> str:
    return str(_worker().node.plasma_store_socket_name)


def plasma_folder(raylet_pid: int) -> str:
    """Where the object store's memory file was made. Ray chooses a disk if /dev/shm is too small."""
    with open(f"/proc/{raylet_pid}/cmdline", errors="surrogateescape") as file:
        options = dict(argument.partition("=")[::2] for argument in file.read().split("\0"))
    return options["--plasma_directory"]


def allocate(size: int) -> tuple[list[str], Any]:
    """Create an object in plasma without touching its bytes. Returns its exported ref, and its buffer.

    No ref to it is kept, so it lasts exactly as long as some process on the node holds its buffer, and never spills.
    """
    ray, core = sys.modules["ray"], _worker().core_worker
    unfilled = type("Unfilled", (ray._raylet.RawSerializedObject,), {"total_bytes": size})(b"")
    ref = core.put_object(unfilled, pin_object=True, inline_small_object=False, _is_experimental_channel=False)
    _, owner, status = core.serialize_object_ref(ref)
    (found,) = core.get_objects([ref])
    return [ref.binary().hex(), owner.hex(), status.hex()], found.data


def local_buffers(exported: Sequence[list[str]]) -> list[Any] | None:
    """The objects' buffers if this node's plasma has them all, else None. No owner is asked, and it may be dead."""
    ray, core, refs = sys.modules["ray"], _worker().core_worker, []
    for one in exported:
        object_id, owner, status = map(bytes.fromhex, one)
        refs.append(ray.ObjectRef(object_id, owner))
        core.deserialize_and_register_object_ref(object_id, ray.ObjectRef.nil(), owner, status)
    try:
        # Not get_if_local(), which aborts the process when an object has gone.
        found = core.get_objects(refs, 0)
    except ray.exceptions.GetTimeoutError:
        return None
    # Other metadata stands for an error.
    return [one.data for one in found] if all(one.metadata == b"RAW" for one in found) else None


def starting_driver(raylet_pid: int) -> int | None:
    """The pid of the driver that started this node as its head, as `ray.init()` does. The node ends with it."""
    with contextlib.suppress(OSError), open(f"/proc/{raylet_pid}/cmdline", "rb") as command:
        if b"--head" in command.read().split(b"\0"):
            with open(f"/proc/{raylet_pid}/stat", "rb") as status:
                parent = int(status.read().rpartition(b")")[2].split()[1])
            return parent if _has_core_worker(parent) else None
    return None


def before_stopping(name: str, action: Callable[[], None]) -> bool:
    """Run `action` before `ray.shutdown()` or a normal exit stops the Ray that this process started, if it did.

    It replaces an earlier action of the same name.
    """
    if (node := sys.modules["ray"]._private.worker._global_node) is None or not node.all_processes:
        return False
    if not hasattr(node, "raywei_actions"):
        stop, pid = node.kill_all_processes, os.getpid()

        def act_and_stop(*args: Any, **kwargs: Any) -> None:
            try:
                for one in node.raywei_actions.values() if os.getpid() == pid else ():
                    one()
            finally:
                stop(*args, **kwargs)

        node.raywei_actions, node.kill_all_processes = {}, act_and_stop
    node.raywei_actions[name] = action
    return True


def job_id() -> str | None:
    """The id of this process's Ray job, if it has a connection that it can use. It asks no other process."""
    return str(_worker().current_job_id.hex()) if connected_node() else None


class LiveActor(NamedTuple):
    id: str
    job: str
    node: str
    pid: int
    name: str
    class_name: str
    group_name: str  # of its placement group


def live_actors() -> list[LiveActor]:
    """List the cluster's actors, in two calls to the GCS. Ray's state API would need the dashboard."""
    from ray._private.state import state
    from ray.core.generated.gcs_pb2 import ActorTableData  # type: ignore[attr-defined]

    accessor: Any = state._connect_and_get_accessor()
    rows = [ActorTableData.FromString(row) for row in accessor.get_actor_table(None, "ALIVE")]
    groups = sys.modules["ray"].util.placement_group_table() if any(row.placement_group_id for row in rows) else {}
    return [
        LiveActor(
            *(row.actor_id.hex(), row.job_id.hex(), row.address.node_id.hex(), row.pid, row.name, row.class_name),
            groups.get(row.placement_group_id.hex(), {}).get("name", ""),
        )
        for row in rows
    ]


def default_address() -> str | None:
    """The cluster that a bare `ray.init()` would join."""
    from ray._private.services import get_ray_address_from_environment

    address: str | None = get_ray_address_from_environment(None, None)  # type: ignore[arg-type]
    return address


@contextlib.contextmanager
def outliving_the_head() -> Iterator[None]:
    """Keep Ray from ending a driver that connects in this block, 60 s after it has lost the GCS."""
    from unittest import mock

    with mock.patch.dict(os.environ, RAY_gcs_rpc_server_reconnect_timeout_s=str(10**9)):
        yield


@contextlib.contextmanager
def preferring_node(node: str | None) -> Iterator[None]:
    """Make a driver that connects in this block join that raylet, if this host has it. Ray would take any of them."""
    from unittest import mock

    from ray._private import services

    find_all: Any = services.find_node_ids
    with mock.patch.object(services, "find_node_ids", side_effect=lambda: {node} & (all_ := {*find_all()}) or all_):
        yield


@contextlib.contextmanager
def loopback_only_start() -> Iterator[None]:
    """Make a Ray that starts in this block listen on loopback, and contact nothing."""
    from unittest import mock

    from ray._private import node, ray_constants

    variables = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # With the dashboard and usage statistics off, this process still asks cloud metadata addresses.
        mock.patch.object(node.Node, "start_api_server"),
    ):
        yield


def dashboard_credentials() -> dict[str, str]:
    """Return the headers by which Ray's own clients authenticate. Raises PermissionError if there is no token."""
    from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled
    from ray.exceptions import AuthenticationError

    try:
        return get_auth_headers_if_auth_enabled({})
    except AuthenticationError as fault:
        raise PermissionError(str(fault)) from None
