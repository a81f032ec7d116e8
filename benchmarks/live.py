"""From a trainer's new weights on one node to the first forward pass with them on another.

It runs in namespaces of its own, so the nodes talk over a bridge and no mount outlives it.
"""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch

import raywei
from benchmarks.common import GIB, remove, save_llama, show, spread, verdict
from testkit import namespaces, s3
from testkit.cluster import call, results
from testkit.helpers import eventually

HIDDEN, LAYERS, VOCABULARY = 1024, 32, 16384  # 1.06 GiB of bfloat16
IDS = torch.arange(3, 11)[None]
OURS = "raywei: publish, then update"
LOCAL = "A folder on the local disk: both nodes share its page cache, and nothing is synced or sent"
SERVED = "A SeaweedFS volume on that disk, which each node mounts by FUSE over loopback"

held = {}  # by each actor


def answer(model) -> list[float]:
    with torch.no_grad():
        return model(IDS).logits[0, -1, :32].tolist()


def start_training(folder: str) -> int:
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(len(os.sched_getaffinity(0)))  # Ray would leave it one
    model = held["model"] = AutoModelForCausalLM.from_pretrained(folder)
    for weight in model.parameters():
        weight.data = torch.randn(1024, dtype=weight.dtype).repeat(weight.numel() // 1024).view_as(weight) / 32
    raywei.publish("live", model, keep=2)
    return sum(weight.nbytes for weight in model.parameters())


def train() -> list[float]:
    for weight in held["model"].parameters():
        weight.data = weight.data.roll(1)
    return answer(held["model"])


def hand_over(folder: str | None) -> tuple[float, float]:
    began = time.monotonic()
    held["model"].save_pretrained(folder) if folder else raywei.publish("live", held["model"])
    return began, time.monotonic()


def start_serving() -> None:
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    answer(held.setdefault("model", raywei.from_pretrained(AutoModelForCausalLM, "raywei://live", mode="required")))


def take_over(folder: str | None) -> tuple[float, float, float, list[float]]:
    """Return when the weights were ready, when they were in place, and when the first forward pass ended."""
    from transformers import AutoModelForCausalLM

    if folder:
        model = AutoModelForCausalLM.from_pretrained(folder)
        ready = time.monotonic()
    else:
        prepared = raywei.prepare_update(model := held["model"], "raywei://live")
        ready = time.monotonic()
        prepared.commit()
    swapped, answered = time.monotonic(), answer(model)
    return ready, swapped, time.monotonic(), answered


@contextlib.contextmanager
def network_folders(scratch: Path):
    """Yield one volume's mount for each node, or None where FUSE cannot be used."""
    if not (shutil.which("weed") and os.access("/dev/fuse", os.R_OK | os.W_OK)):
        yield None
        return
    with s3.s3_server(scratch / "seaweed") as server, open(scratch / "mounts.log", "w") as log:
        mounts, clients = [scratch / f"mount{number}" for number in range(2)], []
        for mount in mounts:
            mount.mkdir()
            options = [f"-filer={server.filer}", f"-dir={mount}", f"-cacheDir={mount}.cache", "-allowOthers=false"]
            command = ["weed", "mount", *options, f"-localSocket={mount.name}.sock"]
            clients.append(subprocess.Popen(command, cwd=scratch, stdout=log, stderr=log))
        eventually(lambda: all(map(os.path.ismount, mounts)) or any(one.poll() is not None for one in clients))
        yield mounts if all(map(os.path.ismount, mounts)) else None


def settle(nodes) -> None:
    eventually(lambda: not any(any(node.root.glob("raywei/unpersisted/*")) for node in nodes), 600)
    os.sync()


def measure(scratch: Path, repeats: int, shrink: int) -> dict:
    folder = save_llama(scratch / "model", HIDDEN, LAYERS // shrink, VOCABULARY // shrink)
    nodes = namespaces.start_cluster(scratch, 2, 8 * GIB // min(shrink, 4), dashboard=False)
    trainer, replica = (node.start_rank() for node in nodes)
    size = results(call(trainer, start_training, folder))
    results(call(replica, start_serving))
    samples = defaultdict(list)
    with network_folders(scratch) as mounts:
        ways = {OURS: None, LOCAL: [scratch, scratch]} | ({SERVED: mounts} if mounts else {})
        for repeat in range(repeats + 1):  # the first is not counted
            for way, folders in ways.items():
                written, read = [str(one / f"step{repeat}") for one in folders] if folders else (None, None)
                expected = results(call(trainer, train))
                settle(nodes)
                began, handed = results(call(trainer, hand_over, written))
                ready, swapped, ended, answered = results(call(replica, take_over, read))
                assert answered == expected, f"The replica has other weights than the trainer: {way}"
                parts = ended - began, handed - began, ready - handed, swapped - ready, ended - swapped
                samples[way] += [parts] * bool(repeat)
                if written:
                    shutil.rmtree(written)
    return {"size": size, "samples": samples}


def run(scratch: Path, repeats: int, shrink: int) -> None:
    (own := scratch / "live").mkdir()
    found = namespaces.run_isolated("benchmarks.live", own, min(repeats, 5), shrink)
    rows, ours = {}, statistics.median(parts[0] for parts in found["samples"][OURS])
    for way, samples in found["samples"].items():
        total, write, load, pause, forward = zip(*samples, strict=True)
        ratio = statistics.median(total) / ours
        row = [spread(seconds, digits=2) for seconds in (total, write, load, forward)]
        rows[way] = row + ([spread(pause, 1e3), ""] if way == OURS else ["", verdict(f"{ratio:.2f}x", ratio >= 2)])
    columns = ["In all, s", "Publish or save", "Prepare or load", "First pass", "Pause, ms", "raywei's gain, target 2x"]
    show(f"Publish to serving, {found['size'] / GIB:.2f} GiB", columns, rows)
    if SERVED not in rows:
        print("There is no row for a network filesystem, which needs `weed` and the right to mount by FUSE.")
    remove(own)


if __name__ == "__main__":
    from benchmarks import live  # so that the actors import these functions, and keep one `held`

    namespaces.finish(live.measure(Path(sys.argv[1]), *map(int, sys.argv[2:])))
