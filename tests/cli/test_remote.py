"""What `--address http://...` refuses before any job runs. Real jobs are in tests/on_cluster."""

import os
import socket

import pytest
import yaml

from testkit.fake_hub import FakeHub
from tests.terminal import invoke


@pytest.fixture
def closed_port(monkeypatch):
    monkeypatch.setattr("raywei.cluster.ray_private.dashboard_credentials", dict)
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unlistening.getsockname()[1]}"


def test_a_check_fails_if_the_dashboard_does_not_answer(closed_port):
    done = invoke("prewarm", "org/model", "--check", "--address", closed_port, "--json")
    assert (done.exit_code, f"at {closed_port} does not answer" in done.stdout) == (1, True)


def test_another_server_and_a_login_are_refused(closed_port):
    with FakeHub() as hub:
        done = invoke("status", "--address", hub.url)
        hub.shutdown()
    assert (done.exit_code, "is not a Ray dashboard" in done.stderr) == (2, True)
    done = invoke("status", "--address", closed_port.replace("//", "//me:hunter22@"))
    assert (done.exit_code, "hunter22" in done.output) == (2, False)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["prewarm", "org/model"], "org/model is a path on this machine"),
        (["publish", "policy", "./org/model"], "./org/model is a path on this machine"),
        (["prewarm", "-f", "org/plan.yaml"], "model is a path on this machine"),
        (["prewarm", "org/other", "--kwarg", "lora=[{source: org/model}]"], "org/model is a path on this machine"),
        (["prewarm", "-f", "org/lora.yaml"], "model is a path on this machine"),
        (["prewarm", "org/other", "--root", "cache"], "--root cache is relative"),
        (["prewarm", "-f", "absent.yaml"], "The plan absent.yaml cannot be read"),
    ],
)
def test_what_cannot_travel_is_refused(closed_port, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "org/model").mkdir(parents=True)
    (tmp_path / "org/plan.yaml").write_text("models: [{source: model}]")
    (tmp_path / "org/lora.yaml").write_text("models: [{source: org/other, kwargs: {lora: model}}]")
    done = invoke(*arguments, "--address", closed_port)
    assert (done.exit_code, cause in done.stderr) == (2, True), done.stderr


def test_a_host_name_with_an_empty_label_is_bad_input(closed_port):
    done = invoke("status", "--address", "http://head..invalid:8265")
    assert (done.exit_code, "must have the form" in done.stderr) == (2, True)


def test_a_plan_from_a_pipe_travels_with_its_text_and_without_its_comments(closed_port, monkeypatch):
    sent = {}
    monkeypatch.setattr("raywei.cli.remote._run", lambda address, words, files: sent.update(files) or 0)
    reader, writer = os.pipe()
    os.write(writer, "\ufeff# hunter22\r\nmodels:\r\n- {source: org/é, revision: 1.10, tp: 2}\r\n".encode())
    os.close(writer)
    assert invoke("prewarm", "-f", f"/dev/fd/{reader}", "--address", closed_port).exit_code == 0
    os.close(reader)
    (plan,) = sent.values()
    assert yaml.safe_load(plan) == {"models": [{"source": "org/é", "revision": "1.10", "tp": 2}]}
    assert b"hunter22" not in plan
