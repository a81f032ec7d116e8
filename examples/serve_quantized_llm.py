"""A Ray Serve deployment whose replicas share one int8 SmolLM2.

    serve run serve_quantized_llm:app            # on your own cluster
    python examples/serve_quantized_llm.py       # on a private Ray, scaling from 1 replica to 3 under requests

The first replica quantises the model. The others map its result.
"""

import os
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import ray
import requests
import torch
from ray import serve
from starlette.requests import Request

import raywei
from raywei.cluster.connection import embedded_ray

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
SCALING = {"min_replicas": 1, "max_replicas": 3, "target_ongoing_requests": 1, "upscale_delay_s": 1}


@serve.deployment(ray_actor_options={"num_cpus": 0.25}, max_ongoing_requests=1, autoscaling_config=SCALING)
class Chat:
    def __init__(self) -> None:
        from torchao.quantization import Int8WeightOnlyConfig
        from transformers import AutoModelForCausalLM, AutoTokenizer, TorchAoConfig

        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = raywei.from_pretrained(
            AutoModelForCausalLM,
            MODEL,
            dtype=torch.float32,
            quantization_config=TorchAoConfig(Int8WeightOnlyConfig()),
            device_map="cuda" if ray.get_gpu_ids() else "cpu",
        )

    def __call__(self, request: Request) -> dict:
        chat = [{"role": "user", "content": request.query_params["q"]}]
        prompt = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = self.model.generate(**prompt.to(self.model.device), max_new_tokens=8, do_sample=False)
        answer = self.tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
        report = raywei.report(self.model)
        return {"answer": answer, "replica": os.getpid(), "outcome": report.outcome, "carrier": report.carrier}


app = Chat.bind()


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    replicas, deadline = {}, time.monotonic() + 300

    def keep_asking(_: int) -> int:
        asked = 0
        while len(replicas) < 3 and time.monotonic() < deadline:
            response = requests.get(f"http://127.0.0.1:{port}/", params={"q": QUESTION}, timeout=120)
            response.raise_for_status()
            asked, reply = asked + 1, response.json()
            if replicas.setdefault(reply["replica"], reply) is reply:
                print("replica {replica}: {outcome} on {carrier}: {answer}".format(**reply), flush=True)
        return asked

    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        os.environ["RAYWEI_ROOT"] = f"{scratch}/store"
        with embedded_ray(num_cpus=2, object_store_memory=1 << 30, log_to_driver=False), ThreadPoolExecutor(4) as pool:
            gpus = 0.25 * ("GPU" in ray.cluster_resources())
            serve.start(http_options={"host": "127.0.0.1", "port": port})
            serve.run(Chat.options(ray_actor_options={"num_cpus": 0.25, "num_gpus": gpus}).bind())
            asked = sum(pool.map(keep_asking, range(4)))
            serve.shutdown()
    if sorted(reply["outcome"] for reply in replicas.values()) != ["local_hit", "local_hit", "local_production"]:
        sys.exit("Expected three replicas and one production.")
    print(f"Three replicas answered {asked} requests, and the model was quantised once.")


if __name__ == "__main__":
    main()
