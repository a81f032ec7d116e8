"""The command with no cluster to join."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import raywei
from raywei.store import locks
from testkit.fake_hub import FakeHub
from testkit.helpers import cli, eventually, leftovers, llama, publish, published, python, run, runtime, save, weights
from tests.terminal import NASTY, SHOWN, invoke


@pytest.fixture(autouse=True)
def ray_folder(monkeypatch):
    """So that no cluster that was started on this machine is found. The path must be short, for Ray's sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        yield Path(folder)


@pytest.fixture
def no_room_for_ray(tmp_path, monkeypatch):
    """An embedded Ray cannot start, which spares a test that is not about it five seconds."""
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path / ("too-long-for-a-socket" * 5)))


def test_prewarm_goes_on_if_its_ray_cannot_start_then_ls_then_a_hit(root, tmp_path, no_room_for_ray):
    model = save(tmp_path / "my [red]modèle\x1b[2J", {"fc.weight": torch.ones(1024, 1024)})
    (tmp_path / "plan.yaml").write_text("fc: colwise\n")
    done = cli("prewarm", model, "--dtype", "bf16", "--tp", 2, "--tp-plan", tmp_path / "plan.yaml")
    assert done.returncode == 0, done.stderr
    assert all(
        words in done.stderr for words in ("embedded", "did not start", "Fingerprinting", "Converting", "2.0/2.0 MiB")
    )
    assert done.stdout.count("1.0 MiB  produced") == 2

    listed = invoke("ls").stdout
    assert "my [red]modèle\\x1b[2J  bfloat16  1 of 2  1.0 MiB  ready" in listed
    assert "\x1b" not in listed + done.stdout + done.stderr
    lease = raywei.load(model, dtype="bf16", tp_size=2, tp_rank=1, tp_plan={"fc": 0})
    assert lease.report.outcome == "local_hit"
    artifacts = json.loads(invoke("ls", "--json").stdout)["artifacts"]
    assert [artifact["key"] for artifact in artifacts if artifact["leases"]] == [lease.identity.key]


def test_the_embedded_ray_listens_on_loopback_and_sends_nothing(root, tmp_path):
    """In a namespace with a routable interface that leads nowhere, and none of the settings that tests run with."""
    code = """
        import os, subprocess, sys, time
        from pathlib import Path
        Path("/proc/sys/net/ipv6/conf/default/disable_ipv6").write_text("1")
        for step in (
            "link set lo up", "link add out type veth peer name sink", "addr add 192.0.2.2/24 dev out",
            "link set sink up", "link set out up", "route add default via 192.0.2.1",
        ):
            subprocess.run(["ip", *step.split()], check=True)
        clean = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_E", "RAY_U", "HF_"))}
        command = subprocess.Popen([sys.executable, "-m", "raywei.cli", "prewarm", sys.argv[1]], env=clean, stdout=2)
        listening = set()
        while command.poll() is None:
            for table in ("tcp", "tcp6"):
                rows = map(str.split, Path("/proc/net", table).read_text().splitlines()[1:])
                listening |= {row[1].split(":")[0][-8:] for row in rows if row[3] == "0A"}
            time.sleep(0.05)
        (out,) = (line.split() for line in Path("/proc/net/dev").read_text().splitlines() if "out:" in line)
        print(command.returncode, sorted(listening), "packets sent:", out[10])
    """
    env = os.environ | {"HOME": str(tmp_path), "PATH": os.environ["PATH"] + ":/usr/sbin"}
    printed = run(python(code, save(tmp_path / "model", weights()), wrapper=["unshare", "-Urn"]), env=env)
    assert printed.strip() == "0 ['0100007F'] packets sent: 0"
    assert len(published(root)) == 1


def test_bad_input_is_one_line_and_exit_code_2(root, tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    done = cli("prewarm", tmp_path, "--json")
    (error,) = [line for line in done.stderr.splitlines() if line.startswith("Error")]
    assert f"{tmp_path}/model.safetensors is a Git LFS pointer" in error
    assert (done.returncode, "Traceback" in done.stderr, published(root)) == (2, False, [])
    assert json.loads(done.stdout)["error"]["code"] == "canonical_source_failed"


def test_a_failing_cache_is_exit_code_1(root, tmp_path, no_room_for_ray):
    runtime(root, capacity=raywei.CapacityPolicy(max_artifact_bytes=10))
    done = invoke("prewarm", save(tmp_path / "model", weights()))
    assert (done.exit_code, "max_artifact_bytes" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["--dtype", "int3"], 2, "dtype must be"),
        (["--tp", 3], 2, "sizes that work: 1, 2, 4"),
        (["--tp-plan", "absent.yaml"], 2, "absent.yaml cannot be read"),
        (["--address", "ray://127.0.0.1:10001"], 2, "host:port"),
        (["--address", "127.0.0.1:1"], 1, "Cannot join the Ray cluster at 127.0.0.1:1"),
        (["--address", "auto"], 1, "No running Ray cluster"),
        (["--key", "a" * 64], 2, "one of these"),
        (["--label", "pool"], 2, "NAME=VALUE"),
        (["--resource", "GPU=many"], 2, "resources.GPU"),
    ],
)
def test_other_errors(tmp_path, no_room_for_ray, arguments, code, cause):
    tensors, config = llama()
    result = invoke("prewarm", save(tmp_path / "model", tensors, config=config), *arguments)
    assert (result.exit_code, cause in result.stderr) == (code, True), result.stderr


def test_ctrl_c_ends_a_wait_and_its_ray(root, tmp_path, ray_folder):
    model = save(tmp_path / "model", weights())
    identity = raywei.load(model, root=tmp_path / "elsewhere").identity
    runtime(root)
    with locks.acquire(f"{root}/locks/{identity.key}.build.lock", exclusive=True, timeout=0):
        command = [sys.executable, "-m", "raywei.cli", "prewarm", model]
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
        eventually(lambda: list(root.glob("raywei/coordinators/*")))
        os.killpg(process.pid, signal.SIGINT)
        printed = process.communicate(timeout=60)[1]
    assert (process.returncode, "Interrupted" in printed, "Traceback" in printed) == (130, True, False)
    assert published(root) == leftovers(root) == []

    def command_lines():
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                yield path.read_bytes()

    eventually(lambda: not any(bytes(ray_folder) in line for line in command_lines()))


def test_looking_creates_no_store(root):
    assert "No artifacts" in invoke("ls").stdout
    assert json.loads(invoke("status", "--json").stdout) == {
        "cluster": None,
        "domains": [],
        "elections": [],
        "cohorts": [],
        "problems": [],
    }
    assert "No Ray cluster" in invoke("down").stdout
    assert not root.exists()


def test_status_passes_over_a_dead_cluster_and_shows_unnamed_artifacts(root, ray_folder):
    (ray_folder / "ray").mkdir()
    (ray_folder / "ray/ray_current_cluster").write_text("127.0.0.1:1")
    key = publish(root).name
    result = invoke("status")
    assert (result.exit_code, "does not answer" in result.stderr) == (0, True)
    assert all(words in result.stdout for words in ("Ray cluster: none", "Coordinator: not running", key[:12]))


def test_the_port_of_something_else_is_refused_at_once():
    with FakeHub() as server:
        result = invoke("status", "--address", f"127.0.0.1:{server.server_port}")
        server.shutdown()
    assert (result.exit_code, "not a Ray head's port" in result.stderr) == (1, True)


@pytest.mark.parametrize("arguments", [[NASTY], ["ls", NASTY], ["ls", f"--{NASTY}"], ["inspect", NASTY]])
def test_a_usage_error_shows_its_argument_as_text(arguments):
    result = invoke(*arguments)
    assert (result.exit_code, "[red]x[/red]" in result.stderr, "\x1b" in result.stderr) == (2, True, False)


def test_a_terminals_bars_and_tables_show_names_as_text(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    code = """
        import sys
        from raywei.cli import bars, output
        from raywei.common.progress import ProgressTask as Task
        with bars.progress_bars():
            Task(sys.argv[1], 2).advance(1)
            Task("Converting", 2, where=sys.argv[1]).advance(1)
        output.table([sys.argv[1]], [[sys.argv[1]]])
    """
    done = subprocess.run(python(code, NASTY), capture_output=True, text=True, env=os.environ | {"COLUMNS": "200"})
    assert all("\x1b[" in printed and printed.count(SHOWN) >= 2 for printed in (done.stdout, done.stderr)), done.stderr
    assert "\x1b]0;" not in done.stdout + done.stderr


def test_a_log_gets_no_bar_for_work_elsewhere():
    code = """
        from raywei.cli import bars
        from raywei.common.progress import ProgressTask
        bars._LOG_SECONDS = 0
        with bars.progress_bars():
            ProgressTask("Starting vLLM", where="loader").advance()
    """
    assert subprocess.run(python(code), capture_output=True, text=True).stderr.strip() == "loader: Starting vLLM"
