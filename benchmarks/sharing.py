"""Memory with 8 ranks on one artifact, after each has read every byte."""

import os
import statistics
import time
from pathlib import Path

import ray
from safetensors.torch import load_file

import raywei
from benchmarks.common import (
    GIB,
    MIB,
    TENSOR_COUNTS,
    kernel_figure,
    private_bytes,
    read_every_byte,
    remove,
    runtime_on,
    save_checkpoint,
    show,
    spread,
    verdict,
)
from raywei.cluster.connection import embedded_ray
from testkit.peer import DictProducer, identity_of, vllm_omni

RANKS = 8
RAYWEI, OMNI, CONVERTED = "raywei.load to float16, plasma", "vLLM-Omni resolve", "load_file, converted to float16"


class Rank:
    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.runtime = runtime_on(vllm_omni(), scratch / "omni")

    def ready(self) -> None:
        pass

    def attach(self, contender: str) -> int:
        checkpoint, before = self.scratch / "checkpoint", private_bytes()
        if contender == RAYWEI:
            self.lease = raywei.load(checkpoint, dtype="float16", root=self.scratch / "raywei")
            assert self.lease.carrier == "plasma"
            self.tensors = self.lease.tensors
        elif contender == OMNI:
            self.lease = self.runtime.resolve(identity_of(vllm_omni())).lease
            self.tensors = self.lease.tensors
        else:
            self.tensors = {name: t.half() for name, t in load_file(checkpoint / "model.safetensors").items()}
        read_every_byte(self.tensors.values())
        return private_bytes() - before


def node_bytes() -> int:
    """All of the node's page cache, shared memory, anonymous memory and page tables, once they have settled."""
    readings = []
    while len(readings) < 5 or max(readings[-5:]) - min(readings[-5:]) > 2 * MIB:
        assert len(readings) < 120, "something else is using this machine's memory"
        time.sleep(1)
        readings.append(sum(kernel_figure("/proc/meminfo", name) for name in ("Cached", "AnonPages", "PageTables")))
    return readings[-1]


def drop_page_cache(folder: Path) -> None:
    for path in folder.rglob("*.safetensors"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(scratch: Path, contender: str) -> tuple[int, int]:
    """The most private memory in a rank, and the node's growth, from a fresh Ray and a cold page cache."""
    drop_page_cache(scratch)
    with embedded_ray(num_cpus=0, object_store_memory=3 << 30):
        ranks = [ray.remote(num_cpus=0)(Rank).remote(scratch) for _ in range(RANKS)]
        ray.get([rank.ready.remote() for rank in ranks])
        before = node_bytes()
        private = max(ray.get([rank.attach.remote(contender) for rank in ranks]))
        return private, node_bytes() - before


def publish(scratch: Path, count: int) -> None:
    checkpoint, omni = save_checkpoint(scratch / "checkpoint", count), vllm_omni()
    raywei.load(checkpoint, dtype="float16", root=scratch / "raywei").close()
    producer = DictProducer(omni, identity_of(omni), load_file(checkpoint / "model.safetensors"))
    runtime_on(omni, scratch / "omni").resolve(identity_of(omni), producer=producer).lease.close()


def run(scratch: Path, repeats: int) -> None:
    results = []
    for count in TENSOR_COUNTS:
        publish(scratch / "sharing", count)
        counts = {RAYWEI: min(repeats, 3), OMNI: min(repeats, 3), CONVERTED: 1}  # each sample starts a Ray
        results.append({name: [measure(scratch / "sharing", name) for _ in range(n)] for name, n in counts.items()})
        remove(scratch / "sharing")
    columns = [f"{count:,} tensors" for count in TENSOR_COUNTS]
    for title, which, scale, digits, limit in (
        ("Private memory per rank, % of 1 GiB", 0, 100 / GIB, 2, 2),
        (f"The node's memory with {RANKS} ranks, in copies", 1, 1 / GIB, 3, 1.1),
    ):
        figures = {name: [[sample[which] for sample in result[name]] for result in results] for name in results[0]}
        rows = {name: [spread(samples, scale, digits) for samples in figures[name]] for name in figures}
        rows["Target"] = [verdict(f"under {limit}", statistics.median(s) * scale < limit) for s in figures[RAYWEI]]
        show(title, columns, rows)
