"""Named to run first, before the shared cluster starts."""

import json
import os
import subprocess
import sys
import tempfile

import pytest

pytestmark = [pytest.mark.timeout(500), pytest.mark.slow("namespaces")]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("namespaces")
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # or the head would try to ask which cloud it is on
    unshare = ["unshare", "-Urn", "--pid", "--fork", "--kill-child", "--mount-proc"]
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as short:
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY")}
        env |= {"HOME": str(folder), "RAY_TMPDIR": short, "PATH": env["PATH"] + ":/usr/sbin"}
        env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex(), "RAY_USAGE_STATS_ENABLED": "0"}
        command = [*unshare, sys.executable, "-m", "tests.on_cluster.namespaces", folder]
        done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, timeout=450, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def test_a_prewarm_runs_under_ray_job_submit(seen):
    code, log = seen["job"]
    assert (code, "Prewarmed 1 model on 3 nodes" in log) == (0, True), log
    (key,) = seen["prewarmed"][0]
    assert seen["prewarmed"] == [[key]] * 3


def test_a_sender_that_is_cut_off_during_a_transfer_is_skipped_for_the_next(seen):
    assert seen["cut"] == ["remote_import", True, 60, 0]
