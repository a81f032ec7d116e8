"""Peak private memory, above the imports, while a checkpoint is converted to float16 and split in two."""

import multiprocessing
import time
from multiprocessing.connection import Connection
from pathlib import Path

from safetensors.torch import load_file

import raywei
from benchmarks.common import MIB, private_bytes, remove, save_checkpoint, show, verdict

RAYWEI, PLAIN = "raywei.load, producing both ranks", "load_file, converting one rank"
CASES = ((1, 256), (1, 4096), (10, 256))  # GiB, and tensors in each


def produce(contender: str, scratch: Path, parent: Connection) -> None:
    parent.send(private_bytes())
    if contender == RAYWEI:
        plan, root = {"weight": 1}, scratch / "store"
        loaded = raywei.load(
            scratch / "checkpoint", dtype="float16", tp_size=2, tp_plan=plan, root=root, mode="required"
        )
    else:
        shards = (load_file(path) for path in sorted(scratch.glob("checkpoint/*.safetensors")))
        loaded = [tensor.chunk(2, dim=1)[0].half() for shard in shards for tensor in shard.values()]
    parent.send(private_bytes())
    del loaded


def peak(contender: str, scratch: Path) -> int:
    """The kernel keeps no peak of anonymous memory alone, so it is sampled every 2 ms."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=produce, args=(contender, scratch, theirs))
    child.start()
    theirs.close()
    highest = imports = ours.recv()
    while not ours.poll():
        highest = max(highest, private_bytes(child.pid))
        time.sleep(0.002)
    highest = max(highest, ours.recv())
    child.join()
    return highest - imports


def run(scratch: Path, repeats: int) -> None:
    results = []
    for gibibytes, count in CASES:
        save_checkpoint(scratch / "producer/checkpoint", count, gibibytes)
        results.append({name: peak(name, scratch / "producer") / MIB for name in (RAYWEI, PLAIN)})
        remove(scratch / "producer")
    rows = {name: [f"{result[name]:,.0f}" for result in results] for name in results[0]}
    rows["Target"] = [verdict("under 512", result[RAYWEI] < 512) for result in results]
    show("Peak private memory, MiB", [f"{size} GiB, {size * count:,} tensors" for size, count in CASES], rows)
