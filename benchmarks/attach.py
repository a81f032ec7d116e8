"""A connected rank's first attach, with all tensors in hand. Every sample is a fresh Ray actor."""

import statistics
import time
from pathlib import Path

import ray
from safetensors.torch import load_file

import raywei
from benchmarks.common import TENSOR_COUNTS, remove, runtime_on, save_checkpoint, show, spread, verdict
from raywei.cluster.connection import embedded_ray
from testkit.peer import DictProducer, identity_of, vllm_omni

RAYWEI, OMNI, SAFETENSORS = "raywei.load, plasma", "vLLM-Omni resolve", "safetensors load_file"


class Rank:
    def __init__(self, scratch: Path) -> None:
        """Imports are not timed, nor is opening vLLM-Omni's store. raywei opens its own on the clock."""
        self.scratch = scratch
        self.runtime, self.identity = runtime_on(vllm_omni(), scratch / "omni"), identity_of(vllm_omni())

    def ready(self) -> None:
        pass

    def attach(self, contender: str, count: int) -> float:
        checkpoint, root = self.scratch / "checkpoint", self.scratch / "raywei"
        started = time.perf_counter()
        if contender == RAYWEI:
            lease = raywei.load(checkpoint, root=root)
            tensors = lease.tensors
        elif contender == OMNI:
            lease = self.runtime.resolve(self.identity).lease
            tensors = lease.tensors
        else:
            tensors = load_file(checkpoint / "model.safetensors")
        seconds = time.perf_counter() - started
        assert len(tensors) == count
        assert contender != RAYWEI or (lease.carrier, lease.report.outcome) == ("plasma", "local_hit")
        return seconds


def measure(scratch: Path, count: int, repeats: int) -> dict[str, list[float]]:
    checkpoint = save_checkpoint(scratch / "checkpoint", count)
    omni = vllm_omni()
    producer = DictProducer(omni, identity_of(omni), load_file(checkpoint / "model.safetensors"))
    runtime_on(omni, scratch / "omni").resolve(identity_of(omni), producer=producer).lease.close()
    samples = {RAYWEI: [], OMNI: [], SAFETENSORS: []}
    with embedded_ray(num_cpus=1, object_store_memory=3 << 30):
        raywei.load(checkpoint, root=scratch / "raywei").close()
        for _ in range(repeats):
            for contender, seconds in samples.items():
                rank = ray.remote(num_cpus=0)(Rank).remote(scratch)
                ray.get(rank.ready.remote())
                seconds.append(ray.get(rank.attach.remote(contender, count)))
                ray.kill(rank)
    remove(scratch)
    return samples


def run(scratch: Path, repeats: int) -> None:
    results = [measure(scratch / "attach", count, repeats) for count in TENSOR_COUNTS]
    rows = {name: [spread(result[name], 1e3) for result in results] for name in results[0]}
    for peer, targets in ((OMNI, (3, 5)), (SAFETENSORS, (1, 1))):
        ratios = [statistics.median(result[peer]) / statistics.median(result[RAYWEI]) for result in results]
        rows[f"Speed-up over {peer}"] = [
            verdict(f"{r:.1f}x, target {t}x", r >= t) for r, t in zip(ratios, targets, strict=True)
        ]
    show("First attach of 1 GiB, ms", [f"{count:,} tensors" for count in TENSOR_COUNTS], rows)
