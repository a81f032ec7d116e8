"""Starts one vLLM engine in this fresh process, which must be of vLLM's environment, and writes its figures."""

import ctypes
import json
import sys
import time
from pathlib import Path

import torch

from benchmarks.common import private_bytes
from testkit.vllm_engine import ARGUMENTS

FIGURES = {}


def measured(name, step):
    def run(*arguments, **options):
        ctypes.CDLL(None).malloc_trim(0)
        before, started = private_bytes(), time.perf_counter()
        model = step(*arguments, **options)
        FIGURES[name] = time.perf_counter() - started
        if name == "load":
            for weight in model.parameters():
                weight.data.flatten().view(torch.uint8).max()
            FIGURES["private"] = (private_bytes() - before) / sum(weight.nbytes for weight in model.parameters())
        return model

    return run


def main(arguments: dict) -> None:
    started = time.perf_counter()
    from vllm import LLM
    from vllm.model_executor import model_loader

    def get_measured_loader(config, get=model_loader.get_model_loader):
        loader = measured("choose", get)(config)
        loader.create_model = measured("build", loader.create_model)
        loader.load_model = measured("load", loader.load_model)
        return loader

    model_loader.get_model_loader = get_measured_loader
    engine = LLM(**ARGUMENTS | arguments)
    FIGURES["start"] = time.perf_counter() - started
    if arguments.get("load_format"):
        import raywei

        (report,) = engine.apply_model(raywei.report)
        FIGURES["how"] = f"{report.outcome} on {report.carrier}"


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
    Path(sys.argv[2]).write_text(json.dumps(FIGURES))
