"""Starts real vLLM engines, one after another in this process, and prints what each did as JSON."""

import gc
import json
import os
import sys
from pathlib import Path
from unittest import mock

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


def load_a_draft(self):
    """As vLLM's speculators do, which need a GPU."""
    import copy

    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    config = copy.copy(self.vllm_config)
    config.model_config = copy.copy(config.model_config)
    with set_current_vllm_config(config):
        return describe(get_model(vllm_config=config, prefix="draft_model"))


def prewarm(model, **arguments):
    """As a prewarm's actor does."""
    from raywei.integrations.loaders import Wanted
    from raywei.settings import read_settings

    loader = Wanted(for_="vllm", kwargs=ARGUMENTS | arguments).order(model, None).loader
    return [*loader.run(read_settings(), None, None).outcomes.values()]


def start(model, reload=False, draft=False, variables=(), orphaned=False, **arguments):
    from vllm import LLM, SamplingParams, envs

    from raywei.cluster.link import end_coordinators

    envs.disable_envs_cache()
    if arguments.pop("prewarm", False):
        return prewarm(model, **arguments)
    if orphaned:
        assert end_coordinators()
    with mock.patch.dict(os.environ, variables):
        engine = LLM(model, **ARGUMENTS | arguments)
    seen = {"draft": draft and engine.collective_rpc(load_a_draft)[0], "ranks": engine.apply_model(describe)}
    seen["artifacts"] = sorted(path.name for path in Path(os.environ["RAYWEI_ROOT"]).glob("artifacts/*/*.safetensors"))
    if orphaned:
        end_coordinators()  # if the load started another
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
