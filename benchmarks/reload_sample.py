"""Times swaps between two fine-tunes in this fresh process, which must be of vLLM's environment."""

import collections
import json
import os
import sys
import time
from pathlib import Path

from benchmarks.common import GIB, MIB
from testkit.tiny_llm import ARGUMENTS

ENGINE = {"kv_cache_memory_bytes": 256 * MIB}


def by_vllm(dtype: str, repeats: int, _: Path, folders: list[str]) -> dict[str, list[float]]:
    """The default loader. The first reload only brings the second checkpoint into the page cache."""
    from vllm import LLM

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    engine, seconds = LLM(folders[0], **ARGUMENTS | ENGINE | {"dtype": dtype}), []
    for number in range(1, repeats + 2):
        started = time.perf_counter()
        engine.collective_rpc("reload_weights", kwargs={"weights_path": folders[number % 2]})
        assert engine.reset_prefix_cache()
        seconds.append(time.perf_counter() - started)
    return {"vllm": seconds[1:]}


def on_serve(dtype: str, repeats: int, scratch: Path, folders: list[str]) -> dict[str, list[float]]:
    """One miss and one restart, since each takes long. The next request has one token in and one out."""
    import ray
    from ray.serve.llm.deployment import LLMServer

    import raywei
    from raywei.cluster.connection import embedded_ray
    from testkit.serve_llm import APP, eventually, serving

    figures = collections.defaultdict(list)

    def time_request(name: str) -> None:
        started = time.perf_counter()
        assert len(tokens := application.complete(prompt=[1], max_tokens=1)) == 1, tokens
        figures[name].append(time.perf_counter() - started)

    with embedded_ray(num_cpus=4, object_store_memory=12 * GIB) as address, serving(scratch, address) as application:
        application.deploy(folders[0], 1, LLMServer, dtype=dtype, **ENGINE)
        time_request("first")
        for number in range(1, repeats + 2):
            name, outcome = ("miss", "local_production") if number == 1 else ("hit", "local_hit")
            (replica,) = raywei.rollout(APP, folders[number % 2]).replicas
            assert replica.outcome == outcome, replica
            figures[name].append(replica.pause_seconds)
            time_request(f"after {name}")
            eventually(lambda: len(os.listdir(scratch / "raywei/artifacts")) >= 2, "the disk")  # or it slows the next
            time_request("steady")
        (old,), started = application.await_replicas(1), time.perf_counter()
        ray.kill(ray.get_actor(old.actor_name, "serve"))
        while application.deployment.replicas() == [old]:  # a health check's period is no part of a restart
            time.sleep(0.1)
            started = time.perf_counter()
        application.await_replicas(1, without=[old.id])
        figures["restart"].append(time.perf_counter() - started)
        time_request("after restart")
    return figures


if __name__ == "__main__":
    way, dtype, repeats, scratch, *folders = sys.argv[1:]
    figures = {"vllm": by_vllm, "serve": on_serve}[way](dtype, int(repeats), Path(scratch), folders)
    Path(scratch, "figures").write_text(json.dumps(figures))
