"""A warm `raywei.from_pretrained` against transformers' own, by time and by private memory."""

import ctypes
import gc
import os
import statistics
import time
from pathlib import Path

import ray
import torch

import raywei
from benchmarks.common import GIB, private_bytes, remove, save_llama, show, spread, verdict
from raywei.cluster.connection import embedded_ray

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGETS = {"as saved": 1, "float32": 5, "int8": 8, "fp8": 8}


def options(form: str) -> dict:
    from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig
    from transformers import TorchAoConfig

    if form in ("int8", "fp8"):
        return {
            "quantization_config": TorchAoConfig(Int8WeightOnlyConfig() if form == "int8" else Float8WeightOnlyConfig())
        }
    return {"dtype": torch.float32} if form == "float32" else {}


def read_weights(model: torch.nn.Module) -> int:
    from testkit.tensors import plain_parts

    parts = [part for weight in model.parameters() for part in plain_parts(weight)]
    for part in parts:
        part.detach().flatten().view(torch.uint8).max()
    return sum(part.nbytes for part in parts)


class Loader:
    """A fresh process. It loads a tiny model first, in every form, so that no import is timed."""

    def __init__(self, root: Path | None, tiny: str) -> None:
        torch.set_num_threads(len(os.sched_getaffinity(0)))  # Ray would leave the ordinary loader one thread
        self.root = root
        for form in TARGETS:
            self.load(tiny, form)

    def load(self, source: str, form: str) -> tuple[float, float, str | None]:
        """Seconds, private memory as a share of the weights, and how raywei got them."""
        from transformers import AutoModelForCausalLM

        given = options(form)
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        before, started = private_bytes(), time.perf_counter()
        if self.root:
            model = raywei.from_pretrained(AutoModelForCausalLM, source, root=self.root, mode="required", **given)
        else:
            model = AutoModelForCausalLM.from_pretrained(source, **given)
        seconds, size = time.perf_counter() - started, read_weights(model)
        how = self.root and f"{raywei.report(model).outcome} on {raywei.report(model).carrier}"
        return seconds, (private_bytes() - before) / size, how


def sample(root: Path | None, tiny: str, source: str) -> dict[str, tuple]:
    loader = ray.remote(num_cpus=0)(Loader).remote(root, tiny)
    try:
        return {form: ray.get(loader.load.remote(source, form)) for form in TARGETS}
    finally:
        ray.kill(loader)


def run(scratch: Path, repeats: int) -> None:
    os.environ["RAYWEI_PLASMA_SHARE"] = "0.95"  # room for all four forms at once
    tiny, root = save_llama(scratch / "tiny", 64, 1, 64), scratch / "raywei"
    for title, source in (("SmolLM2-135M", SMOLLM), ("Llama, 2.2 GiB", save_llama(scratch / "large", 2048, 16, 32000))):
        with embedded_ray(num_cpus=0, object_store_memory=11 * GIB, log_to_driver=False):
            cold = sample(root, tiny, source)
            os.sync()
            pairs = [(sample(root, tiny, source), sample(None, tiny, source)) for _ in range(repeats)]
        remove(root)
        rows = {}
        for form, target in TARGETS.items():
            (ours, shares, hows), (theirs, their_shares, _) = (
                zip(*(p[n][form] for p in pairs), strict=True) for n in (0, 1)
            )
            assert set(hows) == {"local_hit on plasma"}, hows
            ratio, share = statistics.median(theirs) / statistics.median(ours), max(shares)
            rows[form] = [
                *(
                    spread(ours, 1000, 0),
                    spread(theirs, 1000, 0),
                    verdict(f"{ratio:.1f}x of {target}x", ratio >= target),
                ),
                *(verdict(f"{share:.1%} of 5%", share < 0.05), f"{statistics.median(their_shares):.1%}"),
                f"{cold[form][0]:.1f} s, {cold[form][1]:.1%}",
            ]
        show(title, ["raywei, ms", "Ordinary, ms", "Faster", "Private", "Ordinary, private", "The producer"], rows)
    del os.environ["RAYWEI_PLASMA_SHARE"]
