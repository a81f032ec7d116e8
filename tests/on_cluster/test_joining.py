"""A process that gave raywei only an address outlives that cluster, and keeps its own SIGTERM handler."""

import os
import signal
import subprocess
import sys

import pytest

HEAD = """
import sys
from raywei.cluster.connection import embedded_ray
with embedded_ray(num_cpus=1, object_store_memory=100 << 20) as address:
    print(address, flush=True)
    sys.stdin.read()
"""

SERVER = """
import pathlib, signal, sys, time, ray, raywei
from raywei.runtime.connection import joined
from raywei.settings import read_settings
from testkit.helpers import assert_same, save, weights

def hold():
    print("ready", flush=True)
    sys.stdin.readline()
    time.sleep(8)  # Ray would end a driver after 2 s

signal.signal(signal.SIGTERM, lambda *_: print("handled", flush=True))
model = save(pathlib.Path(sys.argv[1]), weights())
if sys.argv[2] == "during a call":
    with joined(read_settings()):
        lease = raywei.load(model)
        hold()
else:
    lease = raywei.load(model)
    hold()
signal.raise_signal(signal.SIGTERM)
assert_same(lease.tensors, weights())
print(lease.carrier, ray.is_initialized(), raywei.load(model).report.outcome)
"""


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["after a call", "during a call"])
def test_the_death_of_the_head_does_not_end_a_process_that_raywei_connected(root, tmp_path, moment):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HEAD], start_new_session=True, **pipes) as head:
        variables = {"RAYWEI_ADDRESS": head.stdout.readline().strip(), "RAY_gcs_rpc_server_reconnect_timeout_s": "2"}
        command = [sys.executable, "-c", SERVER, tmp_path / "model", moment]
        server = subprocess.Popen(command, env=os.environ | variables, **pipes)
        try:
            assert server.stdout.readline() == "ready\n"
        finally:
            os.killpg(head.pid, signal.SIGKILL)
    try:
        assert server.communicate("\n", timeout=120)[0] == "handled\nplasma False local_hit\n"
    finally:
        server.kill()
    assert server.returncode == 0
