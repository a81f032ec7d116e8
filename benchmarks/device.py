"""`lease.to` and `from_pretrained` to a device against their peers, and the memory of sleep and offload.

`make gpu` runs it as a script. With no GPU that is a rehearsal: the same steps on the CPU, at small sizes.
"""

import gc
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file

import raywei
from benchmarks.common import (
    GIB,
    MIB,
    TENSOR_COUNTS,
    private_bytes,
    remove,
    save_checkpoint,
    save_llama,
    show,
    spread,
    verdict,
)

RAYWEI, STAGED, PINNED, SAFETENSORS = "lease.to", "lease.to, pin_bytes=0", "pinned copy_", "safetensors load_file"
TARGETS = {PINNED: 0.9, SAFETENSORS: 2}


def timed(call: Callable, *arguments: object) -> tuple[float, object]:
    started = time.perf_counter()
    result = call(*arguments)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def held_bytes(root: Path, device: str) -> int:
    """What the GPU has allocated, or the store's pages in this process, by the kernel's account."""
    if device == "cuda":
        return torch.cuda.memory_allocated()
    total, is_ours = 0, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        name, value = line.split()[:2]
        if not name.endswith(":"):
            is_ours = str(root) in line
        elif is_ours and name == "Rss:":
            total += int(value) << 10
    return total


@torch.no_grad()
def memory(source: str, root: Path, device: str, repeats: int) -> None:
    from transformers import AutoModelForCausalLM

    def load(where: str) -> torch.nn.Module:
        return raywei.from_pretrained(
            AutoModelForCausalLM, source, device_map=where, root=root, mode="required", carrier="file"
        )

    def forward() -> float:
        seconds, output = timed(model, ids)
        assert torch.equal(output.logits, expected)
        return seconds

    def row(held: int, seconds: list[float], freed: str = "", *rest: str) -> list[str]:
        return [f"{held / MIB:.0f}", freed, f"{(private_bytes() - private) / MIB:+.0f}", spread(seconds, 1e3, 0), *rest]

    model, ids = load(device), torch.arange(16, device=device)[None]
    size, expected = sum(weight.nbytes for weight in model.parameters()), model(ids).logits
    passes, private = [forward() for _ in range(repeats)], private_bytes()
    rows = {"Awake": row(held_bytes(root, device), passes)}
    for level in (1, 2):
        sleeps, wakes, passes = [], [], []
        for _ in range(repeats):
            seconds, slept = timed(raywei.sleep, model, level)
            assert (slept.status, slept.kept_bytes) == ("SUCCESS", 0), slept
            held = held_bytes(root, device)
            sleeps.append(seconds)
            wakes.append(timed(raywei.wake, model)[0])
            passes.append(forward())
        times = spread(sleeps, 1e3, 0), spread(wakes, 1e3, 0)
        rows[f"Asleep, level {level}"] = row(held, passes, f"{slept.freed_bytes / MIB:.0f}", *times)
    model = raywei.offload(load("cpu"), device)
    passes, peaks = [forward() for _ in range(repeats)], []
    for block in (*model.model.layers, model.lm_head):
        block.register_forward_hook(lambda *_: peaks.append(held_bytes(root, device)), prepend=True)
    forward()
    rows["Offloaded, at most"] = row(max(peaks), passes)
    columns = ["Held, MiB", "freed_bytes, MiB", "Private, MiB", "Next pass, ms", "Sleep, ms", "Wake, ms"]
    show(f"Llama, {size / MIB:.0f} MiB, {len(model.model.layers)} blocks, on {device}", columns, rows)


def loading(source: str, root: Path, device: str, repeats: int) -> None:
    """A bfloat16 checkpoint as float16. The page cache holds the checkpoint for all contenders."""
    from transformers import AutoModelForCausalLM

    options = {"device_map": device, "dtype": torch.float16}

    def through_raywei(store: Path) -> torch.nn.Module:
        return raywei.from_pretrained(AutoModelForCausalLM, source, root=store, mode="required", **options)

    contenders = {
        "transformers": lambda _: AutoModelForCausalLM.from_pretrained(source, **options),
        "raywei, cold": through_raywei,
        "raywei, warm": through_raywei,
    }
    samples = {name: [] for name in contenders}
    for _ in range(1 + repeats):
        for name, load in contenders.items():
            samples[name].append(timed(load, root)[0])
            gc.collect()
        remove(root)
    peer = statistics.median(samples["transformers"][1:])
    rows = {name: [spread(s[1:], 1e3, 0), f"{peer / statistics.median(s[1:]):.2f}x"] for name, s in samples.items()}
    show(f"from_pretrained to {device}", ["ms", "Speed over transformers"], rows)


def transfer_samples(scratch: Path, device: str, nbytes: int, count: int, repeats: int) -> dict[str, list[float]]:
    """Each contender finds its memory in torch's cache, and the bytes in the page cache."""
    checkpoint = save_checkpoint(scratch / "checkpoint", count, shard_bytes=nbytes)
    pinned = torch.ones(nbytes, dtype=torch.uint8, pin_memory=device == "cuda")
    contenders = {
        RAYWEI: lambda lease: lease.to(device),
        STAGED: lambda lease: lease.to(device, pin_bytes=0),
        PINNED: lambda _: torch.empty_like(pinned, device=device).copy_(pinned, non_blocking=True),
        SAFETENSORS: lambda _: load_file(checkpoint / "model.safetensors", device=device),
    }
    samples = {name: [] for name in contenders}
    for _ in range(1 + repeats):
        for name, move in contenders.items():
            with raywei.load(checkpoint, root=scratch / "raywei", mode="required", carrier="file") as lease:
                samples[name].append(timed(move, lease)[0])
    remove(scratch)
    return {name: seconds[1:] for name, seconds in samples.items()}


def transfer(scratch: Path, device: str, nbytes: int, repeats: int) -> None:
    results = [transfer_samples(scratch, device, nbytes, count, repeats) for count in TENSOR_COUNTS]
    rows = {name: [spread(result[name], 1e3) for result in results] for name in results[0]}
    for peer, target in TARGETS.items() if device == "cuda" else ():  # on a CPU, lease.to copies nothing
        ratios = [statistics.median(result[peer]) / statistics.median(result[RAYWEI]) for result in results]
        rows[f"Speed over {peer}"] = [verdict(f"{ratio:.2f}x, target {target}x", ratio >= target) for ratio in ratios]
    show(f"{nbytes // MIB} MiB to {device}, ms", [f"{count:,} tensors" for count in TENSOR_COUNTS], rows)


def measure(scratch: Path, source: str, device: str, nbytes: int, repeats: int) -> None:
    transfer(scratch / "transfer", device, nbytes, repeats)
    loading(source, scratch / "loading", device, repeats)
    memory(source, scratch / "raywei", device, repeats)


def run(scratch: Path, repeats: int) -> None:
    source = save_llama(scratch / "llama", 1024, 32, 32000)
    if torch.cuda.is_available():
        measure(scratch, source, "cuda", GIB, repeats)
    else:
        memory(source, scratch / "raywei", "cpu", repeats)
        print("There is no GPU, so lease.to, and loading, sleep and offload on a GPU, are not measured.")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if torch.cuda.is_available():
        run(folder, repeats=5)
    else:
        measure(folder, save_llama(folder / "llama", 128, 4, 256), "cpu", 8 * MIB, repeats=1)
