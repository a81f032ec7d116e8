"""Starts real vLLM engines, takes each through a list of reloads, and writes what it served after each as JSON."""

import gc
import json
import sys
from pathlib import Path
from unittest import mock

from raywei.cluster import ray_private
from testkit.vllm_engine import ARGUMENTS, answer, describe


def spoil(worker):
    """As a sleep at level 2 does, which a CPU worker lacks."""
    for parameter in worker.get_model().parameters():
        parameter.data.fill_(float("nan"))


def fail_swaps(worker, rank, times):
    """That rank's next swaps fail after they have changed its model."""
    from raywei.integrations.vllm import swapping

    finalize, left = swapping.finalize_model_weights, [times * (worker.rank == rank)]

    def finalize_or_fail(model):
        if left[0]:
            left[0] -= 1
            raise RuntimeError("the device is lost")
        finalize(model)

    mock.patch.object(swapping, "finalize_model_weights", finalize_or_fail).start()


def take(engine, source=None, spoilt=False, failing=None, starts=False):
    """`failing` has the arguments of `fail_swaps`."""
    seen = {"error": None}
    if spoilt:
        engine.collective_rpc(spoil)
    if failing:
        engine.collective_rpc(fail_swaps, args=tuple(failing))
    if source:
        seen["checked"] = engine.collective_rpc("raywei_check", args=(source,))
    try:
        if not starts:
            engine.collective_rpc("reload_weights", kwargs={"weights_path": source})
    except Exception as error:
        seen["error"] = str(error)
    seen |= {"serving": engine.collective_rpc("raywei_serving"), "ranks": engine.apply_model(describe)}
    seen["connected"] = engine.collective_rpc(lambda _: ray_private.connected_node() is not None)
    engine.reset_prefix_cache()
    try:
        return seen | {"tokens": answer(engine)}
    except Exception as error:
        return seen | {"tokens": f"{type(error).__name__}: {error}"}


def run(model, steps=(), **arguments):
    """Returns what the engine served after its "start", and after each of the named `steps`."""
    from vllm import LLM

    engine = LLM(model, **ARGUMENTS | arguments)
    seen = {name: take(engine, **step) for name, step in ({"start": {"starts": True}} | dict(steps)).items()}
    engine.llm_engine.engine_core.shutdown()
    return seen


if __name__ == "__main__":
    results, freeze = {}, gc.freeze
    gc.freeze = gc.unfreeze = lambda: None  # see vllm_engine.py
    for name, arguments in json.loads(sys.argv[1]).items():
        results[name] = run(**arguments)
        gc.collect()
        freeze()
    Path(sys.argv[2]).write_text(json.dumps(results))
