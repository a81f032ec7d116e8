"""Tiny fine-tunes with a tokenizer. As a script, it writes what a fresh engine, without raywei, answers on each."""

import json
import os
import subprocess
import sys
from pathlib import Path

from testkit import vllm_engine

PROMPT = [7 * number % 64 for number in range(300)]  # two whole blocks, which the prefix cache keeps
NEW_TOKENS = 24
ARGUMENTS = vllm_engine.ARGUMENTS | {
    "max_model_len": 384,
    "max_num_seqs": 4,
    "enable_prefix_caching": True,
    "worker_extension_cls": "testkit.tiny_llm.OnOwnNode",
}


class OnOwnNode:
    """With several raylets on a host, Ray would connect a vLLM worker to the head's. Importing this prevents that."""


if own_node := os.environ.get("OWN_NODE"):
    from ray._private import services

    services.find_node_ids = lambda: [own_node]


def save_tokenizer(folder, size=64):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def save_fine_tune(folder, seed, **config):
    import torch
    from transformers import Qwen3Config, Qwen3ForCausalLM

    torch.manual_seed(seed)
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 64}
    attention = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
    Qwen3ForCausalLM(Qwen3Config(**shape | attention | config, initializer_range=0.3)).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def start_fresh_engines(folders):
    """Returns a function that waits for each folder's tokens."""
    results = Path(folders[0]).with_name("fresh.json")
    with open(results.with_suffix(".log"), "w") as log:
        env = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        process = subprocess.Popen([sys.executable, "-m", __name__, results, *folders], env=env, stdout=log, stderr=log)

    def wait():
        assert process.wait(600) == 0, results.with_suffix(".log").read_text()
        tokens = [tuple(one) for one in json.loads(results.read_text())]
        assert len(set(tokens)) == len(folders)
        return tokens

    return wait


def _fresh_tokens(folder):
    from vllm import LLM, SamplingParams

    engine, greedy = LLM(folder, **ARGUMENTS), SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    (output,) = engine.generate({"prompt_token_ids": PROMPT}, greedy)
    engine.llm_engine.engine_core.shutdown()
    return [*output.outputs[0].token_ids]


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps([_fresh_tokens(folder) for folder in sys.argv[2:]]))
