"""Every use of Ray's private API. tests/on_ray/test_ray_private.py fails when one of them moves."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from raywei.metrics import is_fork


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
    if not is_fork():
        return False
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm") as name:
            if name.read().strip() == "worker.io":
                return False
    return True


def gcs() -> Any:
    """The client of Ray's key-value store. `ray.experimental.internal_kv` has no time-outs and no batched read."""
    return _worker().gcs_client


def plasma_socket_path() -> str:
    return str(_worker().node.plasma_store_socket_name)


def plasma_folder(raylet_pid: int) -> str:
    """Where the object store's memory file was made. Ray chooses a disk if /dev/shm is too small."""
    with open(f"/proc/{raylet_pid}/cmdline", errors="surrogateescape") as file:
        options = dict(argument.partition("=")[::2] for argument in file.read().split("\0"))
    return options["--plasma_directory"]


def export_ref(ref: Any) -> list[str]:
    """Return an object's id, owner and status. Pickling the ref would give the same, but never free the object."""
    _, owner, status = _worker().core_worker.serialize_object_ref(ref)
    return [ref.binary().hex(), owner.hex(), status.hex()]


def local_buffer(exported: list[str]) -> Any:
    """An object's raw buffer if this node's plasma has it, else None. The owner is not asked, and may be dead."""
    ray, core = sys.modules["ray"], _worker().core_worker
    object_id, owner, status = map(bytes.fromhex, exported)
    ref = ray.ObjectRef(object_id, owner)
    core.deserialize_and_register_object_ref(object_id, ray.ObjectRef.nil(), owner, status)
    try:
        # Not get_if_local(), which aborts the process when the object has gone.
        (found,) = core.get_objects([ref], 0)
    except ray.exceptions.GetTimeoutError:
        return None
    return found.data if found.metadata == b"PYTHON" else None  # other metadata stands for an error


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
