"""Metrics, as Prometheus would scrape them."""

import subprocess
import time
import urllib.request

import ray
from prometheus_client.parser import text_string_to_metric_families
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

import raywei
from raywei import metrics
from testkit.helpers import eventually, python, save, weights


def scrape():
    time.sleep(0.2)
    (node,) = ray.nodes()
    url = f"http://127.0.0.1:{node['MetricsExportPort']}/metrics"
    with urllib.request.urlopen(urllib.request.Request(url, headers=get_auth_headers_if_auth_enabled({}))) as page:
        ours = "".join(line for line in page.read().decode().splitlines(True) if "ray_raywei_" in line)
    return [sample for family in text_string_to_metric_families(ours) for sample in family.samples]


def total(samples, name, **labels):
    return sum(s.value for s in samples if s.name == f"ray_raywei_{name}" and labels.items() <= s.labels.items())


def test_metrics_reach_prometheus_from_a_process_that_reconnects_and_forks(root, tmp_path, cluster):
    code = """
        import os, sys, ray, raywei
        from raywei import metrics
        from testkit.helpers import IDENTITY, runtime
        raywei.load(sys.argv[2])
        ray.init(sys.argv[1])
        metrics.count_corruption("file")
        ray.shutdown()
        metrics.count_corruption("plasma")
        ray.init(sys.argv[1])
        if not os.fork():
            metrics._recorder = lambda *_: os._exit(1)
            metrics.count_corruption("plasma")
            os._exit(0)
        assert os.wait()[1] == 0
        leases = [raywei.load(sys.argv[2], dtype="bf16") for _ in range(3)]
        runtime(os.environ["RAYWEI_ROOT"]).resolve(IDENTITY)
        metrics.count_corruption("file")
        metrics.count_eviction("plasma", 5)
        metrics.count_transfer("received", "remote", 7)
        print(ray.get_runtime_context().get_worker_id(), flush=True)
        sys.stdin.read()
    """
    command = python(code, cluster, save(tmp_path / "model", weights()))
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        worker = process.stdout.readline().strip()
        assert worker
        eventually(lambda: total(scrape(), "transferred_bytes_total", WorkerId=worker))
        eventually(lambda: total(scrape(), "leases") >= 3)
        everything = scrape()
    samples = [sample for sample in everything if sample.labels["WorkerId"] == worker]
    outcomes = ("local_production", "local_hit", "canonical_fallback")
    assert [total(samples, "resolutions_total", outcome=outcome) for outcome in outcomes] == [1, 2, 1]
    assert [total(samples, "resolution_seconds_count", outcome=outcome) for outcome in outcomes] == [1, 2, 1]
    assert total(samples, "resolutions_total", carrier="plasma") == 3
    assert total(samples, "failures_total", code="producer_unavailable") == 1
    assert [total(samples, "corruptions_total", tier=tier) for tier in ("file", "plasma")] == [1, 0]
    assert [total(samples, name, tier="plasma") for name in ("evictions_total", "evicted_bytes_total")] == [1, 5]
    assert total(samples, "transferred_bytes_total", direction="received", channel="remote") == 7
    assert min(total(everything, "bytes", tier="file"), total(everything, "artifacts")) > 0
    assert str(tmp_path) not in str(everything)


def test_failing_metrics_change_no_outcome(root, tmp_path, monkeypatch):
    tried = []

    def broken(*arguments):
        tried.append(arguments)
        raise RuntimeError

    monkeypatch.setattr(metrics, "_recorder", broken)
    lease = raywei.load(save(tmp_path / "model", weights()), carrier="file")
    assert (lease.report.outcome, bool(tried)) == ("local_production", True)
