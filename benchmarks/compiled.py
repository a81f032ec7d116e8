"""A process's first `torch.compile` with an adopted cache, against one with its own warm cache and with none."""

import contextlib
import os
import statistics
import time
from pathlib import Path

import ray
import torch

import raywei
from benchmarks.common import remove, show, spread, verdict
from testkit.cluster import Node, call, started
from testkit.helpers import variables_under


def compile_once(folder: Path, cached: bool) -> tuple[float, float, int]:
    """Seconds in all, seconds to adopt, and Inductor's misses."""
    os.environ.update(variables_under(folder))
    from torch._dynamo.utils import counters

    layers = [torch.nn.TransformerEncoderLayer(64, 4, 128, activation="gelu", norm_first=True) for _ in range(2)]
    model, began = torch.nn.Sequential(*layers).eval(), time.perf_counter()
    with raywei.compile_cache("encoder") if cached else contextlib.nullcontext(), torch.no_grad():
        adopted = time.perf_counter()
        torch.compile(model)(torch.ones(16, 2, 64))
    return time.perf_counter() - began, adopted - began, counters["inductor"]["fxgraph_cache_miss"]


def sample(node: Node, cached: bool) -> tuple[float, float, int]:
    rank = node.start_rank()
    try:
        return ray.get(call(rank, compile_once, node.root.parent / "compilers", cached))
    finally:
        ray.kill(rank)


def run(scratch: Path, repeats: int) -> None:
    with started(scratch / "cluster") as cluster:
        first, ours, theirs = cluster.add(), [], []
        cold = sample(first, True)
        for _ in range(repeats):
            ours.append(sample(cluster.add(), True))
            theirs.append(sample(first, False))
    remove(scratch / "cluster")
    (seconds, adoptions, misses), (own_seconds, _, own_misses) = zip(*ours, strict=True), zip(*theirs, strict=True)
    ratio = statistics.median(seconds) / statistics.median(own_seconds)
    met = verdict(f"{ratio:.2f}x of 1.2x", ratio <= 1.2)
    rows = {
        "A fresh node that adopts": [spread(seconds, digits=2), spread(adoptions, digits=2), str(max(misses)), met],
        "A warm local cache": [spread(own_seconds, digits=2), "", str(max(own_misses)), ""],
        "No cache, and publishing": [f"{cold[0]:.2f}", "", str(cold[2]), ""],
    }
    show("A first torch.compile", ["Seconds", "Adopting", "Misses", "Target"], rows)
