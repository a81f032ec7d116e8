"""Starts real vLLM engines, one after another in this process, and prints what each did as JSON."""

import gc
import json
import os
import sys
import time
from pathlib import Path

ARGUMENTS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 128,
    "max_num_seqs": 2,
    "kv_cache_memory_bytes": 32 << 20,
    "kernel_config": {"enable_jit_warmup": False},
}


def describe(model):
    """It runs in each worker."""
    import hashlib

    import torch

    import raywei

    try:
        report = raywei.report(model)
    except ValueError:
        report = None
    maps = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines()]
    files = [
        (*(int(end, 16) for end in row[0].split("-")),)
        for row in maps
        if "artifacts/" in row[-1] or "plasma" in row[-1]
    ]
    weights, digest = dict(model.named_parameters()), hashlib.sha256()
    for name, tensor in [*weights.items(), *model.named_buffers()]:
        digest.update(f"{name} {type(tensor).__name__} {tensor.stride()} {hasattr(tensor, 'weight_loader')}".encode())
        digest.update(tensor.data.contiguous().flatten().view(torch.uint8).numpy())
    shared = sum(w.nbytes for w in weights.values() if any(start <= w.data_ptr() < end for start, end in files))
    return {
        "outcome": report and report.outcome,
        "carrier": report and report.carrier,
        "reason": report and report.reason,
        "stage": report and report.identity and report.identity.representation.name,
        "weights": digest.hexdigest(),
        "shared": shared / sum(weight.nbytes for weight in weights.values()),
    }


def start(model, reload=False, **arguments):
    from vllm import LLM, SamplingParams

    started = time.monotonic()
    engine = LLM(model, **ARGUMENTS | arguments)
    seen = {"seconds": time.monotonic() - started, "ranks": engine.apply_model(describe)}
    seen["artifacts"] = sorted(path.name for path in Path(os.environ["RAYWEI_ROOT"]).glob("artifacts/*/*.safetensors"))
    if reload:
        engine.collective_rpc("reload_weights")
    prompt = {"prompt_token_ids": [504, 3575, 282, 4649, 314]}
    seen["tokens"] = [*engine.generate(prompt, SamplingParams(temperature=0, max_tokens=8))[0].outputs[0].token_ids]
    engine.llm_engine.engine_core.shutdown()
    del engine
    gc.collect()
    return seen


if __name__ == "__main__":
    results = {name: start(**arguments) for name, arguments in json.loads(sys.argv[1]).items()}
    Path(sys.argv[2]).write_text(json.dumps(results))
