"""Ray's real autoscaler, whose nodes are raylets on this machine with a root each.

`ray.cluster_utils.AutoscalingCluster` is not used, because it runs `ray stop`, which ends every Ray on the machine.
"""

import contextlib
import json
import os
import socket
from pathlib import Path
from unittest import mock

import psutil
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FakeMultiNodeProvider
from ray.autoscaler._private.monitor import BASE_READONLY_CONFIG

from raywei.cluster import ray_private


class Provider(FakeMultiNodeProvider):
    """It runs in the autoscaler's process, and notes the processes that it starts."""

    def _create_node_with_resources_and_labels(self, *arguments):
        with self.lock:
            folder = Path(self.provider_config["folder"], f"node{self._next_node_id + 1}")
            own = {"RAYWEI_ROOT": str(folder / "store"), "HF_HOME": str(folder / "hub")}
            with mock.patch.dict(os.environ, own), ray_private.loopback_only_start():
                super()._create_node_with_resources_and_labels(*arguments)
            node = self._nodes[max(self._nodes.keys() - {FAKE_HEAD_NODE_ID})]["node"]
            pids = [one.process.pid for kind in node.all_processes.values() for one in kind]
            folder.mkdir(exist_ok=True)
            (folder / "processes").write_text(json.dumps([(pid, psutil.Process(pid).create_time()) for pid in pids]))


@contextlib.contextmanager
def autoscaled(folder, idle_seconds, version=2):
    """Up to three workers, each with the resource "worker". The root of the Nth is `folder/nodeN/store`."""
    from testkit.cluster import QUICK_HEALTH_CHECKS, started  # which imports torch

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    provider = {"type": "external", "module": f"{__name__}.Provider", "disable_node_updaters": True}
    provider |= {"folder": str(folder), "gcs_address": f"127.0.0.1:{port}", "launch_multiple": version == 2}
    resources = {"CPU": 1, "worker": 1, "object_store_memory": 100 << 20}
    config = BASE_READONLY_CONFIG | {"max_workers": 3, "idle_timeout_minutes": idle_seconds / 60}
    config["provider"] = config["provider"] | provider
    config["available_node_types"] = config["available_node_types"] | {
        "worker": {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": 3}
    }
    (folder / "autoscaler.json").write_text(json.dumps(config))
    variables = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    variables |= dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), FAKE_HEAD_NODE_ID)
    head = {"gcs_server_port": port, "autoscaling_config": str(folder / "autoscaler.json")}
    head["_system_config"] = QUICK_HEALTH_CHECKS | {"enable_autoscaler_v2": version == 2}
    try:
        with contextlib.ExitStack() as stack:
            with mock.patch.dict(os.environ, variables):
                cluster = stack.enter_context(started(folder, **head))
            yield cluster
    finally:
        for pid, created in (one for path in folder.glob("node*/processes") for one in json.loads(path.read_text())):
            with contextlib.suppress(psutil.NoSuchProcess):
                if (process := psutil.Process(pid)).create_time() == created:
                    process.kill()
