"""Every query of the Grafana dashboard, against a real Prometheus that scrapes a real cluster."""

import contextlib
import json
import math
import re
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request

import pytest
import ray
import torch
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

import raywei
from raywei import metrics
from testkit.cluster import call, results, started
from testkit.helpers import IDENTITY, MIB, eventually, persisted, save
from tests.terminal import invoke

# As Grafana fills them in. The interval takes in all that the test does.
VARIABLES = {"$__interval_ms": "600000", "$__interval": "10m", "$__range": "1h"}
VARIABLES |= dict.fromkeys(("$SessionName", "$Instance", "$Cluster"), ".*")


@contextlib.contextmanager
def prometheus(folder, targets):
    """Yield a function that calls its API."""
    program = shutil.which("prometheus")
    assert program, "`prometheus` is not on PATH. The Makefile installs it."
    job = {"job_name": "ray", "static_configs": [{"targets": targets}]}
    for header in get_auth_headers_if_auth_enabled({}).values():
        job["authorization"] = {"credentials": header.removeprefix("Bearer ")}
    (folder / "prometheus.yml").write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def ask(path, **parameters):
        with urllib.request.urlopen(f"http://{address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}") as page:
            return json.load(page)["data"]

    def is_ready():
        with contextlib.suppress(urllib.error.URLError):
            return ask("query", query="min(up) == 1")["result"]

    with subprocess.Popen([program, f"--web.listen-address={address}", "--log.level=error"], cwd=folder) as server:
        try:
            eventually(is_ready)
            yield ask
        finally:
            server.kill()


HELD = []


def load(source):
    HELD.append(raywei.load(source, mode="required"))
    return HELD[-1].report.outcome


def publish_and_load(number):
    raywei.publish("policy", {"w": torch.full([4], number)})
    return load("raywei://policy")


def fail():
    with pytest.raises(raywei.HostWeightError):
        raywei.load(IDENTITY)
    # tests/on_ray/test_metrics.py and the tests of each fault cover when these are counted.
    metrics.count_corruption("file")
    metrics.count_persistence_failure("enospc")


@pytest.mark.slow
def test_each_panel_shows_what_the_cluster_did(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_metrics_report_interval_ms", "1000")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert invoke("dashboard", tmp_path).exit_code == 0
    dashboard = json.loads((tmp_path / "raywei_grafana_dashboard.json").read_text())
    model, spare = (save(tmp_path / name, {"w": torch.rand(size * MIB // 4)}) for name, size in (("a", 8), ("b", 2)))

    with started(tmp_path / "cluster") as cluster:
        first, second = (cluster.add(labels={"place": place}).start_rank() for place in "12")
        ports = {node["NodeID"]: node["MetricsExportPort"] for node in ray.nodes()}
        one, two = (f"127.0.0.1:{ports[node.id]}" for node in cluster.nodes)
        with prometheus(tmp_path, [one, two]) as ask:

            def panels(variables=VARIABLES):
                """Map each panel's title to its values by legend, as Grafana would draw them."""
                shown = {panel["title"]: {} for panel in dashboard["panels"]}
                for panel in dashboard["panels"]:
                    for target in panel["targets"]:
                        query = re.sub(r"\$\w+", lambda name: variables[name[0]], target["expr"])
                        for series in ask("query", query=query)["result"]:
                            legend = target["legendFormat"].replace("{{", "{").replace("}}", "}")
                            shown[panel["title"]][legend.format(**series["metric"])] = float(series["value"][1])
                return shown

            loads = [results(call(rank, load, model)) for rank in (first, second, first, first)]
            assert loads == ["local_production", "remote_import", "local_hit", "local_hit"]
            assert [results(call(first, publish_and_load, n)) for n in (1, 2)] == ["local_production"] * 2
            assert results(call(second, load, "raywei://policy@1")) == "remote_import"
            results(call(second, fail))
            assert results(call(second, warm_and_evict, spare))

            def expected(shown):
                about = {"abs": 0.05 * MIB}  # headers, manifests and the versions
                assert shown.pop("Loads") == {"loads": 8}
                assert shown.pop("Hit rate") == {"hits": 2 / 8}
                assert shown.pop("Loads without the cache") == {"loads": 1}
                outcomes = {"local_production": 3, "remote_import": 2, "local_hit": 2, "failed": 1}
                assert shown.pop("Hits and misses") == outcomes | {"prewarms": 1}
                times = shown.pop("Time to ready")
                assert set(times) == {f"{one}, {n}" for one in outcomes for n in ("median", "95th percentile")}
                assert all(0 < seconds < math.inf for seconds in times.values())
                origins = {"produced": 10 * MIB, "peer": 8 * MIB, "stored": 16 * MIB}
                assert shown.pop("Bytes by origin") == pytest.approx(origins, **about)
                moved = {name: rate * 600 for name, rate in shown.pop("Transfer rates").items()}
                assert moved == pytest.approx({"sent, peer": 8 * MIB, "received, peer": 8 * MIB}, **about)
                for title in ("Plasma", "Disk"):
                    assert shown.pop(title) == pytest.approx({one: 8 * MIB, two: 8 * MIB}, **about)
                assert shown.pop("Evicted") == pytest.approx({"file": 2 * MIB}, **about)
                assert shown.pop("Versions loaded") == {"policy, newest": 2, "policy, oldest": 1}
                stored = sum(len(list(persisted(node.root).glob("artifacts/*"))) for node in cluster.nodes)
                assert shown.pop("Artifacts and leases") == {"artifacts": stored, "leases": 7}
                assert shown.pop("Failures") == {
                    "producer_unavailable": 1,
                    "corrupt file": 1,
                    "not persisted, enospc": 1,
                }
                assert shown == {}

            settled(lambda: expected(panels()))
            assert panels(VARIABLES | {"$Instance": two})["Loads"] == {"loads": 3}

            def counts_only_what_is_new():
                assert set(panels(VARIABLES | {"$__interval": "4s"})["Hits and misses"].values()) == {0}

            settled(counts_only_what_is_new)
            offered = {}
            for variable in dashboard["templating"]["list"][1:]:
                series, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]["query"]).groups()
                offered[variable["name"]] = ask(f"label/{label}/values", **{"match[]": series})
            assert (len(offered.pop("SessionName")), offered) == (1, {"Instance": sorted([one, two]), "Cluster": []})


def warm_and_evict(source):
    from raywei.admin.maintenance import ArtifactFilter, evict
    from raywei.store.domain import read_domain

    (result,) = raywei.prewarm(source, labels={"place": "2"}).results
    choice = ArtifactFilter((result.artifacts[0].identity.key,))
    return evict(choice, False, read_domain(result.root))[0]["evicted"]


def settled(check):
    """Metrics take a few seconds to arrive. The last failure is the one that is shown."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with contextlib.suppress(AssertionError):
            return check()
        time.sleep(1)
    return check()


def test_the_dashboard_is_printed_and_a_missing_folder_is_named(tmp_path):
    panels = json.loads(invoke("dashboard").stdout)["panels"]
    assert len({(panel["gridPos"]["x"], panel["gridPos"]["y"]) for panel in panels}) == len(panels) > 10
    result = invoke("dashboard", tmp_path / "absent")
    assert (result.exit_code, f"into the folder {tmp_path}/absent: No such file" in result.stderr) == (2, True)
