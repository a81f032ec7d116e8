"""A trainer publishes every few steps, and two replicas on another node follow it while they answer requests.

    python examples/follow_training.py [--address HOST:PORT]

A tiny Llama learns to count. With no address, all runs on a private Ray of one node. It fails unless each replica
ends on the last version, and counts as the trainer does.
"""

import argparse
import contextlib
import sys
import tempfile
import threading
import time
import uuid

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from transformers import AutoModelForCausalLM, LlamaConfig

import raywei
from raywei.cluster.connection import embedded_ray

NUMBERS, ROUNDS, STEPS = 32, 4, 10


def count(model: torch.nn.Module) -> list[int]:
    return model.generate(torch.tensor([[3]]), max_new_tokens=6, do_sample=False)[0].tolist()


@ray.remote(num_cpus=0)
class Trainer:
    def __init__(self, name: str, root: str | None) -> None:
        torch.manual_seed(0)
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
        self.model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes, vocab_size=NUMBERS, eos_token_id=None))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=2e-4)
        self.name, self.root, self.step = name, root, 0

    def train(self, steps: int) -> tuple[str, list[int]]:
        for _ in range(steps):
            batch = (torch.randint(NUMBERS, (16, 1)) + torch.arange(8)) % NUMBERS
            self.model(batch, labels=batch).loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.step += steps
        version = raywei.publish(self.name, self.model, labels={"step": self.step}, root=self.root)
        return version.uri, count(self.model)


@ray.remote(num_cpus=0)
class Replica:
    def __init__(self, name: str, root: str | None) -> None:
        self.source = f"raywei://{name}"
        self.model = raywei.from_pretrained(AutoModelForCausalLM, self.source, root=root)
        threading.Thread(target=self.follow, daemon=True).start()

    def follow(self) -> None:
        while True:
            try:
                raywei.update(self.model, self.source)  # which loads nothing until the name moves
            except raywei.HostWeightError as error:
                print(f"Still serving {raywei.report(self.model).source}: {error}")
            time.sleep(0.2)

    def answer(self) -> tuple[str, list[int], str]:
        source = raywei.report(self.model).source  # first, so that the answer is from this version or a later one
        return source, count(self.model), ray.get_runtime_context().get_node_id()[:8]


def run(root: str | None) -> None:
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    here, there = ({"scheduling_strategy": NodeAffinitySchedulingStrategy(nodes[n], soft=False)} for n in (0, -1))
    name = f"counter-{uuid.uuid4().hex[:6]}"
    trainer = Trainer.options(**here).remote(name, root)
    ray.get(trainer.train.remote(0))
    replicas = [Replica.options(**there).remote(name, root) for _ in range(2)]
    ray.get([replica.answer.remote() for replica in replicas])
    for _ in range(ROUNDS):
        uri, expected = ray.get(trainer.train.remote(STEPS))
        print(f"The trainer on node {nodes[0][:8]} published {uri}")
        for number, replica in enumerate(replicas):
            deadline = time.monotonic() + 120
            while (answer := ray.get(replica.answer.remote()))[0] != uri and time.monotonic() < deadline:
                time.sleep(0.05)
            print(f"  replica {number} on node {answer[2]} serves {answer[0]}:", *answer[1])
            if answer[:2] != (uri, expected):
                sys.exit(f"Replica {number} has not followed the trainer, which counts {expected}.")
    print("Both replicas followed every version.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--address", help="the Ray head, as host:port")
    address, root = parser.parse_args().address, None
    with contextlib.ExitStack() as stack:
        if address:
            ray.init(address, log_to_driver=False)
        else:
            root = stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp", ignore_cleanup_errors=True))
            stack.enter_context(embedded_ray(num_cpus=2, object_store_memory=256 << 20, log_to_driver=False))
        run(root)


if __name__ == "__main__":
    main()
