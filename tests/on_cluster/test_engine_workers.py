"""An engine's subprocess joins the raylet of the process that started it, although the host has several."""

import os
import subprocess
import sys
from unittest import mock

from raywei.settings import export_engine_address

WORKER = """
from raywei.cluster import ray_private
from raywei.runtime.connection import joined
from raywei.settings import engine_address, read_settings

with joined(read_settings(address=engine_address())):
    print(ray_private.connected_node())
"""


def joined_node(address, node):
    with mock.patch.dict(os.environ):
        export_engine_address(address, node)
        return subprocess.check_output([sys.executable, "-c", WORKER], text=True).strip()


def test_a_worker_joins_its_engines_raylet_or_else_any_of_its_host(cluster):
    node = cluster.nodes[-1]
    assert joined_node(cluster.address, node.id) == node.id
    assert joined_node(cluster.address, "0" * 56) == cluster.head.id
