"""Prewarm SmolLM2 at TP=3, then start two replicas of three rank actors that share its weights.

    make demo

It runs on a private Ray and a temporary store. It fails unless every rank is on the plasma carrier and
each replica generates the same tokens as transformers does.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ray
import torch
import torch.distributed as dist
from huggingface_hub import hf_hub_download
from llama_shard import LlamaShard

import raywei
from raywei.cluster.connection import embedded_ray

MODEL, DTYPE, TP = "HuggingFaceTB/SmolLM2-135M-Instruct", "float32", 3
QUESTION, MOST_TOKENS = "What is the capital of France, and what is it known for?", 32
MIB = 1 << 20


def private_bytes() -> int:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) * 1024


@ray.remote(num_cpus=0)
class Rank:
    def __init__(self, rank: int, rendezvous: str) -> None:
        self.rank = rank
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=TP)
        self.architecture = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())

    def attach(self, root: str) -> dict:
        before, started = private_bytes(), time.perf_counter()
        lease = raywei.load(MODEL, dtype=DTYPE, tp_size=TP, tp_rank=self.rank, root=root)
        seconds = time.perf_counter() - started

        for tensor in lease.tensors.values():
            tensor.sum()  # read every byte, so that the memory figure counts them all
        self.model = LlamaShard(lease.tensors, self.architecture)
        return {
            "outcome": lease.report.outcome,
            "carrier": lease.carrier,
            "seconds": seconds,
            "weights": sum(tensor.nbytes for tensor in lease.tensors.values()),
            "private": private_bytes() - before,
        }

    def generate(self, prompt: list[int]) -> list[int]:
        return self.model.generate(prompt, MOST_TOKENS)


def start_replica(number: int, scratch: str, root: str) -> list:
    ranks = [Rank.remote(rank, f"{scratch}/replica-{number}") for rank in range(TP)]
    print(f"\nReplica {number}")
    for rank, found in enumerate(ray.get([actor.attach.remote(root) for actor in ranks])):
        print(
            f"  rank {rank}: {found['outcome']} on {found['carrier']} in {found['seconds'] * 1e3:.1f} ms, "
            f"{found['weights'] / MIB:.0f} MiB of weights, {found['private'] / MIB:.1f} MiB private"
        )
        if found["carrier"] != "plasma":
            sys.exit(f"Rank {rank} is not on the plasma carrier.")
    return ranks


def main() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    answers, replicas = [], []

    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch, embedded_ray(object_store_memory=2 << 30) as address:
        root = f"{scratch}/store"
        command = ["prewarm", MODEL, "--dtype", DTYPE, "--tp", str(TP), "--root", root, "--address", address]
        print("$ raywei", *command, flush=True)
        subprocess.run([sys.executable, "-m", "raywei.cli", *command], check=True)

        for number in (1, 2):
            replicas.append(start_replica(number, scratch, root))
            generated = ray.get([actor.generate.remote(prompt) for actor in replicas[-1]])
            answers += generated
            print(f"  Q: {QUESTION}\n  A: {tokenizer.decode(generated[0], skip_special_tokens=True)}")

    reference = AutoModelForCausalLM.from_pretrained(MODEL, dtype=DTYPE)
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=MOST_TOKENS, do_sample=False)[0, len(prompt) :]
    if any(answer != expected.tolist() for answer in answers):
        sys.exit(f"transformers generates other tokens: {tokenizer.decode(expected)}")
    print(f"\nAll {len(answers)} ranks generated the same {len(expected)} tokens as transformers.")


if __name__ == "__main__":
    main()
