"""Cold publication: the same producer writes the same tensors from memory, through each library's `resolve`."""

import os
import statistics
import tempfile
import time
from pathlib import Path

import torch

import raywei
from benchmarks.common import TENSOR_COUNTS, random_weights, remove, runtime_on, show, spread, verdict
from raywei.cluster.connection import embedded_ray
from testkit.helpers import eventually
from testkit.peer import DictProducer, identity_of, vllm_omni

RAYWEI, STAGED, OMNI, BARE = "raywei", "raywei, and staged in plasma", "vLLM-Omni", "write and fsync alone"


def publish(contender: str, root: Path, weights: dict, tmpfs: bool) -> float:
    if contender == BARE:
        root.mkdir()
        started = time.perf_counter()
        with open(root / "bytes", "wb") as file:
            for tensor in weights.values():
                file.write(tensor.view(torch.uint8).numpy())
            os.fsync(file.fileno())
        return time.perf_counter() - started
    api = vllm_omni() if contender == OMNI else raywei
    options = {} if contender == OMNI else {"carrier": "plasma" if contender == STAGED else "file"}
    runtime = runtime_on(api, root, tmpfs=tmpfs, **options)
    # A tiny artifact first, which starts raywei's coordinator: a node does that once, not for each model.
    for name, tensors in (("first", random_weights(1, 1024)), ("timed", weights)):
        identity = identity_of(api, name)
        producer = DictProducer(api, identity, tensors)
        started = time.perf_counter()
        resolution = runtime.resolve(identity, producer=producer)
        seconds = time.perf_counter() - started
        assert resolution.report.outcome == "local_production", resolution.report
        resolution.lease.close()
        if contender != OMNI:
            eventually(lambda: list(root.glob("raywei/coordinators/*")))
    return seconds


def measure(folder: Path, count: int, repeats: int, tmpfs: bool) -> dict[str, list[float]]:
    weights = random_weights(count)
    samples = {name: [] for name in (RAYWEI, STAGED, OMNI, BARE) if not (tmpfs and name == STAGED)}
    for _ in range(repeats):
        for contender, seconds in samples.items():
            seconds.append(publish(contender, folder / "publish", weights, tmpfs))
            remove(folder / "publish")
    return samples


def run(scratch: Path, repeats: int) -> None:
    with embedded_ray(num_cpus=1, object_store_memory=4 << 30), tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        for medium, folder, target in (("disk", scratch, 1.0), ("tmpfs", Path(memory), 1.3)):
            results = [measure(folder, count, repeats, medium == "tmpfs") for count in TENSOR_COUNTS]
            rows = {name: [spread(result[name], digits=2) for result in results] for name in results[0]}
            ratios = [statistics.median(result[OMNI]) / statistics.median(result[RAYWEI]) for result in results]
            rows[f"Speed-up over {OMNI}"] = [verdict(f"{r:.2f}x, target {target:g}x", r >= target) for r in ratios]
            show(f"Publishing 1 GiB to {medium}, s", [f"{count:,} tensors" for count in TENSOR_COUNTS], rows)
