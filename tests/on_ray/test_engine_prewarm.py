"""The parts of a prewarm for vLLM that need no engine."""

import contextlib
import hashlib
import time

import ray

import raywei
from raywei.cluster.kv import ray_kv
from raywei.common.progress import listening
from raywei.integrations.vllm.heartbeat import following_workers, start_heartbeat
from tests.prewarming.test_serve_config import model, write


def test_a_prewarm_that_gets_no_gpu_says_so_by_its_deadline(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYWEI_TIMEOUT_SECONDS", "2")
    (result,) = raywei.prewarm(
        serve_config=write(tmp_path / "serve.yaml", model("a/b", accelerator_type="A10"))
    ).results
    assert "no room for 1 of {'GPU': 1.0, 'accelerator_type:A10G': 0.001} within 2 s" in result.failure.message
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}


@ray.remote(num_cpus=0)
def work(name):
    with contextlib.ExitStack() as warm:
        start_heartbeat(name, warm)
        until = time.monotonic() + 4
        while time.monotonic() < until:
            hashlib.sha256(bytes(1 << 20))


def test_a_workers_work_is_the_prewarms_progress():
    heard = []
    with listening(heard.append), following_workers() as name:
        ray.get(work.remote(name))
        assert ray_kv.items(name)
    assert any(task is not heard[0] for task in heard)  # the first is this thread's own
    assert not ray_kv.items(name)
