"""Scaling out: four replicas of TP=2 on two nodes load a 2.2 GiB Llama from a Hub, converted to float16."""

import ctypes
import gc
import os
import statistics
import time
import uuid
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import ray
import torch

import raywei
from benchmarks.common import GIB, kernel_figure, remove, save_llama, show, spread
from benchmarks.headline.loaders import DTYPE, LOADERS, MODEL, TP, Holder
from raywei.cluster.coordinator_client import end_coordinators
from raywei.cluster.nodes import placed_on
from testkit.cluster import Cluster, started
from testkit.fake_hub import FakeHub

STATES = ("Cold", "Prewarmed", "Restart")
RANKS, MOST_REPEATS = 8, 3


class Sample(NamedTuple):
    seconds: float
    downloaded: int
    memory: int


@ray.remote
class Rank:
    def __init__(self, tool: str, rank: int, meeting: Path) -> None:
        self.loader, self.tensors = LOADERS[tool](rank, meeting), {}
        self.before = kernel_figure("/proc/self/smaps_rollup", "Pss_File")

    def load(self) -> int:
        """It reads every byte, so that a lazy mapping gains nothing. The tools differ on splitting the embeddings."""
        self.tensors = self.loader.load()
        sums = {name: int(tensor.flatten().view(torch.int64).sum()) for name, tensor in self.tensors.items()}
        return sum(value for name, value in sums.items() if ".layers." in name)

    def prewarm(self) -> None:
        self.loader.prewarm()

    def release(self) -> None:
        self.tensors = {}
        for lease in getattr(self.loader, "leases", []):
            lease.close()
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)

    def mapped_file_bytes(self) -> int:
        return kernel_figure("/proc/self/smaps_rollup", "Pss_File") - self.before


def unreclaimable() -> int:
    return sum(kernel_figure("/proc/meminfo", name) for name in ("AnonPages", "Shmem"))


def start_ranks(cluster: Cluster, tool: str) -> list:
    meetings = [cluster.folder / uuid.uuid4().hex for _ in range(RANKS // TP)]
    ranks = [
        Rank.options(**placed_on(cluster.nodes[2 * n // RANKS].id)).remote(tool, n % TP, meetings[n // TP])
        for n in range(RANKS)
    ]
    ray.get([rank.release.remote() for rank in ranks])
    return ranks


def measure(tool: str, folder: Path, hub: FakeHub, sums: set) -> dict[str, Sample]:
    def sample() -> Sample:
        os.sync()
        hub.downloads.clear()
        begun = time.perf_counter()
        sums.add(tuple(ray.get([rank.load.remote() for rank in ranks])))
        seconds = time.perf_counter() - begun
        assert len(sums) == 1, f"{tool} gave other weights"
        memory = unreclaimable() - before + sum(ray.get([rank.mapped_file_bytes.remote() for rank in ranks]))
        (files,) = hub.commits.values()
        return Sample(seconds, sum(len(files[name]) for name in hub.downloads), memory)

    folder.mkdir()
    with started(folder, 6 * GIB) as cluster:
        first, _ = cluster.add(), cluster.add()
        holder = ray.remote(Holder).options(name="holder", **placed_on(first.id)).remote()
        ranks = start_ranks(cluster, tool)
        ray.get(holder.forget.remote())
        before = unreclaimable()
        samples = {"Cold": sample()}

        for rank in ranks:
            ray.kill(rank)
        ranks = start_ranks(cluster, tool)
        samples["Restart"] = sample()

        ray.get([holder.forget.remote(), *(rank.release.remote() for rank in ranks)])
        end_coordinators()
        for node in cluster.nodes:
            if node.root.parent.exists():  # ray.put leaves nothing on the second node
                remove(node.root.parent)
        if tool == "raywei":
            with FakeHub.reached_at(hub.url):
                assert raywei.prewarm(MODEL, dtype=DTYPE, tp_size=TP).ok
        else:
            ray.get([rank.prewarm.remote() for rank in (*ranks[:TP], *ranks[-TP:])])
            ray.get([rank.release.remote() for rank in ranks])
        samples["Prewarmed"] = sample()
    remove(folder)
    return samples


def run(scratch: Path, repeats: int) -> None:
    from benchmarks.headline.chart import draw

    samples, sums = {tool: [] for tool in LOADERS}, set()
    with FakeHub() as hub:
        hub.push(MODEL, Path(save_llama(scratch / "model", 2048, 16, 32000)))
        remove(scratch / "model")
        with mock.patch.dict(os.environ, HF_ENDPOINT=hub.url, HF_HUB_OFFLINE="0", HF_HUB_DISABLE_PROGRESS_BARS="1"):
            for _ in range(min(repeats, MOST_REPEATS)):
                for tool, taken in samples.items():
                    taken.append(measure(tool, scratch / "cluster", hub, sums))
                    print(tool, *(f"{state} {sample.seconds:.1f} s" for state, sample in taken[-1].items()), flush=True)
        hub.shutdown()

    def column(tool: str, state: str, field: str) -> list[float]:
        return [getattr(taken[state], field) for taken in samples[tool]]

    titles = {"seconds": "Until all have their weights, s", "downloaded": "From the Hub, GiB", "memory": "Memory, GiB"}
    for field, title in titles.items():
        scale = 1 if field == "seconds" else 1 / GIB
        show(title, STATES, {tool: [spread(column(tool, s, field), scale) for s in STATES] for tool in LOADERS})
    seconds = {s: {tool: statistics.median(column(tool, s, "seconds")) for tool in LOADERS} for s in STATES}
    memory = {tool: statistics.median(column(tool, "Restart", "memory")) / GIB for tool in LOADERS}
    panels = {f"{state}, seconds": values for state, values in seconds.items()} | {"Host memory, GiB": memory}
    draw(panels, Path(__file__).parents[2] / "docs/headline.svg")
