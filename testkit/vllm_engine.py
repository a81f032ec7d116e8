"""Starts real vLLM engines, one after another in this process, and prints what each did as JSON."""

import contextlib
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
        "key": report and report.identity and report.identity.key,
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
    from raywei.prewarming.options import PrewarmOptions
    from raywei.settings import read_settings

    loader = PrewarmOptions(for_="vllm", kwargs=ARGUMENTS | arguments).task(model, None).loader
    return [*loader.run(read_settings(), None, None).outcomes.values()]


def failing_once(rank, collective=False):
    """That rank's first post-processing of a linear layer spoils its weight and raises. Workers are forks."""
    from vllm.distributed import get_tensor_model_parallel_rank, get_tp_group
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    process, spoilt = UnquantizedLinearMethod.process_weights_after_loading, []

    def process_or_fail(self, layer):
        if get_tensor_model_parallel_rank() == rank and not spoilt:
            spoilt.append(layer.weight.data.zero_().shape)
            raise RuntimeError("this backend cannot use these weights")
        if collective:
            get_tp_group().barrier()
        process(self, layer)

    return mock.patch.object(UnquantizedLinearMethod, "process_weights_after_loading", process_or_fail)


def start_and_fail(model, failing_rank, **arguments):
    """The other ranks wait in a collective for the one that fails. Returns the engine's error."""
    from vllm import LLM

    try:
        with failing_once(failing_rank, collective=True):
            LLM(model, **ARGUMENTS | arguments)
    except Exception as error:
        return str(error)
    return None


def answer(engine):
    from vllm import SamplingParams

    config = engine.llm_engine.model_config
    prompt = {"prompt_token_ids": [token % config.get_vocab_size() for token in (504, 3575, 282, 4649, 314)]}
    return [*engine.generate(prompt, SamplingParams(temperature=0, max_tokens=8))[0].outputs[0].token_ids]


def end_coordinators_of(arguments):
    from raywei.cluster.coordinator_client import end_coordinators
    from raywei.runtime.connection import joined
    from raywei.settings import read_settings

    with joined(read_settings(address=arguments["model_loader_extra_config"]["address"])):
        return end_coordinators()


def start(model, reload=False, draft=False, variables=(), orphaned=False, failing_rank=None, **arguments):
    """`reload` is true, or the path to reload from."""
    from vllm import LLM, envs

    envs.disable_envs_cache()
    if arguments.pop("prewarm", False):
        return prewarm(model, **arguments)
    if arguments.pop("in_a_collective", False):
        return start_and_fail(model, failing_rank, **arguments)
    if orphaned:
        assert end_coordinators_of(arguments)
    fault = contextlib.nullcontext() if failing_rank is None else failing_once(failing_rank)
    with mock.patch.dict(os.environ, variables), fault:
        engine = LLM(model, **ARGUMENTS | arguments)
    seen = {"draft": draft and engine.collective_rpc(load_a_draft)[0], "ranks": engine.apply_model(describe)}
    seen["artifacts"] = sorted(path.name for path in Path(os.environ["RAYWEI_ROOT"]).glob("artifacts/*/*.safetensors"))
    if orphaned:
        end_coordinators_of(arguments)  # if the load started another
    if reload:
        engine.collective_rpc("reload_weights", kwargs={} if reload is True else {"weights_path": reload})
        seen["reloaded"] = engine.apply_model(describe)
    seen["tokens"] = answer(engine)
    engine.llm_engine.engine_core.shutdown()
    del engine
    gc.collect()
    return seen


if __name__ == "__main__":
    results = {name: start(**arguments) for name, arguments in json.loads(sys.argv[1]).items()}
    Path(sys.argv[2]).write_text(json.dumps(results))
