"""A prewarm whose driver is not on the cluster, or loses the GCS or the source."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from unittest import mock

import psutil
import pytest
import ray

import raywei
from raywei.contracts.failures import bad_argument, unavailable
from raywei.prewarming import distribution
from raywei.prewarming.options import PrewarmOptions
from raywei.settings import read_settings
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


def test_a_check_fails_if_the_head_stops_once_the_nodes_are_chosen(cluster, tmp_path):
    code = """
        import os, signal, sys, ray, raywei
        from raywei.cluster import calls
        from raywei.prewarming import checking

        def alive_nodes(real=checking.alive_nodes):
            nodes = real()
            os.kill(int(sys.argv[2]), signal.SIGSTOP)
            calls.GCS_SECONDS = 1
            return nodes

        ray.init(sys.argv[1])
        checking.alive_nodes = alive_nodes
        try:
            raywei.prewarm(sys.argv[3], check=True)
        except raywei.HostWeightError as error:
            print(error.failure.code, flush=True)
        os._exit(0)
    """
    (gcs,) = (child for child in psutil.Process().children() if child.name() == "gcs_server")
    try:
        printed = run(python(code, cluster, gcs.pid, save(tmp_path / "model", weights())), timeout=60)
    finally:
        os.kill(gcs.pid, signal.SIGCONT)
    assert printed.split() == ["domain_unavailable"]


@pytest.mark.parametrize(("failure", "tries"), [(unavailable("The Hub is away."), 2), (bad_argument("No model."), 1)])
def test_a_watch_tries_its_source_again_only_if_that_may_help(tmp_path, root, monkeypatch, failure, tries):
    settled, seen = mock.Mock(wraps=distribution._settled, side_effect=[failure, mock.DEFAULT]), []

    def observe(result):
        seen.append(result)
        if not result.failure:
            raise KeyboardInterrupt

    for name, value in {"_settled": settled, "_RETRY_SECONDS": 0, "_WATCH_SECONDS": 0}.items():
        monkeypatch.setattr(distribution, name, value)
    task = PrewarmOptions().task(save(tmp_path / "model", weights()), None)
    with contextlib.nullcontext() if tries == 2 else pytest.raises(ValueError, match="No model"):
        assert distribution.run_prewarm([task], read_settings(), root, watch=True, observer=observe).ok
    assert (len(seen), len(published(root))) == (tries, tries - 1)
