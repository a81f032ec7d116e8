"""A prewarm whose driver is not on the cluster, or loses the GCS."""

import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest
import ray

import raywei
from testkit.helpers import eventually, published, python, run, save, weights
from tests.commands import command


@pytest.fixture
def client_address(cluster):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = [f"--address={cluster}", "--host=127.0.0.1", f"--port={port}", "--mode=legacy"]
    with subprocess.Popen([sys.executable, "-m", "ray.util.client.server", *options]) as server:
        try:
            eventually(lambda: is_listening(port))
            yield f"ray://127.0.0.1:{port}"
        finally:
            server.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_ray_client_is_refused_and_the_advice_works(client_address, cluster, root, tmp_path):
    code = """
        import logging, os, sys, ray, raywei
        logging.basicConfig(stream=sys.stdout)
        client, cluster, model, root = sys.argv[1:]
        ray.init(client)
        try:
            raywei.prewarm(model)
        except ValueError as error:
            print(error, "Made a store:", os.path.exists(root))
        print("In a task:", ray.get(ray.remote(raywei.prewarm).remote(model, root=root)).ok)
        os.environ["RAYWEI_ADDRESS"] = cluster
        print(raywei.load(model).carrier)
    """
    printed = run(python(code, client_address, cluster, save(tmp_path / "model", weights()), root))
    assert "cannot run through Ray Client" in printed
    assert "Made a store: False\nIn a task: True" in printed
    assert "connected by Ray Client" in printed
    assert (printed.split()[-1], len(published(root))) == ("file", 1)
    assert "Ray Client address" in command("status", "--address", client_address, code=2)["error"]["message"]


def test_a_failed_gcs_is_a_failure_with_a_code(tmp_path, monkeypatch):
    def nodes():
        raise ray.exceptions.RpcError("the GCS is away")

    monkeypatch.setattr(ray, "nodes", nodes)
    for arguments in ({"keys": "all"}, {"source": save(tmp_path / "model", weights())}):
        with pytest.raises(raywei.HostWeightError, match="the GCS is away") as raised:
            raywei.prewarm(**arguments)
        assert raised.value.failure.code == "domain_unavailable"


def test_ctrl_c_ends_a_wait_for_a_stopped_gcs(cluster):
    code = """
        import os, signal, sys, threading, time, ray
        from raywei import prewarm
        ray.init(sys.argv[1])
        os.kill(int(sys.argv[2]), signal.SIGSTOP)
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            prewarm(keys="all")
        except KeyboardInterrupt:
            os._exit(0)
        os._exit(1)
    """
    (gcs,) = (child for child in psutil.Process().children() if child.name() == "gcs_server")
    try:
        run(python(code, cluster, gcs.pid), timeout=40)
    finally:
        os.kill(gcs.pid, signal.SIGCONT)
