"""A cold `raywei.load` of 1 GiB as float16, beside the ordinary load and each of the jobs that a cache adds to it."""

import hashlib
import os
import shutil
import statistics
import time
from pathlib import Path

import ray
import torch
from safetensors.torch import load_file

import raywei
from benchmarks.common import GIB, MIB, remove, save_checkpoint, show, spread, verdict
from raywei.cluster.connection import embedded_ray
from raywei.cluster.coordinator_client import end_coordinators

OURS, ORDINARY = "raywei, cold, through plasma", "load_file and a conversion"
JOBS = HASH, WRITE, STAGE = "SHA-256 of the source, the file and its tensors", "write and fsync", "ray.put"


def sample(checkpoint: Path, tiny: Path, scratch: Path) -> dict[str, float]:
    seconds = {}

    def timed(name: str, work) -> object:
        os.sync()
        begun = time.perf_counter()
        result = work()
        seconds[name] = time.perf_counter() - begun
        return result

    def write() -> None:
        with open(scratch / "bytes", "wb") as file:
            file.writelines(arrays)
            os.fsync(file.fileno())

    loaded = timed(ORDINARY, lambda: [t.half() for t in load_file(checkpoint / "model.safetensors").values()])
    arrays = [tensor.view(torch.uint8).numpy() for tensor in loaded]
    timed(HASH, lambda: [hashlib.sha256(array).digest() for array in arrays * 3])
    timed(WRITE, write)
    timed(STAGE, lambda: ray.put(arrays))
    os.unlink(scratch / "bytes")
    del loaded
    arrays.clear()

    raywei.load(tiny, dtype="fp16", root=scratch / "store").close()  # a node starts its coordinator once
    with timed(OURS, lambda: raywei.load(checkpoint, dtype="fp16", root=scratch / "store")) as lease:
        assert (lease.report.outcome, lease.carrier) == ("local_production", "plasma")
    end_coordinators()
    remove(scratch / "store")
    return seconds


def run(scratch: Path, repeats: int) -> None:
    checkpoint, tiny = save_checkpoint(scratch / "checkpoint", 256), save_checkpoint(scratch / "tiny", 1, 1, MIB)
    with embedded_ray(num_cpus=0, object_store_memory=3 * GIB, log_to_driver=False):
        samples = [sample(checkpoint, tiny, scratch) for _ in range(repeats + 1)][1:]  # the first touches plasma
    shutil.rmtree(checkpoint)
    rows = {name: [spread([taken[name] for taken in samples], digits=2)] for name in samples[0]}
    median = {name: statistics.median(taken[name] for taken in samples) for name in samples[0]}
    for how, combine in (("one after another", sum), ("wholly overlapped", max)):
        budget = median[ORDINARY] + combine(median[job] for job in JOBS)
        rows[f"Against the ordinary load and those jobs, {how}"] = [
            verdict(f"{median[OURS] / budget:.2f}x of {budget:.2f}", median[OURS] <= budget)
        ]
    show("A cold start", ["Seconds"], rows)
