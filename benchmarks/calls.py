"""What a start and a prewarm ask of the Hub and the GCS, by the size of the cluster. These are counts, not times."""

import importlib
import os
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import ray
import torch

import raywei
from benchmarks.common import show
from raywei.sources import hub_api
from testkit import simulation, threaded_nodes
from testkit.call_log import logging_calls
from testkit.cluster import call, started
from testkit.fake_hub import FakeHub
from testkit.helpers import save_sharded

REAL, SIMULATED = (2, 4, 8), (8, 64, 256, 1024)
SETTLE_SECONDS = 3  # in which the coordinators persist and advertise, which counts too


def import_all() -> None:
    """So that the ranks begin together."""
    importlib.import_module("raywei.checkpoint.load")
    hub_api.identity(None)


def load(repo: str) -> str:
    with raywei.load(repo, mode="required") as lease:
        return str(lease.report.outcome)


def count(folder: Path, size: int) -> dict[str, int]:
    folder.mkdir()
    counts: dict[str, int] = {}
    with FakeHub() as hub, FakeHub.reached_at(hub.url), logging_calls(folder) as new_calls:
        for repo in ("loaded", "prewarmed"):
            hub.push(f"org/{repo}", save_sharded(folder / repo, {name: torch.rand(64) for name in "abcd"}))
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "RAYWEI_ROOT": str(folder / "head/store")}
        with (
            mock.patch.dict(os.environ, variables),
            mock.patch("huggingface_hub.constants.HF_HUB_CACHE", str(folder / "head/hub")),
            started(folder) as cluster,
        ):
            ranks = [cluster.add(f"node{number}").start_rank() for number in range(size)]
            ray.get([call(rank, import_all) for rank in ranks])

            def start() -> list[str]:
                return sorted(ray.get([call(rank, load, "org/loaded") for rank in ranks]))

            operations: dict[str, Callable[[], bool]] = {
                "Cold start": lambda: start() == ["local_production"] + ["remote_import"] * (size - 1),
                "Warm start": lambda: start() == ["local_hit"] * size,
                "Prewarm": lambda: raywei.prewarm("org/prewarmed").ok,
            }
            for name, operation in operations.items():
                hub.requests.clear()
                new_calls()
                assert operation(), name
                time.sleep(SETTLE_SECONDS)
                lines = new_calls()
                calls = [(node, what) for node, kind, what in lines if kind == "gcs"]
                counts[f"{name}: Hub requests"] = hub.requests.total()
                counts[f"{name}: GCS calls per node"] = round(len(calls) / size)
                counts[f"{name}: the same, without repeats"] = round(len({*calls}) / size)
                counts[f"{name}: tasks and actors"] = len(lines) - len(calls)
        hub.shutdown()
    return counts


def simulate(size: int) -> dict[str, int]:
    def mean(calls: Counter[object]) -> int:
        return round(calls.total() / size)

    (requests, resolving), (tasks, scanning) = threaded_nodes.resolve_branch(size), threaded_nodes.scan(size)
    return {
        "Resolving a branch: Hub requests": requests,
        "Resolving a branch: GCS calls per node": mean(resolving),
        "Electing a producer that takes 10 s: GCS calls per node": mean(simulation.cold_start(size)),
        "A warm vote of one cohort over all nodes: GCS calls per node": mean(simulation.warm_cohort(size)),
        "Asking all nodes for a key, as a prewarm does: tasks": tasks,
        "Asking all nodes for a key: GCS calls per node": mean(scanning),
    }


def run(scratch: Path, shrink: int) -> None:
    """With any `shrink`, only the two smallest sizes of each kind are counted."""
    sizes = slice(2 if shrink > 1 else None)
    real = {size: count(scratch / str(size), size) for size in REAL[sizes]}
    simulated = {size: simulate(size) for size in SIMULATED[sizes]}
    for title, found in (("Calls on real raylets", real), ("Calls on simulated nodes", simulated)):
        rows = {name: [f"{one[name]:,}" for one in found.values()] for name in next(iter(found.values()))}
        show(title, [f"{size:,} nodes" for size in found], rows)
